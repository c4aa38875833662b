"""What the forward functions give for which arguments. Type checkers alone read this.

A NumPy array or a list gives a NumPy array, and a tensor gives a tensor. The last overload of each
takes every other call.
"""

from collections.abc import Sequence
from typing import Any, Literal, Protocol, TypeAlias, TypedDict, TypeVar, overload

from numpy.typing import NDArray
from typing_extensions import Required, Unpack

from pynorm._binding._results import (
    Activation,
    Array,
    Axis,
    DType,
    EpsMode,
    GateActivation,
    Outputs,
    Stats,
)
from pynorm.distributed import Communicator

_T = TypeVar("_T")
_T_co = TypeVar("_T_co", covariant=True)
_NumPy: TypeAlias = NDArray[Any]
_Host: TypeAlias = _NumPy | Sequence[Any]
_Pair: TypeAlias = Sequence[_T | None] | None

class _Tensor(Protocol[_T_co]):
    """PyTorch's, without importing it."""

    def contiguous(self) -> _T_co: ...

class _Feature(TypedDict, total=False):
    axis: Axis
    eps: float
    dtype: DType

class _Activated(TypedDict, total=False):
    activation: Activation
    negative_slope: float

class _Controlled(TypedDict, total=False):
    where: Array
    stats: Stats | None

class _Affine(_Feature, _Activated, total=False):
    weight_offset: float

class _Layer(_Affine, _Controlled): ...

class _Rms(_Layer, total=False):
    bias: Array

class _AddLayer(_Affine, total=False):
    total_dtype: DType

class _AddRms(_AddLayer, total=False):
    bias: Array

class _Gated(_Feature, total=False):
    weight_offset: float
    activation: GateActivation
    gate_first: bool

class _L2(_Feature, _Controlled, total=False):
    eps_mode: EpsMode

class _Quantized(_Activated, total=False):
    dtype: Required[DType]
    scale: Array
    block: int | None
    eps: float
    weight_offset: float
    total_dtype: DType

class _QuantizedRms(_Quantized, total=False):
    bias: Array

class _Channel(_Activated, _Controlled, total=False):
    channel_axis: int
    eps: float
    skip: Array
    dtype: DType

class _Group(_Channel, total=False):
    segments: Array
    weight_offset: float

class _Batch(_Channel, total=False):
    training: Required[bool]
    running_mean: Array
    running_var: Array
    momentum: float
    unbiased: bool

class _Sync(_Batch, total=False):
    comm: Required[Communicator]
    key: str

# fmt: off
@overload
def layer_norm(x: _Host, weight: Array = None, bias: Array = None, *,
    out: _NumPy | None = None, return_stats: Literal[False] = False, **options: Unpack[_Layer]
) -> _NumPy: ...
@overload
def layer_norm(x: _Host, weight: Array = None, bias: Array = None, *,
    out: _NumPy | None = None, return_stats: Literal[True], **options: Unpack[_Layer]
) -> tuple[_NumPy, Stats]: ...
@overload
def layer_norm(x: _Tensor[_T], weight: Array = None, bias: Array = None, *,
    out: _T | None = None, return_stats: Literal[False] = False, **options: Unpack[_Layer]
) -> _T: ...
@overload
def layer_norm(x: _Tensor[_T], weight: Array = None, bias: Array = None, *,
    out: _T | None = None, return_stats: Literal[True], **options: Unpack[_Layer]
) -> tuple[_T, Stats]: ...
@overload
def layer_norm(x: Array, weight: Array = None, bias: Array = None, *,
    out: Array = None, return_stats: bool = False, **options: Unpack[_Layer]) -> Any: ...

@overload
def rms_norm(x: _Host, weight: Array = None, *,
    out: _NumPy | None = None, return_stats: Literal[False] = False, **options: Unpack[_Rms]
) -> _NumPy: ...
@overload
def rms_norm(x: _Host, weight: Array = None, *,
    out: _NumPy | None = None, return_stats: Literal[True], **options: Unpack[_Rms]
) -> tuple[_NumPy, Stats]: ...
@overload
def rms_norm(x: _Tensor[_T], weight: Array = None, *,
    out: _T | None = None, return_stats: Literal[False] = False, **options: Unpack[_Rms]) -> _T: ...
