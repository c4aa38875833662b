"""`where`, `segments`, `moments` and `stats`, beyond the table of cases."""

import pickle

import numpy as np
import pytest
from support.backends import CPU_BACKENDS, CUDA_BACKENDS
from support.cases import DTYPES, Case, bits, run, verify
from support.statistics_cases import (
    EVERY_AXIS,
    LENGTHS,
    STATISTICS_REGIME_CASES,
    packed,
    plain_kernels,
)

import pynorm
from pynorm._ops._vjp import backward_arguments
from pynorm._verify import _accuracy

CONSTANT = [
    *plain_kernels((2, 4, 9, 40), values="constant", where_axes=EVERY_AXIS),
    packed((5000, 1, 3), 8, 2, values="constant"),
]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    "case", [c for c in CONSTANT if "rms" not in c.operator and "l2" not in c.operator], ids=str
)
def test_a_constant_has_no_variance(backend, case, dtype):
    operator, arguments, dy, _ = case.but(dtype=dtype, parameters=("weight",)).build()
    results = verify(backend, operator, arguments, dy)
    assert not results["y"].any()
    assert np.all(results["rstd"] == 1 / np.sqrt(1e-5))


@pytest.mark.parametrize("case", plain_kernels((2, 4, 3, 40), where_axes=EVERY_AXIS), ids=str)
def test_a_statistic_of_no_values(backend, case):
    """Even with no eps, which makes its rstd infinite."""
    operator, arguments, dy, _ = case.but(options={"eps": 0.0}).build()
    arguments["where"][...] = False
    results = run(backend, operator, arguments, dy)
    assert np.all(results.pop("rstd") == np.inf)
    for name, result in results.items():
        assert np.all(result == (arguments[name] if "running" in name else 0)), name


def test_a_channel_with_too_few_values_keeps_its_running_statistics(backend):
    x, where = np.float32([[2, 2, 2], [6, 6, 6]]), np.array([[0, 1, 1], [0, 0, 1]], bool)
    arguments = {"x": x, "where": where, "training": True, "momentum": 1.0}
    arguments |= dict.fromkeys(["running_mean", "running_var"], np.full(3, 7, "f4"))
    for unbiased, means, variances in (True, [7, 7, 4], [7, 7, 8]), (False, [7, 2, 4], [7, 0, 4]):
        results = run(backend, "batch_norm", arguments | {"unbiased": unbiased}, x)
        assert (results["running_mean"].tolist(), results["running_var"].tolist()) == (
            means,
            variances,
        )


@pytest.mark.parametrize(
    "case",
    [
        Case("layer_norm", (70, 50), where_axes=(0, 1)),
        Case("batch_norm", (9, 4, 50), extras=("skip",), where_axes=(0, 2)),
        packed(LENGTHS, 6, 2, extras=("skip",), options={"activation": "silu"}),
    ],
    ids=str,
)
def test_in_place_accumulating_and_one_gradient_at_a_time(backend, case):
    operator, arguments, dy, _ = case.build()
    expected = verify(backend, operator, arguments, dy)
    placed = {
        n: backend.upload(v) if isinstance(v, np.ndarray) else v for n, v in arguments.items()
    }
    y = backend.upload(arguments["x"].copy())
    _, stats = getattr(pynorm, operator)(**placed | {"x": y}, out=y, return_stats=True)
    assert bits(backend.download(y)) == bits(expected["y"])

    def backward(dy, **keywords):
        function = getattr(pynorm, f"{operator}_backward")
        return function(dy, placed["x"], stats, **backward_arguments(placed), **keywords)

    names = ["dx", "dweight", "dbias", *["dskip"] * ("skip" in arguments)]
    given = backend.upload(dy.copy())
    for name, found in zip(
        names, backward(given, out=[given] + [None] * (len(names) - 1)), strict=True
    ):
        assert bits(backend.download(found)) == bits(expected[name])
    for place, name in enumerate(names):
        needs = [each == name for each in names]
        out = [backend.upload(np.ones_like(expected[name])) if need else None for need in needs]
        found = backward(backend.upload(dy), needs=needs, out=out, accumulate=True)[place]
        np.testing.assert_allclose(backend.download(found), expected[name] + 1, 1e-6, 1e-6)


@pytest.mark.parametrize("shape", [(0, 4, 3, 5), (2, 0, 3, 5), (2, 4, 0, 5), (2, 4, 3, 0)], ids=str)
def test_empty_arrays(backend, shape):
    for case in plain_kernels(shape, where_axes=(0, 3)):
        verify(backend, *case.build())


def test_a_large_result_that_bypasses_the_cache():
    case = Case("batch_norm", (8, 9, 50001), where_axes=(0, 2))
    verify(*CPU_BACKENDS[-1].values, *case.build())


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_offsets_of_either_width_and_any_stride(backend, dtype):
    operator, arguments, dy, _ = packed(LENGTHS, 6).build()
    arguments["segments"] = arguments["segments"].astype(dtype).repeat(2)[::2]
    verify(backend, operator, arguments, dy)


