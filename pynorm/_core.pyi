from collections.abc import Sequence
from typing import Any

from pynorm._binding._results import Accumulate, Array, Axis, DType, Needs, Outputs

VERSION: str
CENTRED: frozenset[str]
XLA_MESSAGES_ROW: int

class Norm:
    returns_variance: bool
    def synchronize(self, link: object, ranks: int) -> None: ...
    def gated(self, activation: str, gate_first: bool) -> Norm: ...
    def quantized(self, dtype: DType, block: int | None) -> Norm: ...
    def forward(
        self,
        x: Array,
        out: Any,
        return_stats: bool,
        weight: Array | None = None,
        bias: Array | None = None,
        residual: Array | None = None,
        running_mean: Array | None = None,
        running_var: Array | None = None,
        skip: Array | None = None,
        gate: Array | None = None,
        scale: Array | None = None,
    ) -> Any: ...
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
        dtotal: Array | None = None,
        skip: Array | None = None,
        gate: Array | None = None,
        from_output: bool = False,
        copy_dtype: DType = None,
    ) -> Any: ...

def layer(
    axis: Axis, eps: float, weight_offset: float, dtype: DType, total_dtype: DType = None
) -> Norm: ...
def rms(
    axis: Axis, eps: float, weight_offset: float, dtype: DType, total_dtype: DType = None
) -> Norm: ...
def l2(axis: Axis, eps: float, eps_mode: str, dtype: DType) -> Norm: ...
def group(
    num_groups: int,
    channel_axis: int,
    eps: float,
    activation: str | None,
    weight_offset: float = 0.0,
    dtype: DType = None,
) -> Norm: ...
def instance(
    channel_axis: int, eps: float, activation: str | None, weight_offset: float, dtype: DType
) -> Norm: ...
def batch(
    training: bool,
    channel_axis: int,
    eps: float,
    activation: str | None,
    momentum: float = 0.1,
    unbiased: bool = True,
    dtype: DType = None,
) -> Norm: ...
def autograd_forward(
    options: Sequence[Any],
    x: Array,
    weight: Array | None,
    bias: Array | None,
    other: Array | None,
    running_mean: Array | None,
    running_var: Array | None,
    return_stats: bool = True,
) -> Any: ...
def autograd_backward(
    options: Sequence[Any],
    dy: Array,
    dtotal: Array | None,
    stats: Array,
    x: Array,
    weight: Array | None,
    bias: Array | None,
    other: Array | None,
    needs: Needs,
    copy_dtype: Any,
) -> tuple[Any, Any, Any, Any]: ...
def statistics_axes(options: Sequence[Any], ndim: int) -> list[int | None]: ...
def all_gather(link: object, ranks: int, mine: Array) -> Array: ...
def shape_of(name: str, array: Array) -> tuple[int, ...]: ...
def shares_memory(a: Array, b: Array) -> bool: ...
def set_num_threads(n: int | None) -> None: ...
def get_num_threads() -> int: ...
def built_with_openmp() -> bool: ...
def isa() -> str: ...
def available_isas() -> list[str]: ...
def set_isa(name: str) -> None: ...
def xla_handler(backward: bool, cuda_backend: int = 0) -> object: ...
def xla_table(backward: bool) -> list[tuple[str, str, str | None]]: ...
def xla_options(norm: Norm, ndim: int) -> tuple[int, ...]: ...
def xla_operator(options: Sequence[int]) -> tuple[str, bool]: ...
def xla_axes(options: Sequence[int], ndim: int) -> tuple[list[int], list[int | None]]: ...
def xla_trace(
    options: Sequence[int],
    backward: bool,
    is_synchronized: bool,
    inputs: Sequence[tuple[int, str, Sequence[int]]],
    result_rows: Sequence[int],
) -> list[tuple[str, tuple[int, ...]]]: ...