@overload
def rms_norm(x: _Tensor[_T], weight: Array = None, *,
    out: _T | None = None, return_stats: Literal[True], **options: Unpack[_Rms]
) -> tuple[_T, Stats]: ...
@overload
def rms_norm(x: Array, weight: Array = None, *,
    out: Array = None, return_stats: bool = False, **options: Unpack[_Rms]) -> Any: ...

@overload
def l2_normalize(x: _Host, *,
    out: _NumPy | None = None, return_stats: Literal[False] = False, **options: Unpack[_L2]
) -> _NumPy: ...
@overload
def l2_normalize(x: _Host, *,
    out: _NumPy | None = None, return_stats: Literal[True], **options: Unpack[_L2]
) -> tuple[_NumPy, Stats]: ...
@overload
def l2_normalize(x: _Tensor[_T], *,
    out: _T | None = None, return_stats: Literal[False] = False, **options: Unpack[_L2]) -> _T: ...
@overload
def l2_normalize(x: _Tensor[_T], *,
    out: _T | None = None, return_stats: Literal[True], **options: Unpack[_L2]
) -> tuple[_T, Stats]: ...
@overload
def l2_normalize(x: Array, *,
    out: Array = None, return_stats: bool = False, **options: Unpack[_L2]) -> Any: ...

@overload
def add_layer_norm(x: _Host, residual: Array, weight: Array = None, bias: Array = None, *,
    out: _Pair[_NumPy] = None, return_stats: Literal[False] = False, **options: Unpack[_AddLayer]
) -> tuple[_NumPy, _NumPy]: ...
@overload
def add_layer_norm(x: _Host, residual: Array, weight: Array = None, bias: Array = None, *,
    out: _Pair[_NumPy] = None, return_stats: Literal[True], **options: Unpack[_AddLayer]
) -> tuple[_NumPy, _NumPy, Stats]: ...
@overload
def add_layer_norm(x: _Tensor[_T], residual: Array, weight: Array = None, bias: Array = None, *,
    out: _Pair[_T] = None, return_stats: Literal[False] = False, **options: Unpack[_AddLayer]
) -> tuple[_T, _T]: ...
@overload
def add_layer_norm(x: _Tensor[_T], residual: Array, weight: Array = None, bias: Array = None, *,
    out: _Pair[_T] = None, return_stats: Literal[True], **options: Unpack[_AddLayer]
) -> tuple[_T, _T, Stats]: ...
@overload
def add_layer_norm(x: Array, residual: Array, weight: Array = None, bias: Array = None, *,
    out: Outputs = None, return_stats: bool = False, **options: Unpack[_AddLayer]) -> Any: ...

@overload
def add_rms_norm(x: _Host, residual: Array, weight: Array = None, *,
    out: _Pair[_NumPy] = None, return_stats: Literal[False] = False, **options: Unpack[_AddRms]
) -> tuple[_NumPy, _NumPy]: ...
@overload
def add_rms_norm(x: _Host, residual: Array, weight: Array = None, *,
    out: _Pair[_NumPy] = None, return_stats: Literal[True], **options: Unpack[_AddRms]
) -> tuple[_NumPy, _NumPy, Stats]: ...
@overload
def add_rms_norm(x: _Tensor[_T], residual: Array, weight: Array = None, *,
    out: _Pair[_T] = None, return_stats: Literal[False] = False, **options: Unpack[_AddRms]
) -> tuple[_T, _T]: ...
@overload
def add_rms_norm(x: _Tensor[_T], residual: Array, weight: Array = None, *,
    out: _Pair[_T] = None, return_stats: Literal[True], **options: Unpack[_AddRms]
) -> tuple[_T, _T, Stats]: ...
@overload
def add_rms_norm(x: Array, residual: Array, weight: Array = None, *,
    out: Outputs = None, return_stats: bool = False, **options: Unpack[_AddRms]) -> Any: ...

