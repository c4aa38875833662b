"""Runs a call on its route, with an autograd node if it needs one, or declines it."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from pynorm.torch import _formula, _kernel, _operators
from pynorm.torch._autograd import Normalize
from pynorm.torch._norm import Norm
from pynorm.torch._stepping_aside import stays_in_graph
from pynorm.torch._tensors import are_plain, expect_memory

# Past the Python half of apply(), which serves only torch.func.
_apply = super(torch.autograd.Function, Normalize).apply


def run(
    route: ModuleType,
    norm: Norm,
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    other: Tensor | None = None,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
) -> Any:
    """y, or (y, total) with a residual; None if the call is left to PyTorch after all."""
    if route is _operators and is_dynamo_compiling():
        arguments = (norm, x, weight, bias, other, running_mean, running_var)
        if stays_in_graph(*arguments[:5]) and _operators.accepts(*arguments):
            return _operators.normalize(*arguments)
        return None
    try:
        if route is not _kernel:
            return Normalize.apply(x, weight, bias, other, (route, norm, running_mean, running_var))
        if is_grad_enabled() and (
            x.requires_grad
            or (weight is not None and weight.requires_grad)
            or (bias is not None and bias.requires_grad)
            or (other is not None and other.requires_grad)
        ):
            return _apply(x, weight, bias, other, (route, norm, running_mean, running_var))
        return _kernel.forward(norm, x, weight, bias, other, running_mean, running_var, False)
    except (TypeError, ValueError):
        if norm.process_group is not None and (
            route is _formula or are_plain(x, weight, bias, other, running_mean, running_var)
        ):
            raise  # the ranks may have met already, so this one must not try again
    # The core refuses before it writes. PyTorch then computes the call or raises its own error.
    expect_memory(input=x, weight=weight, bias=bias, **{norm.name_of_other(): other})
    expect_memory(running_mean=running_mean, running_var=running_var)
    return None
