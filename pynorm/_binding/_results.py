"""The types that calls take and return."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

Array: TypeAlias = Any  # of NumPy, PyTorch, CuPy or any other DLPack producer
Axis: TypeAlias = int | Sequence[int]
Activation: TypeAlias = Literal["relu", "silu", "gelu", "gelu_tanh", "leaky_relu"] | None
GateActivation: TypeAlias = Literal["silu", "sigmoid"]
DType: TypeAlias = Any  # a name, or a dtype of NumPy or PyTorch
EpsMode: TypeAlias = Literal["add", "max"]
Needs: TypeAlias = Sequence[bool]
Outputs: TypeAlias = Sequence[Array | None] | None
Accumulate: TypeAlias = bool | Sequence[bool]

ALL = (True, True, True)  # as the default of `needs`, it also stands for a fourth gradient


class OperandRow(NamedTuple):
    """A row of the core's table of operands."""

    number: int
    rule: str  # of its shape
    is_result: bool
    model: str | None  # the operand whose shape it has


class Stats(NamedTuple):
    """What a backward call needs from the forward one, in float64. RMS and L2 have no mean."""

    mean: Array | None
    rstd: Array


class Gradients(NamedTuple):
    """The result of a backward call; None for what was not given or not needed."""

    dx: Array | None
    dweight: Array | None
    dbias: Array | None


class SkipGradients(NamedTuple):
    """The result of a backward call that was given a skip."""

    dx: Array | None
    dweight: Array | None
    dbias: Array | None
    dskip: Array | None


class GatedGradients(NamedTuple):
    """The result of `gated_rms_norm_backward`."""

    dx: Array | None
    dweight: Array | None
    dgate: Array | None
