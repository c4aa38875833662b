"""A call's stages and layout in PyTorch's operations, around any function that standardizes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pynorm.torch import _private
from pynorm.torch._norm import Norm
from pynorm.torch._routes import _stages
from pynorm.torch._routes._conventions import suggested_format


def around(standardize: Callable[[Tensor], Tensor], norm: Norm, x: Tensor, *others: Any) -> Any:
    """What `run` returns."""
    weight, bias, operands = others
    totals = []
    if (residual := operands.get("residual")) is not None:
        totals = [laid_out(_stages.added(x, residual, norm.total_dtype), x, norm.memory_format)]
    standard = standardize(_stages.before_statistics(norm, totals[0] if totals else x, operands))
    y = _stages.after_affine(norm, _stages.affine(norm, standard, weight, bias), operands)
    if norm.quantizes:
        q, scales = _stages.quantized(norm, y, operands.get("fixed_scale"))
        return q, *totals, scales
    y = laid_out(y.to(norm.dtype or x.dtype), x, norm.memory_format)
    return (y, *totals) if totals else y


def laid_out(y: Tensor, x: Tensor, memory_format: torch.memory_format) -> Tensor:
    """y with the strides that the kernels give, so that a view of it works on any route."""
    if not isinstance(y, Tensor) or y.is_nested or _private.is_transformed():
        return y
    if memory_format is torch.preserve_format:
        memory_format = suggested_format(x)
        if not x.is_contiguous(memory_format=memory_format):
            return y if y.stride() == x.stride() else torch.zeros_like(x, dtype=y.dtype) + y
    if y.is_contiguous(memory_format=memory_format):
        return y  # and a graph gets no node
    return y.contiguous(memory_format=memory_format)
