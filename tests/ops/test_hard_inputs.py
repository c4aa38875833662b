"""Inputs that break other libraries' kernels, where the right result is known exactly.

Those that need only be within the bounds are in table.py.
"""

import numpy as np
import pytest
from support.cases import DTYPES, Case, bits, every_form, every_kernel, run, verify

import pynorm


def centring(cases):
    return [
        c
        for c in cases
        if c.operator in ("layer_norm", "group_norm", "instance_norm", "batch_norm")
    ]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("case", centring(every_kernel((2, 4, 8, 8), values="constant")), ids=str)
def test_constant_input_gives_exactly_the_bias(backend, case, dtype):
    operator, arguments, dy, _ = case.but(dtype=dtype).build()
    results = verify(backend, operator, arguments, dy)
    bias = arguments["bias"]
    expected = bias if bias.ndim == 2 else bias.reshape(-1, 1, 1)
    assert np.all(results["y"] == expected)
    assert np.all(results["mean"] == float(arguments["x"].flat[0]))
    assert np.all(results["rstd"] == 1 / np.sqrt(1e-5))


@pytest.mark.parametrize(
    ("operator", "shape", "options"),
    [
        ("layer_norm", (5, 1), {}),
        ("layer_norm", (2, 1, 9), {"axis": 1}),
        ("instance_norm", (5, 1, 1), {}),
        ("batch_norm", (1, 1), {"training": True}),
    ],
)
def test_one_value_per_statistic(backend, operator, shape, options):
    arguments = {"x": np.full(shape, 1e6, "f4"), "weight": np.float32([2]), "bias": np.float32([3])}
    results = run(backend, operator, arguments | options, np.full(shape, 0.7, "f4"))
    assert np.all(results["y"] == 3)
    assert np.all(results["dx"] == 0)
    assert results["dweight"] == 0


@pytest.mark.parametrize("mean", [1e6, 1e8])
@pytest.mark.parametrize(
    "case",
    [
        Case("layer_norm", (6, 1000)),
        Case("layer_norm", (6, 12000)),
        Case("layer_norm", (6, 12000), layout="fortran"),
        Case("instance_norm", (6, 1, 12000)),
        Case("instance_norm", (6, 2, 6000), layout="channels_last"),
    ],
    ids=str,
)
def test_a_constant_but_for_one_last_bit(backend, case, mean):
    """A float32 mean is then much further from the true one than the values are apart."""
    operator, arguments, dy, _ = case.build()
    x = arguments["x"]
    x.T[...] = np.random.default_rng(0).uniform(mean, 2 * mean, len(x))
    x[..., 5] = np.nextafter(x[..., 5], np.float32(np.inf))
    verify(backend, operator, arguments, dy)


@pytest.mark.parametrize("operator", ["layer_norm", "rms_norm"])
@pytest.mark.parametrize(
    ("dtype", "size"), [("float32", 1e30), ("float32", 1e-30), ("float16", 300), ("float16", 40000)]
)
def test_squares_out_of_range(backend, operator, dtype, size):
    signs = np.tile([1.0, -1.0], (3, 20))
    x = (size * signs).astype(dtype)
    results = verify(backend, operator, {"x": x, "eps": 0.0}, signs[:, ::-1].astype(dtype))
    np.testing.assert_allclose(results["y"], signs, rtol=2e-7)


@pytest.mark.parametrize(
    "case",
    [
        Case("rms_norm", (3, 40)),
        *(Case("l2_normalize", (3, 40), options={"eps_mode": m}) for m in ("add", "max")),
    ],
    ids=str,
)
def test_float16_zeros_stay_zeros(backend, case):
    assert np.all(run(backend, *case.but(dtype="float16", values="zeros").build())["y"] == 0)


@pytest.mark.parametrize(("mode", "expected"), [("add", 0.28734789), ("max", 1.0)])
def test_where_eps_goes(backend, mode, expected):
    arguments = {"x": np.float32([3e-5]), "eps": 1e-8, "eps_mode": mode}
    assert run(backend, "l2_normalize", arguments, np.float32([1]))["y"] == pytest.approx(expected)


def test_a_row_of_sixteen_million(backend):
    x = np.random.default_rng(0).random(2**24, np.float32) + np.float32(100)
    y = backend.download(pynorm.layer_norm(backend.upload(x)))
    exact = (x - x.mean(dtype=np.float64)) / np.sqrt(x.var(dtype=np.float64) + 1e-5)
    assert np.abs(y - exact).max() <= 2e-6 * np.abs(exact).max()


def test_sums_are_wider_than_bfloat16(backend):
    _, arguments, dy, _ = Case(
        "layer_norm", (4096, 16), "bfloat16", parameter_dtype="float32"
    ).build()
    assert np.all(verify(backend, "layer_norm", arguments, np.ones_like(dy))["dbias"] == 4096)


@pytest.mark.parametrize("case", [*every_kernel((2, 4, 3, 5)), *every_form((2, 4, 3, 5))], ids=str)
def test_dy_with_no_strides(backend, case):
    operator, arguments, dy, _ = case.build()
    verify(backend, operator, arguments, np.broadcast_to(np.float32(0.5), dy.shape))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "make",
    [
        lambda n: Case("add_layer_norm", (3, n)),
        lambda n: Case("rms_norm", (3, n), options={"axis": 0}),
        lambda n: Case("group_norm", (2, 2, n), options={"num_groups": 1}),
        lambda n: Case("batch_norm", (5, n)),
    ],
    ids=["rows", "columns", "planar", "interleaved"],
)
def test_every_width_from_one_element_in(backend, make, dtype):
    for width in range(1, 71):
        verify(backend, *make(width).but(dtype=dtype, layout="one_in").build())


