"""A call that takes none of our routes: PyTorch's own norm, with the fused stages around it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pynorm.torch import _formula
from pynorm.torch._checks import check_activation, check_operands
from pynorm.torch._conventions import HALVES, suggested_format
from pynorm.torch._norm import Norm, Operands
from pynorm.torch._route import _is_transformed


def compose(
    function: Callable[..., Tensor],
    norm: Norm,
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *running: Tensor | None,
    **operands: Tensor | None,
) -> Tensor:
    """y, from PyTorch's `function(x, weight, bias, *running)`, and any skip or gate."""
    check_activation(norm.activation, norm.negative_slope)
    if isinstance(x, Tensor) and x.is_quantized:
        raise TypeError(
            f"input is quantized ({x.dtype}). PyTorch's eager quantization replaces only its own "
            "layers, so call pynorm.torch.revert(model) before preparing the model for it"
        )
    if is_pytorchs_own(norm, x, weight, bias, operands, *running):
        return _formula.activate(
            function(x, weight, bias, *running), norm.activation, norm.negative_slope
        )
    check_operands(norm, x, weight, bias, operands)
    wide = _formula.before_statistics(norm, x, operands)
    if (
        norm.broadcasts(weight)
        or norm.broadcasts(bias)
        or (norm.kind == "rms" and bias is not None)
    ):
        y = _formula.affine(norm, _tracked(function, norm, wide, None, None, running), weight, bias)
    else:
        if weight is not None and norm.weight_offset:
            weight = _formula.widened(weight) + norm.weight_offset
        y = _tracked(function, norm, wide, weight, bias, running)
    y = _formula.after_affine(norm, y, operands).to(norm.dtype or x.dtype)
    return laid_out(y, x, norm.memory_format)


def laid_out(y: Tensor, x: Tensor, memory_format: torch.memory_format) -> Tensor:
    """y with the strides that the kernels give, so that a view of it works on any route."""
    if not isinstance(y, Tensor) or y.is_nested or _is_transformed():
        return y
    if memory_format is torch.preserve_format:
        memory_format = suggested_format(x)
        if not x.is_contiguous(memory_format=memory_format):
            return y if y.stride() == x.stride() else torch.zeros_like(x, dtype=y.dtype) + y
    if y.is_contiguous(memory_format=memory_format):
        return y  # and a graph gets no node
    return y.contiguous(memory_format=memory_format)


def is_pytorchs_own(
    norm: Norm, x: Any, weight: Any, bias: Any, operands: Operands, *running: Any
) -> bool:
    """Whether PyTorch's function takes the call as it is, or should be the one to refuse it."""
    if any(each is not None for each in operands.values()):
        return False
    if norm.dtype is not None or (norm.kind == "rms" and bias is not None):
        return False
    if weight is not None and norm.weight_offset:
        return False
    given = [each for each in (weight, bias, *running) if each is not None]
    if not all(isinstance(each, Tensor) and each.is_floating_point() for each in (x, *given)):
        return True
    if norm.broadcasts(weight) or norm.broadcasts(bias):
        return False
    if all(each.dtype == x.dtype for each in given):
        return True
    mixes = norm.kind in ("instance", "batch") or (norm.kind != "rms" and not x.is_cuda)
    return mixes and x.dtype in HALVES and all(each.dtype == torch.float32 for each in given)


def _tracked(
    function: Callable[..., Tensor],
    norm: Norm,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running: tuple[Tensor | None, ...],
) -> Tensor:
    """`function` with everything in x's dtype. Running statistics of another are written back."""
    weight, bias, *moved = (
        None if each is None else each.to(x.dtype) for each in (weight, bias, *running)
    )
    y = function(x, weight, bias, *moved)
    for each, copy in zip(running, moved, strict=True):
        if norm.training and each is not None and copy is not None and each.dtype != x.dtype:
            each.copy_(copy)
    return y