@pytest.mark.parametrize(
    ("shape", "axis"), [((40000, 2), 0), ((2, 40000), 1), ((9000, 2, 3), (0, 2))]
)
def test_equal_small_terms_after_a_large_one(backend, shape, axis):
    """Their rounding errors all have one sign."""
    x = np.full(shape, 0.1)
    x.flat[:2] = 1.7
    verify(backend, "layer_norm", {"x": x, "axis": axis, "eps": 0.5 / x.size, "where": x > 0}, x)


def test_a_constant_whose_square_overflows(backend):
    found = pynorm.moments(pynorm.layer_norm, backend.upload(np.full(9, 1e200)))
    assert (backend.download(found.mean), backend.download(found.var)) == (1e200, 0)


def test_vjp_keeps_its_mask_from_being_overwritten():
    out = np.zeros((6, 4))
    with pytest.raises(ValueError, match="out overlaps where"):
        pynorm.vjp(pynorm.layer_norm, X, where=out.view(bool)[:, :4], out=out)


def test_lists_serve_as_masks_and_offsets():
    y = pynorm.instance_norm(
        [[1.0], [3], [9], [5], [0]],
        segments=[0, 2, 5],
        eps=0,
        where=[[True], [True], [True], [True], [False]],
    )
    assert y.ravel().tolist() == [-1, 1, 1, -1, 0]


BAD_OFFSETS = [[1, 3, 6], [0, 3, 5], [0, 3, 7], [0, 4, 3, 6], [0, -9, 6], [0, 2**62, 6]]


@pytest.mark.parametrize("offsets", BAD_OFFSETS, ids=str)
def test_bad_offsets_are_an_error_on_the_cpu(offsets):
    x, out, stats = np.ones((6, 2)), np.zeros((6, 2)), np.ones((2, len(offsets) - 1, 2))
    with pytest.raises(ValueError, match="segments must"):
        pynorm.instance_norm(x, segments=offsets, bias=[1.0, 1.0], out=out)
    with pytest.raises(ValueError, match="segments must"):
        pynorm.instance_norm_backward(x, x, tuple(stats), segments=offsets, out=(out, None, None))
    assert not out.any()


@pytest.mark.parametrize("backend", CUDA_BACKENDS, indirect=True)
@pytest.mark.parametrize("offsets", BAD_OFFSETS, ids=str)
@pytest.mark.parametrize("given_stats", [False, True])
def test_bad_offsets_give_nan_on_a_gpu(backend, offsets, given_stats):
    lengths = (6, *[0] * (len(offsets) - 2))
    case = packed(lengths, 4, 2, given_stats=given_stats, options={"activation": "relu"})
    operator, arguments, dy, _ = case.build()
    results = run(backend, operator, arguments | {"segments": np.array(offsets)}, dy)
    for name in "y", "dx", "dweight", "dbias", *["mean", "rstd"] * (not given_stats):
        assert np.isnan(results[name]).all(), name


X = np.arange(24.0).reshape(6, 4)
ROWS = pynorm.layer_norm(X, return_stats=True)[1]
COLUMNS = pynorm.batch_norm(X, training=True, return_stats=True)[1]


@pytest.mark.parametrize(
    ("operator", "keywords", "message"),
    [
        ("layer_norm", {"where": X}, "where has dtype float64, but must be boolean"),
        ("layer_norm", {"where": [1, 0, 1, 1]}, "where has dtype int64"),
        ("layer_norm", {"where": np.ones(6, bool)}, r"where has shape \(6,\), but must broadcast"),
        ("layer_norm", {"where": np.ones((1, 6, 4), bool)}, "where has shape"),
        ("layer_norm", {"x": np.ma.masked_less(X, 3)}, "masked array; pass x.data with where="),
        ("layer_norm", {"stats": COLUMNS}, r"stats.rstd has shape \(4,\), but must have \(6,\)"),
        ("layer_norm", {"stats": (None, ROWS.rstd)}, "stats.mean is required"),
        ("layer_norm", {"stats": (ROWS.mean, None)}, "stats.rstd must be an array"),
        ("layer_norm", {"stats": pynorm.moments(pynorm.layer_norm, X)}, "stats must be"),
        ("rms_norm", {"stats": ROWS}, "stats.mean was given, but this operator has none"),
        ("batch_norm", {"stats": COLUMNS, "training": True}, "stats .* need training=False"),
        ("instance_norm", {"segments": [0.0, 6.0]}, "segments has dtype float64"),
        ("instance_norm", {"segments": [[0, 6]]}, "segments has shape"),
        ("instance_norm", {"segments": [0]}, "segments has shape"),
        ("instance_norm", {"segments": [0, 6], "x": X[..., None]}, "with segments must be"),
        ("instance_norm", {"segments": [0, 6], "weight": X}, "weight .* with segments"),
    ],
)
def test_bad_arguments(operator, keywords, message):
    out = np.zeros(np.shape(keywords.get("x", X)))
    with pytest.raises((TypeError, ValueError), match=message):
        getattr(pynorm, operator)(**{"x": X} | keywords, out=out)
    assert not out.any()


