"""A call that takes none of our routes: PyTorch's own norm, with the other stages around it.

Exported programs, other devices and tensor subclasses know that norm, and may lack float64.
Under a transform that is compiled or traced, it only judges the call, and the formula standardizes.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pynorm.torch import _private
from pynorm.torch._norm import CHANNEL_KINDS, Norm, Operands
from pynorm.torch._routes import _formula, _general, _stages
from pynorm.torch._routes._around import around, laid_out
from pynorm.torch._routes._autograd import Normalize
from pynorm.torch._routes._checks import check_operands, check_options
from pynorm.torch._routes._conventions import HALVES
from pynorm.torch._tensors import DTYPES, PLAIN_TYPES, has_kernels

_RUNNING = ("running_mean", "running_var")


def forward(norm: Norm, x: Tensor, weight: Any, bias: Any, operands: Operands, shape: Any) -> Any:
    """What `run` returns. `shape` is a `normalized_shape` for PyTorch to judge."""
    if norm.general:  # PyTorch's norm would ignore what makes it so
        if norm.process_group is None or _private.is_transformed():
            return _general.traced(norm, x, weight, bias, operands)
        return Normalize.apply(x, weight, bias, (_general, norm, operands), *operands.values())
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
    is_formula = _is_transformed_formula(x, weight, bias, *operands.values())
    if not is_formula and _is_pytorchs_own(norm, x, weight, bias, others, running):
        return _stages.after_affine(norm, _norm(norm, x, weight, bias, running, shape), {})
    others.pop("fixed_scale", None)
    check_operands(norm, x, weight, bias, others)

    def standardize(wide: Tensor) -> Tensor:
        moved = [None if each is None else each.to(wide.dtype) for each in running]
        theirs = _norm(norm, wide.detach() if is_formula else wide, None, None, moved, shape)
        for each, copy in zip(running, moved, strict=True):
            if norm.training and each is not None and each.dtype != wide.dtype:
                each.copy_(copy)  # type: ignore[arg-type]
        if not is_formula:
            return theirs
        standard = _formula.bare_norm(norm, wide, *running)
        return standard.contiguous() if theirs.is_contiguous() else standard

    return around(standardize, norm, x, weight, bias, operands)


def _is_transformed_formula(*tensors: Any) -> bool:
    """Whether a transform is active, without which the kernels would take these tensors."""
    return _private.is_transformed() and all(
        type(each) in PLAIN_TYPES
        and each.dtype in DTYPES
        and each.layout is torch.strided
        and not each.is_nested
        and has_kernels(each.device)
        for each in tensors
        if each is not None
    )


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
