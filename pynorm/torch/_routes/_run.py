"""Runs a call on its route, with an autograd node if it needs one, or leaves it to PyTorch."""

import math
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from pynorm.torch import _private
from pynorm.torch._norm import CHANNEL_KINDS, Norm, Operands
from pynorm.torch._recompute._recorder import Recorder
from pynorm.torch._routes import _graphs, _kernel, _metadata, _operators, _pytorch, _transformed
from pynorm.torch._routes._autograd import Normalize
from pynorm.torch._routes._checks import accepts, check_options
from pynorm.torch._routes._choice import forward_route, general_route
from pynorm.torch._tensors import are_plain, expect_memory

# Past the Python half of apply(), which serves only torch.func.
_apply = super(torch.autograd.Function, Normalize).apply


def run(
    route: Any, norm: Norm, x: Tensor, weight: Any, bias: Any, operands: Operands, shape: Any = None
) -> Any:
    """y; or a tuple of y, the total if there is a residual, and the scales if it is quantized."""
    if route is _metadata:
        return _metadata.call(
            _run_bare, norm, shape, [*operands], x, weight, bias, *operands.values()
        )
    if type(norm.weight_offset) is not float or type(norm.negative_slope) is not float:
        check_options(norm.activation, norm.negative_slope, norm.weight_offset)
    is_channel_norm = route and norm.kind in CHANNEL_KINDS and not norm.general
    if is_channel_norm and not _pytorch_agrees(norm, x, weight, bias, operands):
        route = None
    if route is _operators and is_dynamo_compiling():
        return _graphs.call(norm, x, weight, bias, operands)
    if route is _transformed and not accepts(norm, x, weight, bias, operands):
        route = None
    if route is not None:
        needs_node = route is not _kernel
        if is_grad_enabled():
            for each in x, weight, bias, *operands.values():
                if each is not None and each.requires_grad:
                    needs_node = True
                    break
        try:
            if route is _transformed:
                return route.forward(norm, x, weight, bias, operands)
            if norm.quantizes:
                forward = _kernel.quantize if route is _kernel else route.forward
                return forward(norm, x, weight, bias, operands)
            if not needs_node:
                return _kernel.forward(norm, x, weight, bias, operands, False)
            call, hooks = (route, norm, operands), _private.saved_tensor_hooks(True)
            if hooks is not None and type(hooks[0]) is Recorder:
                return hooks[0].run_norm(_all_or_nothing, x, weight, bias, call)
            if norm.momentum and (hooks or _has_inference_tensor(x, weight, bias, operands)):
                return _all_or_nothing(x, weight, bias, call)
            apply = _apply if route is _kernel else Normalize.apply
            return apply(x, weight, bias, call, *operands.values())
        except (TypeError, ValueError):
            # Ranks may have met already, and PyTorch has no say in a general call.
            is_final = norm.process_group is not None or norm.general
            if is_final and are_plain(x, weight, bias, *operands.values()):
                raise
        # The core refuses before it writes. PyTorch then computes the call or raises its own error.
        expect_memory(input=x, weight=weight, bias=bias, **operands)
    return _pytorch.forward(norm, x, weight, bias, operands, shape)


def _run_bare(norm: Norm, shape: Any, names: list[str], *tensors: Any) -> Any:
    x, weight, bias, *others = map(_metadata.bare, tensors)
    operands = dict(zip(names, others, strict=True))
    if norm.general:
        return run(general_route(x, weight, bias, operands), norm, x, weight, bias, operands)
    return run(forward_route(x, weight, bias, *others), norm, x, weight, bias, operands, shape)


def _pytorch_agrees(norm: Norm, x: Tensor, weight: Any, bias: Any, operands: Operands) -> bool:
    """False where PyTorch is stricter than the kernels, so that it can raise its errors."""
    shape = x.shape
    if len(shape) < 2:
        return False
    if norm.kind == "batch":
        mean, var = operands.get("running_mean"), operands.get("running_var")
        if mean is None or var is None:
            if mean is not var or not norm.training:
                return False
        elif mean.requires_grad or var.requires_grad:
            return False
        is_alone = norm.training and norm.process_group is None
        return not is_alone or (norm.eps > 0 and x.numel() != shape[1])
    for each in weight, bias:  # the kernels would also take a value per group
        if each is not None and each.shape != (shape[1],) and each.dim() <= 1:
            return False
    count = x.numel()
    if norm.kind == "instance":
        return count != shape[0] * shape[1] or (count == 0 and math.prod(shape[2:]) != 1)
    return count != norm.num_groups and (count != 0 or 0 not in shape[1:])


def _has_inference_tensor(x: Tensor, weight: Any, bias: Any, operands: Operands) -> bool:
    for each in x, weight, bias, operands.get("skip"), operands.get("where"):
        if each is not None and each.is_inference():
            return True
    return False


def _all_or_nothing(x: Tensor, weight: Any, bias: Any, call: Any) -> Any:
    """Saving a node's tensors may fail, once it has run and has moved the statistics."""
    moved = call[2] if call[1].momentum else {}
    running = [e.data for name, e in moved.items() if "running" in name and e is not None]
    before = [each.clone() for each in running]
    try:
        return Normalize.apply(x, weight, bias, call, *call[2].values())
    except _private.StopRecomputation:
        raise
    except Exception:
        for each, values in zip(running, before, strict=True):
            each.copy_(values)
        raise
