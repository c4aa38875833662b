"""Whether PyTorch is running eagerly, on tensors whose memory a kernel may simply read."""

import torch
from torch import Tensor
from torch._C import (
    _are_functorch_transforms_active,
    _has_storage,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def is_transformed() -> bool:
    """Whether torch.func or forward-mode derivatives are active; kernels would give them zeros."""
    return _are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_watched() -> bool:
    """Whether a tracer or a mode expects to see every operation, and would miss a kernel."""
    if _len_torch_dispatch_stack() or _is_tracing():
        return True
    return _is_torch_function_mode_enabled() and not all(
        type(mode) is DeviceContext  # what torch.set_default_device leaves
        for mode in _get_current_function_mode_stack()
    )


def is_eager() -> bool:
    """Whether nothing compiles, transforms or watches operations."""
    return not (is_dynamo_compiling() or is_transformed() or is_watched())


def is_plain_gradient(gradient: Tensor | None) -> bool:
    """False for what autograd may hand over: subclasses, batched, sparse and negated tensors."""
    return gradient is None or (
        type(gradient) in PLAIN_TYPES and _has_storage(gradient) and not gradient.is_neg()
    )
