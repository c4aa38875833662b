"""RMS norm with a gate, as in Mamba2 and gated linear attention."""

from typing import Any

from pynorm import _core
from pynorm._binding._libraries import missing
from pynorm._binding._results import (
    ALL,
    Accumulate,
    Array,
    Axis,
    DType,
    GateActivation,
    GatedGradients,
    Needs,
    Outputs,
    Stats,
)


def gated_rms_norm(
    x: Array,
    gate: Array,
    weight: Array | None = None,
    *,
    axis: Axis = -1,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    activation: GateActivation = "silu",
    gate_first: bool = False,
    dtype: DType = None,
    out: Array | None = None,
    return_stats: bool = False,
) -> Any:
    """y = rms_norm(x) * activation(gate); with `gate_first`, rms_norm(x * activation(gate)).

    `gate` has x's shape, and `activation` is "silu" or "sigmoid". y is rounded once. Otherwise as
    `rms_norm`.

    >>> pynorm.gated_rms_norm([1.0, 7.0], [0.0, 0.0], eps=0, activation="sigmoid")
    array([0.1, 0.7])
    """
    if gate is None:
        raise missing("gate")
    norm = _core.norm(
        "rms",
        eps,
        axis=axis,
        weight_offset=weight_offset,
        dtype=dtype,
        gate_activation=activation,
        gate_first=gate_first,
    )
    return norm.forward(x, out, return_stats, weight, gate=gate)


def gated_rms_norm_backward(
    dy: Array,
    x: Array,
    stats: Stats,
    gate: Array,
    weight: Array | None = None,
    *,
    axis: Axis = -1,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    activation: GateActivation = "silu",
    gate_first: bool = False,
    dtype: DType = None,
    needs: Needs = ALL,
    out: Outputs = None,
    accumulate: Accumulate = False,
) -> GatedGradients:
    """The gradients (dx, dweight, dgate) of `gated_rms_norm`.

    `needs`, `out` and `accumulate` follow that order; see `layer_norm_backward`.

    >>> x, gate, options = [1.0, 7.0], [0.0, 0.0], {"eps": 0, "activation": "sigmoid"}
    >>> y, stats = pynorm.gated_rms_norm(x, gate, **options, return_stats=True)
    >>> pynorm.gated_rms_norm_backward([4.0, 4.0], x, stats, gate, **options).dgate
    array([0.2, 1.4])
    """
    if gate is None:
        raise missing("gate")
    norm = _core.norm(
        "rms",
        eps,
        axis=axis,
        weight_offset=weight_offset,
        dtype=dtype,
        gate_activation=activation,
        gate_first=gate_first,
    )
    return norm.backward(dy, x, stats, needs, out, accumulate, weight, gate=gate)
