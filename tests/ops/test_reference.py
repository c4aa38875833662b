"""The oracle itself: its gradients by finite differences, and its error measure."""

import numpy as np
import pytest
from support.cases import ACTIVATIONS, Case, every_form, every_kernel

import pynorm
from pynorm._ops._vjp import backward_arguments
from pynorm._verify import _accuracy, _check, _cli

SHAPE = (2, 4, 3, 2)
CASES = [
    *every_kernel(SHAPE),
    Case("rms_norm", SHAPE, options={"weight_offset": 1.0}),
    Case("l2_normalize", SHAPE, options={"eps": 1.2, "eps_mode": "max"}),
    Case(
        "group_norm", SHAPE, per_group=("weight",), options={"num_groups": 2, "activation": "silu"}
    ),
    Case("instance_norm", SHAPE, options={"activation": "relu", "channel_axis": 2}),
    Case("batch_norm", SHAPE, options={"training": False, "activation": "silu"}),
    *(Case("instance_norm", SHAPE, options={"activation": name}) for name in ACTIVATIONS[2:]),
    *(
        case.but(options=dict.fromkeys(case.options.keys() & {"dtype", "total_dtype"}))
        for case in every_form(SHAPE)
        if not case.operator.startswith("quantized_")
    ),
]


@pytest.mark.parametrize("library", [pynorm, pynorm.reference], ids=["kernels", "reference"])
@pytest.mark.parametrize("case", CASES, ids=str)
def test_gradients_match_finite_differences(library, case):
    operator, arguments, dy, dtotal = case.but(dtype="float64").build()
    forward, fused = getattr(library, operator), dtotal is not None

    def loss():
        results = forward(**arguments)
        return np.sum(results[0] * dy + results[1] * dtotal if fused else results * dy)

    *results, stats = forward(**arguments, return_stats=True)
    options = backward_arguments(arguments) | ({"dtotal": dtotal} if fused else {})
    x = results[1] if fused else arguments["x"]
    found = getattr(library, f"{operator}_backward")(dy, x, stats, **options)
    gradients = {name[1:]: each for name, each in found._asdict().items()} | {"residual": found.dx}
    for name in gradients.keys() & arguments.keys():
        for index, value in np.ndenumerate(arguments[name]):
            losses = []
            for step in 1e-6, -1e-6:
                arguments[name][index] = value + step
                losses.append(loss())
            arguments[name][index] = value
            slope = float(losses[0] - losses[1]) / 2e-6
            assert float(gradients[name][index]) == pytest.approx(slope, abs=2e-7)


def test_forward_formulas_by_hand():
    reference, x = pynorm.reference, np.float32([[1, 3], [5, 11]])
    assert reference.layer_norm(x, [2, 3], [1, 0], eps=0).tolist() == [[-1, 3], [-1, 3]]
    assert reference.rms_norm([1, 7], [0, 1], eps=0, weight_offset=1) == pytest.approx([0.2, 2.8])
    assert reference.l2_normalize([3, 4], eps=75) == pytest.approx([0.3, 0.4])
    assert reference.l2_normalize([3, 4], eps=10, eps_mode="max") == pytest.approx([0.3, 0.4])
    assert reference.group_norm(x, 1, eps=0, activation="silu")[0] == pytest.approx(
        [-1 / (1 + np.e), 1 / (1 + 1 / np.e)]
    )
    mean, variance = np.zeros(2), np.ones(2)
    y = reference.batch_norm(x, training=True, running_mean=mean, running_var=variance, eps=0)
    assert y.tolist() == [[-1, -1], [1, 1]]
    assert (mean, variance) == (pytest.approx([0.3, 0.7]), pytest.approx([1.7, 4.1]))


def test_fused_formulas_by_hand():
    reference, x = pynorm.reference, np.float32([[[1, 3]], [[5, 11]]])
    y = reference.layer_norm(x, [[[1, 2]], [[3, 4]]], [[9]], eps=0, weight_offset=1)
    assert y.tolist() == [[[7, 12]], [[5, 14]]]
    y = reference.instance_norm(x, [[[2]], [[3]]], skip=x, activation="relu", eps=0)
    assert y.tolist() == [[[0, 5]], [[2, 14]]]
    y = reference.instance_norm(x[:1], activation="gelu", eps=0)
    assert y.ravel() == pytest.approx([-0.1586552539, 0.8413447461])
    gate = [0, np.log(3)]  # whose sigmoids are 1/2 and 3/4
    options = {"activation": "sigmoid", "eps": 0}
    assert reference.gated_rms_norm([1, 7], gate, **options) == pytest.approx([0.1, 1.05])
    y = reference.gated_rms_norm([6, 28], gate, gate_first=True, **options)
    assert y == pytest.approx([0.2, 1.4])
    q, scale = reference.quantized_rms_norm(
        [1] * 4, [254, 3, -127, 2.5], dtype="int8", block=2, eps=0
    )
    assert (q.tolist(), scale.tolist()) == ([127, 2, -127, 2], [2, 1])
    weight = [500, 17, 19, 2**-10, 1.5 * 2**-9]
    q, _ = reference.quantized_rms_norm([1] * 5, weight, dtype="float8_e4m3fn", scale=1, eps=0)
    assert q.tolist() == [448, 16, 20, 0, 2**-8]


@pytest.mark.parametrize(
    ("dtype", "q", "expected"),
    [
        ("int8", [4, 100, 127, 0], 0),
        ("int8", [5, 100, 127, 0], 0),  # a tie
        ("int8", [4, 101, 127, 0], 0.001),
        ("int8", [4, 100, 126, 0], 0.001),
        ("int8", [4, 100, 127, 1], np.inf),
        ("float8_e4m3fn", [4.5, 96, 448, np.nan], 0),
        ("float8_e4m3fn", [4.5, 88, 448, np.nan], 0.016),
        ("float8_e4m3fn", [4.5, 96, np.nan, np.nan], np.inf),
        ("float8_e4m3fn", [4.5, 96, 448, 0], np.inf),
    ],
)
def test_error_measure_of_quantized_values(dtype, q, expected):
    error = _accuracy.quantization_error(np.array(q, dtype), 2, np.array([9, 200, 1000, np.nan]))
    assert error == pytest.approx(expected)


@pytest.mark.parametrize(
    ("result", "exact", "expected"),
    [
        ([1, 4], [1.5, 4], 0.125),
        ([1, np.nan], [1, 2], np.inf),
        ([1, 2], [1, np.nan], np.inf),
        ([1, np.nan], [1, np.nan], 0),
        ([np.inf], [1e5], 0),
        ([65504], [1e5], np.inf),
        ([2**-24], [0], 0),
        ([2**-23], [0], np.inf),
        ([1], [1, 1], np.inf),
    ],
)
def test_error_measure(result, exact, expected):
    assert _accuracy.error(np.float16(result), np.float64(exact)) == pytest.approx(expected)


def test_check_passes(capsys):
    assert _cli.main(["check"]) == 0
    assert f"{4 * len(_check._CALLS)} within their bounds, 0 not" in capsys.readouterr().out


def test_check_fails_on_a_small_miss(capsys, monkeypatch):
    run = _accuracy.run

    def slightly_off(operator, *arguments):
        results = run(operator, *arguments)
        results["y"] *= 1 + 1e-5 * (operator == "rms_norm")
        return results

    monkeypatch.setattr(_accuracy, "run", slightly_off)
    monkeypatch.setattr(_check, "_CALLS", _check._CALLS[1:3])
    assert _cli.main(["check"]) == 1
    assert "6 within their bounds, 2 not" in capsys.readouterr().out
