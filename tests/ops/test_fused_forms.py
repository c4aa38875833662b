"""What the fused forms promise beyond the bounds that the table holds them to."""

import functools
import math
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
from support.backends import TorchBackend
from support.cases import ACTIVATIONS, QUANTIZED_DTYPES, Case, bits, every_form, run, verify

import pynorm
from pynorm._binding import _libraries
from pynorm._verify import _accuracy, _stages

X = np.random.default_rng(0).normal(size=(2, 4, 8)).astype("f4")
TINY = np.finfo("f4").tiny


def forward(backend, function, *arrays, **options):
    results = function(*map(backend.upload, arrays), **options)
    if type(results) is not tuple:
        return backend.download(results)
    return [each if isinstance(each, float) else backend.download(each) for each in results]


@pytest.mark.parametrize("dtype", ["float16", "half", np.float16, np.dtype(">f2")], ids=repr)
def test_ways_to_name_a_dtype(dtype):
    assert bits(pynorm.rms_norm(X, dtype=dtype)) == bits(pynorm.rms_norm(X).astype("f2"))


@pytest.mark.parametrize("case", every_form((2, 4, 3, 8), "bfloat16"), ids=str)
def test_tensors_and_their_dtypes(case):
    operator, arguments, dy, dtotal = case.build()
    with TorchBackend("cpu").active() as backend:
        expected = verify(backend, operator, arguments, dy, dtotal)
        for name in arguments.keys() & {"dtype", "total_dtype"}:
            arguments[name] = getattr(backend.torch, arguments[name])
        assert bits(run(backend, operator, arguments, dy, dtotal)["y"]) == bits(expected["y"])


@pytest.mark.parametrize("dtype", QUANTIZED_DTYPES)
def test_quantizing_into_a_strided_tensor(dtype):
    expected = pynorm.quantized_rms_norm(X, dtype=dtype, block=4)
    with TorchBackend("cpu").active() as backend:
        out = [backend.upload(np.zeros_like(each, order="F")) for each in expected]
        pynorm.quantized_rms_norm(backend.upload(X), dtype=dtype, block=4, out=out)
        assert [bits(backend.download(each)) for each in out] == list(map(bits, expected))


def test_leading_axes_of_length_one_change_nothing(backend):
    for case in Case("layer_norm", X.shape, options={"axis": 1}), Case("batch_norm", X.shape):
        operator, arguments, dy, _ = case.build()
        expected = run(backend, operator, arguments, dy)
        arguments |= {name: arguments[name].reshape(1, 4, 1) for name in ("weight", "bias")}
        results = verify(backend, operator, arguments, dy)
        assert [name for name in results if bits(results[name]) != bits(expected[name])] == []


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("case", every_form((2, 4, 8, 24)), ids=str)
def test_nothing_is_rounded_on_the_way(backend, case, dtype):
    """From 16-bit inputs a float32 result is far closer than any 16-bit value could be."""
    wide = {"total_dtype": "float32"} if case.operator.startswith("add_") else {}
    if not case.operator.startswith("quantized_"):
        wide["dtype"] = "float32"
    call = case.but(dtype=dtype, options=wide, other_dtype=dtype).build()
    found = _accuracy.judge(*call, run(backend, *call))
    assert found["y"].error < 2e-5
    if "total_dtype" in wide:
        assert found["total"].error < 1e-7


def test_y_is_the_norm_of_total_as_it_is_stored(backend):
    x, residual = np.float32([[1, 1, 1, 1]]), np.float32([[0, 2**-10, -(2**-10), 0]])
    y, total = forward(backend, pynorm.add_layer_norm, x, residual, total_dtype="bfloat16")
    assert total.tolist() == x.tolist() and not y.any()


@pytest.mark.parametrize("layout", ["c", "channels_last"])
@pytest.mark.parametrize("result", [None, "float16"])
def test_relus_gradient_follows_the_result_that_a_skip_cancels(backend, layout, result):
    options = {"activation": "relu", "dtype": result}
    case = Case("instance_norm", (2, 6, 50), layout=layout, options=options, extras=("skip",))
    operator, arguments, dy, _ = case.build()
    plain = pynorm.reference.instance_norm(*(arguments[name] for name in ("x", "weight", "bias")))
    arguments["skip"][...] = -plain
    results = run(backend, operator, arguments, np.ones_like(dy))
    np.testing.assert_array_equal(results["dskip"], results["y"] > 0)
    assert 0 < results["dskip"].mean() < 1


def spread(dtype):
    """A row for each magnitude, so that no larger value hides an error."""
    sizes = [1e-30, 1e-4, 0.1, 1, 3, 6, 12, 40, 100, 1e3, 1e10, 1e30]
    return np.outer(sizes, np.linspace(-1, 1, 41)).astype(dtype)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("activation", ACTIVATIONS[1:])
