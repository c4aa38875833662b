"""Whether a pass takes the kernels, the registered operators or the formula.

A route is one of the modules `_kernel`, `_operators` and `_formula`, whose `forward` and `backward`
take and give the same things; or `_transformed`, which makes its own autograd nodes. `_metadata`
leads to one of those. For a general call, `_general` stands in for `_formula` and for PyTorch.
"""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor, strided
from torch.compiler import is_dynamo_compiling

from pynorm.torch import _private
from pynorm.torch._norm import SELECTORS, Operands
from pynorm.torch._routes import _formula, _kernel, _metadata, _operators, _transformed
from pynorm.torch._tensors import DTYPES, PLAIN_TYPES, are_plain, has_cuda_kernels, has_kernels


def forward_route(x: Tensor, *others: Tensor | None) -> ModuleType | None:
    """None for a call that is PyTorch's. Until this is known, x may not even have a shape."""
    if type(x) not in PLAIN_TYPES or x.is_nested:
        return _route_beneath(x, *others)
    for other in others:
        if other is not None and type(other) not in PLAIN_TYPES:
            return _route_beneath(x, *others)
    if _private.is_undisturbed():  # the kernels refuse other dtypes and layouts themselves
        return _kernel if x.is_cpu or (x.is_cuda and has_cuda_kernels()) else None
    if x.layout is not strided or not has_kernels(x.device):
        return None
    if any(each is not None and each.dtype not in DTYPES for each in (x, *others)):
        return None
    if _private.is_transformed():
        return _transformed if _private.takes_functions() and not _private.is_watched() else None
    if is_dynamo_compiling():  # an exported program should run where pynorm is not installed
        return None if _is_exporting() else _operators
    if not _private.is_watched():
        return _kernel
    # Checkpointing runs a layer twice, perhaps only once under the mode, and takes what one run
    # saved for the other's. So there a mode must not change whose layer it is.
    hooks = _private.saved_tensor_hooks(True)
    hooks = hooks and getattr(hooks[0], "outer", hooks)  # recompute()'s own do not count
    return _operators if hooks and not _private.is_recorded() else None


def general_route(x: Tensor, weight: Any, bias: Any, operands: Operands) -> ModuleType | None:
    """`forward_route` for a call that may have selectors, which are not floats."""
    given = {name: each for name, each in operands.items() if each is not None}
    if any(type(given[name]) not in PLAIN_TYPES for name in SELECTORS if name in given):
        return None
    route = forward_route(x, weight, bias, *[e for n, e in given.items() if n not in SELECTORS])
    return None if route is _transformed else route


def _route_beneath(*tensors: Any) -> ModuleType | None:
    if is_dynamo_compiling() or not any(map(_metadata.is_carrier, tensors)):
        return None
    return forward_route(*map(_metadata.bare, tensors)) and _metadata


def backward_route(dy: Tensor, dtotal: Tensor | None) -> ModuleType:
    """For tensors that the forward pass found plain."""
    is_usual = type(dy) is Tensor and (dtotal is None or type(dtotal) is Tensor)
    if is_usual and _private.is_undisturbed():
        return _kernel  # which refuses other gradients that are not plain
    if _private.is_transformed():
        return _formula
    if is_dynamo_compiling():
        return _operators
    if not are_plain(dy, dtotal):
        return _formula
    if not _private.is_watched():
        return _kernel
    return _formula if _private.is_recorded() else _operators


@_private.constant_in_graphs  # PyTorch 2.11 would trace it as True under torch.compile too
def _is_exporting() -> bool:
    return torch.compiler.is_exporting()
