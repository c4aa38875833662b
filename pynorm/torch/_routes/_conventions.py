"""What code written for PyTorch's norms relies on beyond their values: dtypes and strides."""

from typing import Any

import torch
from torch import Tensor

from pynorm.torch import _private
from pynorm.torch._routes._checks import as_dtype

HALVES = (torch.float16, torch.bfloat16)
_DOUBLES = (torch.float64, torch.complex128)
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}

_OPERATORS = ("layer_norm", "rms_norm", "group_norm", "linalg_vector_norm")
# Asked of PyTorch because its list changes between releases. On a CPU it holds no norm.
_WIDENED_BY_AUTOCAST = frozenset(filter(_private.is_widened_by_cuda_autocast, _OPERATORS))


def result_dtype(operator: str, x: Tensor, dtype: Any) -> torch.dtype | None:
    """The one asked for, or that which autocast makes PyTorch's operator give; None for x's."""
    if dtype is not None:
        return as_dtype("dtype", dtype)
    if isinstance(x, Tensor) and x.is_cuda and operator in _WIDENED_BY_AUTOCAST:
        return torch.float32 if x.dtype in HALVES and torch.is_autocast_enabled("cuda") else None
    return None


def suggested_format(x: Tensor) -> torch.memory_format:
    """The layout that PyTorch reads into x's strides: channels last if they are in that order."""
    strides = x.stride()
    if len(strides) not in _CHANNELS_LAST or strides[1] == 0 or strides[-1] < strides[1]:
        return torch.contiguous_format
    shape, least = x.shape, strides[1]
    for axis in (1, *range(len(shape) - 1, 1, -1)):
        if shape[axis] == 0 or strides[axis] < least:
            return torch.contiguous_format
        least = strides[axis] * shape[axis]
    # Where all but the batch have length 1, the order shows nothing.
    if shape[0] == 0 or strides[0] < least or least == strides[1]:
        return torch.contiguous_format
    return _CHANNELS_LAST[len(shape)]


def batch_norm_format(x: Tensor) -> torch.memory_format:
    """A dense x keeps its layout, whatever the strides of its axes of length 1."""
    if x.is_contiguous():
        return torch.contiguous_format
    last = _CHANNELS_LAST.get(x.dim())
    try:
        if last is not None and x.is_contiguous(memory_format=last):
            return last
    except RuntimeError:  # which that question raises under vmap
        pass
    return suggested_format(x)


def default_rms_eps(x: Tensor) -> Any:
    if not isinstance(x, Tensor):  # a tracer's stand-in, whose dtype PyTorch will know later
        return None
    return 2.0**-52 if x.dtype in _DOUBLES else 2.0**-23