@overload
def group_norm(x: _Host, num_groups: int, weight: Array = None, bias: Array = None, *,
    out: _NumPy | None = None, return_stats: Literal[False] = False, **options: Unpack[_Group]
) -> _NumPy: ...
@overload
def group_norm(x: _Host, num_groups: int, weight: Array = None, bias: Array = None, *,
    out: _NumPy | None = None, return_stats: Literal[True], **options: Unpack[_Group]
) -> tuple[_NumPy, Stats]: ...
@overload
def group_norm(x: _Tensor[_T], num_groups: int, weight: Array = None, bias: Array = None, *,
    out: _T | None = None, return_stats: Literal[False] = False, **options: Unpack[_Group]
) -> _T: ...
@overload
def group_norm(x: _Tensor[_T], num_groups: int, weight: Array = None, bias: Array = None, *,
    out: _T | None = None, return_stats: Literal[True], **options: Unpack[_Group]
) -> tuple[_T, Stats]: ...
@overload
def group_norm(x: Array, num_groups: int, weight: Array = None, bias: Array = None, *,
    out: Array = None, return_stats: bool = False, **options: Unpack[_Group]) -> Any: ...

@overload
def instance_norm(x: _Host, weight: Array = None, bias: Array = None, *,
    out: _NumPy | None = None, return_stats: Literal[False] = False, **options: Unpack[_Group]
) -> _NumPy: ...
@overload
def instance_norm(x: _Host, weight: Array = None, bias: Array = None, *,
    out: _NumPy | None = None, return_stats: Literal[True], **options: Unpack[_Group]
) -> tuple[_NumPy, Stats]: ...
@overload
def instance_norm(x: _Tensor[_T], weight: Array = None, bias: Array = None, *,
    out: _T | None = None, return_stats: Literal[False] = False, **options: Unpack[_Group]
) -> _T: ...
@overload
def instance_norm(x: _Tensor[_T], weight: Array = None, bias: Array = None, *,
    out: _T | None = None, return_stats: Literal[True], **options: Unpack[_Group]
) -> tuple[_T, Stats]: ...
@overload
def instance_norm(x: Array, weight: Array = None, bias: Array = None, *,
    out: Array = None, return_stats: bool = False, **options: Unpack[_Group]) -> Any: ...

@overload
def batch_norm(x: _Host, weight: Array = None, bias: Array = None, *,
    out: _NumPy | None = None, return_stats: Literal[False] = False, **options: Unpack[_Batch]
) -> _NumPy: ...
@overload
def batch_norm(x: _Host, weight: Array = None, bias: Array = None, *,
    out: _NumPy | None = None, return_stats: Literal[True], **options: Unpack[_Batch]
) -> tuple[_NumPy, Stats]: ...
@overload
def batch_norm(x: _Tensor[_T], weight: Array = None, bias: Array = None, *,
    out: _T | None = None, return_stats: Literal[False] = False, **options: Unpack[_Batch]
) -> _T: ...
@overload
def batch_norm(x: _Tensor[_T], weight: Array = None, bias: Array = None, *,
    out: _T | None = None, return_stats: Literal[True], **options: Unpack[_Batch]
) -> tuple[_T, Stats]: ...
@overload
def batch_norm(x: Array, weight: Array = None, bias: Array = None, *,
    out: Array = None, return_stats: bool = False, **options: Unpack[_Batch]) -> Any: ...

@overload
def sync_batch_norm(x: _Host, weight: Array = None, bias: Array = None, *,
    out: _NumPy | None = None, return_stats: Literal[False] = False, **options: Unpack[_Sync]
) -> _NumPy: ...
@overload
def sync_batch_norm(x: _Host, weight: Array = None, bias: Array = None, *,
    out: _NumPy | None = None, return_stats: Literal[True], **options: Unpack[_Sync]
) -> tuple[_NumPy, Stats]: ...
@overload
def sync_batch_norm(x: _Tensor[_T], weight: Array = None, bias: Array = None, *,
    out: _T | None = None, return_stats: Literal[False] = False, **options: Unpack[_Sync]
) -> _T: ...
@overload
def sync_batch_norm(x: _Tensor[_T], weight: Array = None, bias: Array = None, *,
    out: _T | None = None, return_stats: Literal[True], **options: Unpack[_Sync]
) -> tuple[_T, Stats]: ...
@overload
def sync_batch_norm(x: Array, weight: Array = None, bias: Array = None, *,
    out: Array = None, return_stats: bool = False, **options: Unpack[_Sync]) -> Any: ...

