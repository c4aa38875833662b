"""What code written for PyTorch's norms relies on beyond their values: dtypes and strides."""

import torch
from torch import Tensor

_HALVES = (torch.float16, torch.bfloat16)
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}

# Asked of PyTorch because its list changes between releases. On a CPU it holds no norm.
_WIDENED_BY_AUTOCAST = frozenset(
    name
    for name in ("layer_norm", "rms_norm", "group_norm", "linalg_vector_norm")
    if torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", "AutocastCUDA")
)


def is_autocast_half(x: Tensor) -> bool:
    return x.is_cuda and x.dtype in _HALVES and torch.is_autocast_enabled("cuda")


def autocast(operator: str, x: Tensor) -> Tensor:
    """x as autocast would hand it to PyTorch's operator."""
    return x.float() if operator in _WIDENED_BY_AUTOCAST and is_autocast_half(x) else x


def channels_first_or_last(x: Tensor) -> Tensor:
    """x in one of the two layouts that most of PyTorch's norms return, since y keeps x's."""
    if x.dim() in _CHANNELS_LAST and x.stride(1) == 1 and not x.is_contiguous():
        return x.contiguous(memory_format=_CHANNELS_LAST[x.dim()])
    return x.contiguous()


def default_rms_eps(x: Tensor) -> float:
    return 2.0**-52 if x.dtype == torch.float64 else 2.0**-23