@pytest.mark.parametrize(
    "case",
    [
        Case("add_layer_norm", (), options={"total_dtype": "float32"}).varying(0, 2),
        Case("gated_rms_norm", (), options={"gate_first": True}),
        Case("quantized_rms_norm", (), options={"dtype": "float8_e4m3fn"}),
        Case("instance_norm", (), extras=("skip",), options={"dtype": "float32"}).varying(0, 1),
    ],
    ids=str,
)
def test_every_width_of_the_fused_forms(backend, case):
    for width in range(1, 71):
        verify(backend, *case.but(shape=(2, 2, width), dtype="bfloat16", layout="one_in").build())


@pytest.mark.parametrize("shape", [(0, 4, 3, 10), (2, 4, 3, 0), (2, 0, 3, 5)])
@pytest.mark.parametrize("case", [*every_kernel(()), *every_form(())], ids=str)
def test_empty_arrays(backend, case, shape):
    operator, arguments, dy, dtotal = case.but(shape=shape).build()
    results = run(backend, operator, arguments, dy, dtotal)
    for name in results.keys() & {"y", "total", "dx", "dskip", "dgate"}:
        assert results[name].shape == shape
    if "scale" in results:
        np.testing.assert_array_equal(results["scale"], np.full((*shape[:-1], 1), 2.0**-126))
    for name in "weight", "bias":
        if name in arguments and "dx" in results:
            np.testing.assert_array_equal(results[f"d{name}"], np.zeros_like(arguments[name]))
    for name in "running_mean", "running_var":
        if name in arguments:
            assert bits(results[name]) == bits(arguments[name])


@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("case", every_kernel((2, 20, 3, 7)), ids=str)
def test_nan_and_infinity_spoil_only_their_statistic(backend, case, dtype, poison):
    operator, arguments, dy, dtotal = case.but(dtype=dtype).build()
    clean = run(backend, operator, arguments, dy, dtotal)
    arguments["x"][1, 3, 2, 4] = poison
    spoilt = run(backend, operator, arguments, dy, dtotal)
    assert np.count_nonzero(spoilt["rstd"] != clean["rstd"]) == 1
    assert np.isnan(spoilt["y"][1, 3, 2, 4])
    for name in "y", "dx":
        changed = np.count_nonzero(spoilt[name] != clean[name])
        assert changed == dy.size // clean["rstd"].size


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", ["c", "channels_last"])
@pytest.mark.parametrize("dy_dtype", ["float32", "float64"])
def test_relu_gradient_follows_the_forward_result(backend, dtype, layout, dy_dtype):
    """Each channel's bias cancels one of its values, to within rounding."""
    case = Case("instance_norm", (1, 300, 11), dtype, layout, parameter_dtype="float64")
    _, arguments, dy, _ = case.build()
    arguments["bias"] = -pynorm.reference.instance_norm(arguments["x"], arguments["weight"])[
        0, :, 0
    ].astype("f8")
    results = run(
        backend, "instance_norm", arguments | {"activation": "relu"}, np.ones_like(dy, dy_dtype)
    )
    np.testing.assert_array_equal(results["dbias"], (results["y"] > 0).sum((0, 2)))


@pytest.mark.parametrize("samples", [2, 16])
def test_relu_gradient_follows_the_forward_result_beside_a_huge_sample(backend, samples):
    case = Case("instance_norm", (samples, 40, 5), parameter_dtype="float64")
    _, arguments, dy, _ = case.build()
    x, weight = arguments["x"], arguments["weight"]
    arguments["bias"] = -pynorm.reference.instance_norm(x, weight)[0, :, 0].astype("f8")
    x[1] *= 1e33
    results = run(backend, "instance_norm", arguments | {"activation": "relu"}, np.ones_like(dy))
    np.testing.assert_array_equal(results["dbias"], (results["y"] > 0).sum((0, 2)))


def test_a_result_past_the_range_of_its_dtype_is_infinite(backend):
    arguments = {"x": np.float16([-1, 1]), "weight": np.float32([1e5, 1e5])}
    results = verify(backend, "layer_norm", arguments, np.float16([1, 1]))
    assert results["y"].tolist() == [-np.inf, np.inf]


@pytest.mark.parametrize("scale", [1e-30, 1e30])
@pytest.mark.parametrize("case", [*every_kernel((2, 4, 5, 9)), *every_form((2, 4, 5, 9))], ids=str)
def test_gradients_of_any_scale(backend, case, scale):
    operator, arguments, dy, _ = case.build()
    verify(backend, operator, arguments, dy * dy.dtype.type(scale))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_16_bit_value_is_read_and_rounded_exactly(backend, dtype):
    x = np.arange(2**16, dtype=np.uint16).view(dtype).reshape(256, 256)
    residual = np.random.default_rng(0).permuted(x.view(np.uint16), axis=1).view(dtype)
    _, total = pynorm.add_rms_norm(backend.upload(x), backend.upload(residual))
    with np.errstate(all="ignore"):
        expected = (x.astype("f4") + residual.astype("f4")).astype(dtype)
        np.testing.assert_array_equal(backend.download(total).astype("f4"), expected.astype("f4"))
