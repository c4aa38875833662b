"""A call that takes none of our routes: PyTorch's own norm, with the other stages around it.

Exported programs, other devices and tensor subclasses know that norm, and may lack float64.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pynorm.torch import _private
from pynorm.torch._norm import CHANNEL_KINDS, Norm, Operands
from pynorm.torch._routes import _formula, _stages
from pynorm.torch._routes._autograd import Normalize
from pynorm.torch._routes._checks import check_operands, check_options
from pynorm.torch._routes._conventions import HALVES, suggested_format

_RUNNING = ("running_mean", "running_var")


def forward(norm: Norm, x: Tensor, weight: Any, bias: Any, operands: Operands, shape: Any) -> Any:
    """What `run` returns. `shape` is a `normalized_shape` for PyTorch to judge."""
    check_options(norm.activation, norm.negative_slope, norm.weight_offset)
    if isinstance(x, Tensor) and x.is_quantized:
        raise TypeError(
            f"input is quantized ({x.dtype}). PyTorch's eager quantization replaces only its own "
            "layers, so call pynorm.torch.revert(model) before preparing the model for it"
        )
    running = [operands.get(name) for name in _RUNNING]
    others = {name: each for name, each in operands.items() if name not in _RUNNING}
    if norm.process_group is not None:  # PyTorch's norm knows no ranks
        check_operands(norm, x, weight, bias, others)
        return Normalize.apply(x, weight, bias, (_formula, norm, operands), *operands.values())
    if _is_pytorchs_own(norm, x, weight, bias, others, running):
        return _stages.after_affine(norm, _norm(norm, x, weight, bias, running, shape), {})
    scale = others.pop("fixed_scale", None)
    check_operands(norm, x, weight, bias, others)
    totals = []
    if (residual := operands.get("residual")) is not None:
        totals = [laid_out(_stages.added(x, residual, norm.total_dtype), x, norm.memory_format)]
    wide = _stages.before_statistics(norm, totals[0] if totals else x, operands)
    moved = [None if each is None else each.to(wide.dtype) for each in running]
    y = _stages.affine(norm, _norm(norm, wide, None, None, moved, shape), weight, bias)
    for each, copy in zip(running, moved, strict=True):
        if norm.training and each is not None and each.dtype != wide.dtype:
            each.copy_(copy)  # type: ignore[arg-type]
    y = _stages.after_affine(norm, y, operands)
    if norm.quantizes:
        q, scales = _stages.quantized(norm, y, scale)
        return q, *totals, scales
    y = laid_out(y.to(norm.dtype or x.dtype), x, norm.memory_format)
    return (y, *totals) if totals else y


def _norm(norm: Norm, x: Tensor, weight: Any, bias: Any, running: list[Any], shape: Any) -> Tensor:
    if norm.kind == "group":
        return F.group_norm(x, norm.num_groups, weight, bias, norm.eps)
    if norm.kind in CHANNEL_KINDS:
        function: Any = F.batch_norm if norm.kind == "batch" else F.instance_norm
        return function(x, *running, weight, bias, norm.training, norm.momentum, norm.eps)
    if norm.kind == "l2":
        return F.normalize(x, 2, norm.axes, norm.eps)  # type: ignore[arg-type]
    if shape is None:
        axes, last = tuple(norm.axes), tuple(range(-len(norm.axes), 0))
        y = _norm(norm, x.movedim(axes, last), weight, bias, running, [x.shape[a] for a in axes])
        return laid_out(y.movedim(last, axes), x, norm.memory_format)
    if norm.kind == "layer":
        return F.layer_norm(x, shape, weight, bias, norm.eps)
    return F.rms_norm(x, shape, weight, norm.eps)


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


def _is_pytorchs_own(norm: Norm, x: Any, weight: Any, bias: Any, others: Any, running: Any) -> bool:
    """Whether PyTorch's function takes the call as it is, or should be the one to refuse it."""
    if any(each is not None for each in others.values()) or norm.dtype is not None:
        return False
    if (norm.kind == "rms" and bias is not None) or (weight is not None and norm.weight_offset):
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
