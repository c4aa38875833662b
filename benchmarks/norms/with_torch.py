"""The contenders that go through PyTorch's autograd."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from benchmarks.contest import Call, Passes
from benchmarks.norms.cases import EPS, INCOMING, LEARNED, Arrays, Norm
from pynorm._verify._stages import QUANTIZED_LIMITS
from pynorm.torch import functional

_LEAST_SCALE = torch.finfo(torch.float32).tiny


def _through_autograd(case: Norm, function: Any, tensors: Arrays) -> Passes | None:
    """`function` takes the arrays in their order, with any channels on axis 1."""
    if function is None:
        return None
    moved = case.channels_last

    def restored(tensor: Any) -> Any:
        return tensor.movedim(1, -1) if moved and tensor.ndim > 1 else tensor

    given = {n: t.movedim(-1, 1) if moved and t.ndim > 1 else t for n, t in tensors.items()}
    incoming = [given.pop(name) for name in INCOMING if name in given]
    plain = partial(function, *given.values())
    forward = (lambda: restored(plain())) if moved else plain
    if case.quantized:
        return Passes(forward)
    learned = {f"d{n}": each.detach().requires_grad_() for n, each in given.items() if n in LEARNED}
    leaves, fixed = [*learned.values()], [each for n, each in given.items() if n not in LEARNED]

    def record(repeated: bool) -> Call:
        results = function(*leaves, *fixed)
        gradients = partial(torch.autograd.grad, results, leaves, incoming, retain_graph=repeated)
        return lambda: dict(zip(learned, map(restored, gradients()), strict=True))

    def penalty() -> Arrays:
        y = function(*leaves, *fixed)
        (slope,) = torch.autograd.grad(y, leaves[0], incoming[0] * y, create_graph=True)
        gradients = torch.autograd.grad(slope, leaves, slope.detach(), materialize_grads=True)
        return dict(zip(learned, map(restored, gradients), strict=True))

    return Passes(forward, record, penalty=None if case.has_residual else penalty)


def ours(case: Norm) -> Callable[[Arrays], Passes | None]:
    return partial(_through_autograd, case, _functional(case))


def eager(case: Norm) -> Callable[[Arrays], Passes | None]:
    return partial(_through_autograd, case, _formula(case))


def compiled(case: Norm) -> Callable[[Arrays], Passes | None]:
    # Or Inductor would keep the tuning that it did while other processes had the card.
    function = torch.compile(_formula(case), dynamic=False, options={"autotune_local_cache": False})
    return partial(_through_autograd, case, function)


def liger(case: Norm) -> Callable[[Arrays], Passes | None]:
    return partial(_through_autograd, case, _liger(case))


def _functional(case: Norm) -> Callable[..., Any]:
    if case.operator == "l2_normalize":
        return partial(functional.normalize, dim=case.axis, eps=EPS)
    options = case.options()
    if case.per_channel:
        del options["channel_axis"]
    else:
        options["normalized_shape"] = (case.shape[case.axis],)
        if case.axis == -1:
            options.pop("axis", None)
    options |= {n: getattr(torch, options[n]) for n in options.keys() & {"dtype", "total_dtype"}}
    if case.operator == "batch_norm" and case.training:
        options |= {"running_mean": None, "running_var": None}
    function = partial(getattr(functional, case.operator), **options)
    present = {"residual": case.has_residual, "gate": case.gated, "skip": case.skip}
    names = [
        "input",
        *filter(present.get, present),
        "weight",
        "bias",
        "running_mean",
        "running_var",
    ]
    return lambda *tensors: function(**dict(zip(names, tensors, strict=False)))


def _formula(case: Norm) -> Callable[..., Any]:
    """The case as a model would write it. It takes the arrays in their order."""

    def norm(x: Any, weight: Any = None, bias: Any = None, *running: Any) -> Any:
        if case.operator == "group_norm":
            return F.group_norm(x, case.groups, weight, bias, EPS)
        if case.operator == "instance_norm":
            return F.instance_norm(x, weight=weight, bias=bias, eps=EPS)
        if case.operator == "batch_norm":
            mean, variance = running or (None, None)
            return F.batch_norm(x, mean, variance, weight, bias, case.training, eps=EPS)
        if case.operator == "l2_normalize":
            return F.normalize(x, dim=case.axis, eps=EPS)
        rows = x if case.axis == -1 else x.movedim(case.axis, -1)
        if "rms" in case.operator:
            y = F.rms_norm(rows, length, weight, EPS)
        else:
            y = F.layer_norm(rows, length, weight, bias, EPS)
        return y if case.axis == -1 else y.movedim(-1, case.axis)

    def activated(y: Any) -> Any:
        return getattr(F, case.activation)(y) if case.activation else y

    def plain(x: Any, *parameters: Any) -> Any:
        return activated(norm(x, *parameters))

    def modulated(x: Any, weight: Any, bias: Any) -> Any:
        return activated(norm(x) * (1 + weight) + bias)

    def with_skip(x: Any, skip: Any, *parameters: Any) -> Any:
        return activated(norm(x, *parameters) + skip)

    def gated(x: Any, gate: Any, weight: Any) -> Any:
        return norm(x, weight) * F.silu(gate)

    def with_residual(x: Any, residual: Any, *parameters: Any) -> Any:
        total = x + residual
        if case.total_dtype:
            return norm(total, *(each.to(total.dtype) for each in parameters)).to(x.dtype), total
        return norm(total, *parameters), total

    def quantized(x: Any, weight: Any) -> Any:
        y, limit = norm(x.float(), weight.float()), QUANTIZED_LIMITS[case.quantized]
        scale = (y.abs().amax(-1, keepdim=True) / limit).clamp(min=_LEAST_SCALE)
        q = (y / scale).clamp(-limit, limit)
        q = q.round() if case.quantized == "int8" else q
        return q.to(getattr(torch, case.quantized)), scale

    length = (case.shape[case.axis],)
    forms = {
        modulated: case.modulated,
        with_skip: case.skip,
        gated: case.gated,
        with_residual: case.has_residual,
        quantized: case.quantized,
    }
    return next(filter(forms.get, forms), plain)


def _liger(case: Norm) -> Callable[..., Any] | None:
    from liger_kernel.ops.fused_add_rms_norm import LigerFusedAddRMSNormFunction
    from liger_kernel.ops.group_norm import LigerGroupNormFunction
    from liger_kernel.ops.layer_norm import LigerLayerNormFunction
    from liger_kernel.ops.rms_norm import LigerRMSNormFunction

    if case.dtype == "float64" or case.activation or case.channels_last:
        return None
    if case.modulated or case.total_dtype:
        return None
    if case.operator == "group_norm" and case.groups:
        # Four warps hold a whole group, so a larger one is all spills, and slow to compile.
        if math.prod(case.shape[1:]) // case.groups > 2**15:
            return None
        return lambda *t: LigerGroupNormFunction.apply(*t, case.shape[1], case.groups, EPS)
    if case.axis != -1:
        return None
    rms = EPS, 0.0, "llama", False  # not in place, which would overwrite dy
    return {
        "rms_norm": lambda *t: LigerRMSNormFunction.apply(*t, *rms),
        "add_rms_norm": lambda *t: LigerFusedAddRMSNormFunction.apply(*t, *rms),
        "layer_norm": lambda *t: LigerLayerNormFunction.apply(*t, EPS),
    }.get(case.operator)