def test_too_many_axes_that_do_not_merge():
    with pytest.raises(ValueError, match="axes that do not merge"):
        pynorm.layer_norm(np.ones((2,) * 19), axis=tuple(range(0, 19, 2)), where=True)


def measured(case):
    """A case's operator, and the arguments of its moments."""
    operator, arguments, _, _ = case.build()
    return operator, {n: v for n, v in arguments.items() if n != "stats" and "running" not in n}


@pytest.mark.parametrize(
    "case",
    [
        *(case for dtype in DTYPES[:3] for case in plain_kernels((2, 6, 5, 40), dtype, values=1e3)),
        *STATISTICS_REGIME_CASES[1::3],
    ],
    ids=str,
)
def test_moments_within_bounds(backend, case):
    found = _accuracy.judge_moments(*measured(case), backend.upload, backend.download)
    assert len(found) >= 2
    assert not {name: each for name, each in found.items() if not each.error <= each.bound}


@pytest.mark.parametrize("values", [1e6, "ramp", "outlier_first", "constant"])
@pytest.mark.parametrize(
    "case",
    [
        *plain_kernels((2, 4, 3, 300), where_axes=(0, 3))[::2],
        Case("l2_normalize", (2, 4, 3, 300), where_axes=(3,), options={"eps_mode": "max"}),
    ],
    ids=str,
)
def test_pieces_give_the_whole(case, values):
    """Hundreds of them, of which some are empty and some are masked out."""
    operator, arguments = measured(case.but(values=values, parameters=()))
    function, x, where = getattr(pynorm, operator), arguments.pop("x"), arguments.pop("where")
    cuts = [0, *range(200)]
    pieces = list(zip(np.split(x, cuts, -1), np.split(where, cuts, -1), strict=True))
    each = [pynorm.moments(function, piece, where=mask, **arguments) for piece, mask in pieces]
    total = sum(pickle.loads(pickle.dumps(each)))
    exact = pynorm.reference.moments(function, x, where=where, **arguments)
    assert np.array_equal(total.count, exact.count)
    np.testing.assert_allclose(total.var, exact.var, rtol=1e-8)
    given = arguments | ({"training": False} if operator == "batch_norm" else {})
    y = [function(piece, where=mask, stats=total.stats, **given) for piece, mask in pieces]
    whole = getattr(pynorm.reference, operator)(x, where=where, **arguments)
    assert _accuracy.error(np.concatenate(y, -1), whole) <= 2e-6


def test_moments_of_tensors_stay_tensors():
    torch = pytest.importorskip("torch")
    x, where = torch.tensor([[1.0, 3.0, 9.0]]), torch.tensor([True, True, False])
    total = sum(pynorm.moments(pynorm.layer_norm, x + n, where=where, eps=4) for n in (0, 4))
    assert [each.item() for each in (total.count, total.var, *total.stats)] == [4, 5, 4, 1 / 3]
    with pytest.raises(ValueError, match="kind of array is"):
        total + pynorm.moments(pynorm.layer_norm, x.numpy(), eps=4)
    with pytest.raises(TypeError, match=r"where has dtype torch\.uint8, but must be boolean"):
        pynorm.layer_norm(x, where=where.byte())


@pytest.mark.parametrize(
    ("operator", "x", "keywords", "differs"),
    [
        (pynorm.rms_norm, X[:4], {"eps": 1e-5}, "operator"),
        (pynorm.layer_norm, X[:4], {"eps": 1e-3}, "eps"),
        (pynorm.layer_norm, X[:4], {"axis": 0}, "axis"),
        (pynorm.layer_norm, X[:1], {}, "shape"),
    ],
)
def test_moments_that_do_not_belong_together(operator, x, keywords, differs):
    with pytest.raises(ValueError, match=f"moments do not belong together: their {differs} is"):
        pynorm.moments(pynorm.layer_norm, X[:4], axis=1) + pynorm.moments(operator, x, **keywords)


def test_moments_takes_only_plain_operators_and_writes_nothing():
    with pytest.raises(TypeError, match="operator must be one of"):
        pynorm.moments(pynorm.add_layer_norm, X, X)
    with pytest.raises(TypeError, match="does not take running_mean"):
        pynorm.moments(pynorm.batch_norm, X, running_mean=np.zeros(4))