def test_an_activation_at_every_magnitude(backend, activation, dtype):
    for skip in spread(dtype)[:, None, None]:
        arguments = {"x": np.zeros_like(skip), "skip": skip, "activation": activation}
        verify(backend, "instance_norm", arguments, np.ones_like(skip))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("gate_first", [False, True])
@pytest.mark.parametrize("activation", ["silu", "sigmoid"])
def test_a_gate_at_every_magnitude(backend, activation, gate_first, dtype):
    options = {"activation": activation, "gate_first": gate_first}
    operator, arguments, dy, _ = Case("gated_rms_norm", (41,), dtype, options=options).build()
    for gate in spread(dtype):
        verify(backend, operator, arguments | {"gate": gate}, dy)


@pytest.mark.parametrize("poisoned", ["x", "other"])
@pytest.mark.parametrize("case", every_form((2, 20, 3, 7)), ids=str)
def test_a_nan_spoils_what_the_formula_says_and_no_more(backend, case, poisoned):
    operator, arguments, dy, dtotal = case.build()
    name = next((n for n in ("gate", "skip", "residual") if n in arguments), "weight")
    arguments["x" if poisoned == "x" else name].flat[5] = np.nan
    assert not np.isfinite(
        verify(backend, operator, arguments, dy, dtotal).get("scale", np.nan)
    ).all()


def all_of(dtype):
    values = np.arange(256, dtype="u1").view(dtype).astype("f4")
    return np.unique(values[np.abs(values) <= _stages.QUANTIZED_LIMITS[dtype]])


@pytest.mark.parametrize("dtype", QUANTIZED_DTYPES)
def test_quantizing_rounds_to_nearest_even_and_clips(backend, dtype):
    """y is the weight: every 8-bit value, every tie between two, and the neighbours of those."""
    exact, limit = all_of(dtype), _stages.QUANTIZED_LIMITS[dtype]
    ties = (exact[1:] + exact[:-1]) / 2
    beyond = np.float32([limit + 0.5, limit + 20, 1e30, np.inf])
    y = np.concatenate(
        [exact, ties, *(np.nextafter(ties, way) for way in (-1e3, 1e3)), beyond, -beyond]
    )
    q, _ = forward(
        backend, pynorm.quantized_rms_norm, np.ones_like(y), y, dtype=dtype, scale=1.0, eps=0
    )
    clipped = np.clip(y, -limit, limit)
    expected = np.rint(clipped) if dtype == "int8" else clipped.astype(ml_dtypes.float8_e4m3fn)
    np.testing.assert_array_equal(q.astype("f4"), expected.astype("f4"))


@pytest.mark.parametrize("dtype", QUANTIZED_DTYPES)
def test_scales_of_zero_tiny_and_nan_rows(backend, dtype):
    x = np.ones((4, 6), "f4")
    x[1], x[2, 4] = 0, np.nan
    weight = np.float32([4, -8, 2, 1e-40, 0, 0])
    q, scale = forward(backend, pynorm.quantized_rms_norm, x, weight, dtype=dtype, block=3)
    limit = _stages.QUANTIZED_LIMITS[dtype]
    expected = [[8 / limit, TINY], [TINY, TINY], [np.nan, np.nan], [8 / limit, TINY]]
    np.testing.assert_allclose(scale, expected, rtol=2e-6)
    q = q.astype("f4")
    assert q[0, 1] == q[3, 1] == -limit and not q[1].any()
    np.testing.assert_array_equal(q[2], 0 if dtype == "int8" else np.nan)


@pytest.mark.parametrize("shape", [(), (1,), (1, 1, 1)])
@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16"])
def test_a_given_scale_is_used_and_returned(backend, dtype, shape):
    quantize = functools.partial(pynorm.quantized_layer_norm, backend.upload(X), dtype="int8")
    scale = backend.upload(np.full(shape, 0.03125, dtype))
    q, returned = quantize(scale=scale)
    assert returned is scale
    assert bits(backend.download(q)) == bits(backend.download(quantize(scale=0.03125)[0]))
    assert quantize(scale=scale, out=(q, returned))[0] is q


def test_quantized_results_are_in_c_order():
    q, scale = pynorm.quantized_rms_norm(np.asfortranarray(X), dtype="int8", block=2)
    assert q.flags.c_contiguous and scale.flags.c_contiguous


@pytest.mark.emulated
@pytest.mark.parametrize("case", every_form((2, 32, 16, 128), "bfloat16"), ids=str)
def test_a_gpu_call_takes_no_full_size_scratch(emulated, case):
    """tests/cpp/forms_test.cpp counts the CPU's."""
    sizes, scratch = [], _libraries._CuPy.scratch

    def counted(library, size, device):
        sizes.append(size)
        return scratch(library, size, device)

    with mock.patch.object(_libraries._CuPy, "scratch", counted):
        run(emulated, *case.build())
    assert sum(sizes) < 2 * math.prod(case.shape)