@overload
def gated_rms_norm(x: _Host, gate: Array, weight: Array = None, *,
    out: _NumPy | None = None, return_stats: Literal[False] = False, **options: Unpack[_Gated]
) -> _NumPy: ...
@overload
def gated_rms_norm(x: _Host, gate: Array, weight: Array = None, *,
    out: _NumPy | None = None, return_stats: Literal[True], **options: Unpack[_Gated]
) -> tuple[_NumPy, Stats]: ...
@overload
def gated_rms_norm(x: _Tensor[_T], gate: Array, weight: Array = None, *,
    out: _T | None = None, return_stats: Literal[False] = False, **options: Unpack[_Gated]
) -> _T: ...
@overload
def gated_rms_norm(x: _Tensor[_T], gate: Array, weight: Array = None, *,
    out: _T | None = None, return_stats: Literal[True], **options: Unpack[_Gated]
) -> tuple[_T, Stats]: ...
@overload
def gated_rms_norm(x: Array, gate: Array, weight: Array = None, *,
    out: Array = None, return_stats: bool = False, **options: Unpack[_Gated]) -> Any: ...

@overload
def quantized_layer_norm(x: _Host, weight: Array = None, bias: Array = None, *,
    residual: None = None, out: Outputs = None, return_stats: Literal[False] = False,
    **options: Unpack[_Quantized]) -> tuple[_NumPy, Array]: ...
@overload
def quantized_layer_norm(x: _Host, weight: Array = None, bias: Array = None, *,
    residual: _Host, out: Outputs = None, return_stats: Literal[False] = False,
    **options: Unpack[_Quantized]) -> tuple[_NumPy, Array, _NumPy]: ...
@overload
def quantized_layer_norm(x: _Tensor[_T], weight: Array = None, bias: Array = None, *,
    residual: None = None, out: Outputs = None, return_stats: Literal[False] = False,
    **options: Unpack[_Quantized]) -> tuple[_T, Array]: ...
@overload
def quantized_layer_norm(x: _Tensor[_T], weight: Array = None, bias: Array = None, *,
    residual: _Tensor[_T], out: Outputs = None, return_stats: Literal[False] = False,
    **options: Unpack[_Quantized]) -> tuple[_T, Array, _T]: ...
@overload
def quantized_layer_norm(x: Array, weight: Array = None, bias: Array = None, *,
    residual: Array = None, out: Outputs = None, return_stats: bool = False,
    **options: Unpack[_Quantized]) -> Any: ...

@overload
def quantized_rms_norm(x: _Host, weight: Array = None, *,
    residual: None = None, out: Outputs = None, return_stats: Literal[False] = False,
    **options: Unpack[_QuantizedRms]) -> tuple[_NumPy, Array]: ...
@overload
def quantized_rms_norm(x: _Host, weight: Array = None, *,
    residual: _Host, out: Outputs = None, return_stats: Literal[False] = False,
    **options: Unpack[_QuantizedRms]) -> tuple[_NumPy, Array, _NumPy]: ...
@overload
def quantized_rms_norm(x: _Tensor[_T], weight: Array = None, *,
    residual: None = None, out: Outputs = None, return_stats: Literal[False] = False,
    **options: Unpack[_QuantizedRms]) -> tuple[_T, Array]: ...
@overload
def quantized_rms_norm(x: _Tensor[_T], weight: Array = None, *,
    residual: _Tensor[_T], out: Outputs = None, return_stats: Literal[False] = False,
    **options: Unpack[_QuantizedRms]) -> tuple[_T, Array, _T]: ...
@overload
def quantized_rms_norm(x: Array, weight: Array = None, *,
    residual: Array = None, out: Outputs = None, return_stats: bool = False,
    **options: Unpack[_QuantizedRms]) -> Any: ...
