from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pynorm._binding._results import Accumulate, Array, Axis, DType, Needs, OperandRow, Outputs

VERSION: str
CENTRED: frozenset[str]
GROUPS: int
OFFSETS: int
XLA_MESSAGES_ROW: int

_Description = tuple[str, tuple[int, ...]]  # a dtype and a shape

class Norm:
    op: str
    training: bool
    returns_variance: bool
    def synchronize(self, link: object, ranks: int) -> None: ...
    def forward(
        self,
        x: Array,
        out: Any,
        return_stats: bool,
        weight: Array | None = None,
        bias: Array | None = None,
        where: Array | None = None,
        segments: Array | None = None,
        stats: Any = None,
        **operands: Array | None,
    ) -> Any: ...
    def moments(self, x: Array, **operands: Array | None) -> list[Array]: ...
    def backward(
        self,
        dy: Array,
        x: Array,
        stats: Any,
        needs: Needs,
        out: Outputs,
        accumulate: Accumulate,
        weight: Array | None = None,
        bias: Array | None = None,
        where: Array | None = None,
        segments: Array | None = None,
        frozen: bool = False,
        *,
        from_output: bool = False,
        copy_dtype: DType = None,
        **operands: Array | None,
    ) -> Any: ...

def norm(
    op: str,
    eps: float,
    *,
    axis: Axis = -1,
    eps_mode: str = "add",
    channel_axis: int = 1,
    num_groups: int = 1,
    training: bool = True,
    momentum: float = 0.1,
    unbiased: bool = True,
    weight_offset: float = 0.0,
    activation: str | None = None,
    negative_slope: float = 0.01,
    gate_activation: str = "silu",
    gate_first: bool = False,
    dtype: DType = None,
    total_dtype: DType = None,
    quantizes: bool = False,
    block: int | None = None,
) -> Norm: ...
def autograd_norm(options: Any) -> Norm: ...
def autograd_forward(
    options: Any,
    x: Array,
    weight: Array | None,
    bias: Array | None,
    operands: dict[str, Any],
    return_stats: bool = True,
) -> Any: ...
def autograd_backward(
    options: Any,
    dy: Array,
    stats: Array,
    x: Array,
    weight: Array | None,
    bias: Array | None,
    operands: dict[str, Any],
    needs: Iterable[str],
    copy_dtype: Any,
) -> dict[str, Any]: ...
def table(backward: bool) -> dict[str, OperandRow]: ...
def axes_in_x(
    norm: Norm, backward: bool, name: str, x_ndim: int, ndim: int
) -> list[int | None]: ...
def describe(
    norm: Norm,
    backward: bool,
    inputs: Mapping[str, _Description],
    results: Sequence[str],
    is_synchronized: bool = False,
) -> dict[str, _Description]: ...
def spare_bytes() -> int: ...
def all_gather(link: object, ranks: int, mine: Array) -> Array: ...
def shape_of(name: str, array: Array) -> tuple[int, ...]: ...
def shares_memory(a: Array, b: Array, name: str = "x") -> bool: ...
def set_num_threads(n: int | None) -> None: ...
def get_num_threads() -> int: ...
def built_with_openmp() -> bool: ...
def isa() -> str: ...
def available_isas() -> list[str]: ...
def set_isa(name: str) -> None: ...
def xla_handler(backward: bool, cuda_backend: int = 0) -> object: ...
def xla_options(norm: Norm, ndim: int) -> tuple[int, ...]: ...
def xla_norm(words: Sequence[int]) -> Norm: ...
