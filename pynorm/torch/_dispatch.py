"""Runs a call on its route, with an autograd node if it needs one, or declines it."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from pynorm.torch import _formula, _kernel, _operators
from pynorm.torch._autograd import Normalize
from pynorm.torch._checks import accepts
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
    **operands: Tensor | None,
) -> Any:
    """y, or (y, total) with a residual; None if the call is left to PyTorch after all."""
    arguments = (norm, x, weight, bias, operands)
    if route is _operators and is_dynamo_compiling():
        if stays_in_graph(*arguments) and accepts(*arguments):
            return _operators.normalize(*arguments)
        return None
    try:
        if route is not _kernel:
            return Normalize.apply(x, weight, bias, (route, norm, operands), *operands.values())
        if is_grad_enabled() and (
            x.requires_grad
            or (weight is not None and weight.requires_grad)
            or (bias is not None and bias.requires_grad)
            or any(each is not None and each.requires_grad for each in operands.values())
        ):
            return _apply(x, weight, bias, (route, norm, operands), *operands.values())
        return _kernel.forward(norm, x, weight, bias, operands, False)
    except (TypeError, ValueError):
        if norm.process_group is not None and (
            route is _formula or are_plain(x, weight, bias, *operands.values())
        ):
            raise  # the ranks may have met already, so this one must not try again
    # The core refuses before it writes. PyTorch then computes the call or raises its own error.
    expect_memory(input=x, weight=weight, bias=bias, **operands)
    return None
