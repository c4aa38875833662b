"""The one decision: whether a pass takes the kernels, the registered operators or a formula.

A route is one of the modules `_kernel`, `_operators` and `_formula`, whose `forward` and `backward`
take and give the same things.
"""

from types import ModuleType

import torch
from torch import Tensor, is_grad_enabled, strided
from torch._C import (
    _are_functorch_transforms_active,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

from pynorm.torch import _formula, _kernel, _operators
from pynorm.torch._tensors import (
    DTYPES,
    PLAIN_TYPES,
    are_plain,
    constant_in_graphs,
    has_cuda_kernels,
    has_kernels,
)


def forward_route(x: Tensor, *others: Tensor | None) -> ModuleType | None:
    """None for a call that is PyTorch's. Until this is known, x may not even have a shape."""
    if type(x) not in PLAIN_TYPES or x.is_nested:
        return None
    for other in others:
        if other is not None and type(other) not in PLAIN_TYPES:
            return None
    if _is_undisturbed():  # the kernels refuse other dtypes and layouts themselves
        return _kernel if x.is_cpu or (x.is_cuda and has_cuda_kernels()) else None
    if _is_transformed() or x.layout is not strided or not has_kernels(x.device):
        return None
    if any(each is not None and each.dtype not in DTYPES for each in (x, *others)):
        return None
    if is_dynamo_compiling():
        # An exported program should run where pynorm is not installed. The flag is read directly
        # because PyTorch 2.11 traces is_exporting() as True under torch.compile too.
        return None if torch.compiler._is_exporting_flag else _operators
    if not _is_watched():
        return _kernel
    # Checkpointing runs a layer twice, perhaps only once under the mode, and takes what one run
    # saved for the other's. So there a mode must not change whose layer it is.
    return _operators if _hooks_saved_tensors() and not _is_recorded() else None


def backward_route(dy: Tensor, dtotal: Tensor | None) -> ModuleType:
    """For tensors that the forward pass found plain."""
    if is_grad_enabled():  # the pass is itself differentiated
        return _formula
    if _is_undisturbed() and type(dy) is Tensor and (dtotal is None or type(dtotal) is Tensor):
        return _kernel  # which refuses other gradients that are not plain
    if _is_transformed():
        return _formula
    if is_dynamo_compiling():
        return _operators
    if not are_plain(dy, dtotal):
        return _formula
    if not _is_watched():
        return _kernel
    return _formula if _is_recorded() else _operators


def _is_undisturbed() -> bool:
    """The usual case, in one frame: no compiler, transform, tracer or mode of any kind."""
    return not (
        is_dynamo_compiling()
        or _are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or _len_torch_dispatch_stack()
        or _is_tracing()
        or _is_torch_function_mode_enabled()
    )


def _is_transformed() -> bool:
    """Whether torch.func or forward-mode derivatives are active; kernels would give them zeros."""
    return _is_under_functorch() or forward_ad._current_level >= 0


@constant_in_graphs  # or the call would stay in the graph, and keep it out of the compiler's cache
def _is_under_functorch() -> bool:
    return _are_functorch_transforms_active()


def _is_watched() -> bool:
    """Whether a tracer or a mode expects to see every operation, and would miss a kernel."""
    if _len_torch_dispatch_stack() or _is_tracing():
        return True
    return _is_torch_function_mode_enabled() and not all(
        type(mode) is DeviceContext  # what torch.set_default_device leaves
        for mode in _get_current_function_mode_stack()
    )


def _is_recorded() -> bool:
    """Whether the watcher is a tracer, whose program should not need pynorm."""
    tracers = torch._C._TorchDispatchModeKey.__members__.values()
    return (
        _is_tracing()
        or torch._ops._len_torch_dispatch_stack_pre_dispatch() > 0
        or any(torch._C._get_dispatch_mode(key) is not None for key in tracers)
    )


def _hooks_saved_tensors() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
