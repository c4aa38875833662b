"""Each library's way of running a workload on tensors."""

import functools
import importlib.util
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import contenders
import torch
from gpu_cases import Tensors, channels_last
from workloads import Workload

import pynorm
import pynorm.torch

PEERS = ("eager", "compile", "liger")
_FULL = ("x", "residual", "gate", "skip")
_LEARNED = (*_FULL, "weight", "bias")
_RUNNING = ("running_mean", "running_var")


class Contender(NamedTuple):
    forward: Callable[[Tensors], Any]
    step: Callable[[Tensors], dict[str, Any]]  # y and the gradients; `forward` where there are none


def installed_peers() -> list[str]:
    return [p for p in PEERS if p != "liger" or importlib.util.find_spec("liger_kernel")]


def _pick(tensors: Tensors, *names: str) -> Tensors:
    return {name: tensors[name] for name in names if name in tensors}


def _quantizing(function: Callable[..., Any]) -> Contender:
    def forward(tensors: Tensors) -> dict[str, Any]:
        return dict(zip(("y", "scale"), function(*_pick(tensors, *_LEARNED).values()), strict=True))

    return Contender(forward, forward)


def ours(work: Workload) -> Contender:
    options = work.options() | ({"channel_axis": 1} if work.per_channel else {})
    forward = functools.partial(getattr(pynorm, work.operator), **options)
    if work.quantized:
        return _quantizing(forward)
    if (
        work.total_dtype
    ):  # through autograd, which like the peers gives x and the residual a gradient each
        layer = functools.partial(
            getattr(pynorm.torch.functional, work.operator),
            eps=work.eps,
            total_dtype=getattr(torch, work.total_dtype),
        )
        return _through_autograd(work, lambda x, r, *rest: layer(x, r, work.shape[-1:], *rest))
    backward = functools.partial(getattr(pynorm, f"{work.operator}_backward"), **options)

    def step(tensors: Tensors) -> dict[str, Any]:
        y, *total, stats = forward(**_pick(tensors, *_LEARNED, *_RUNNING), return_stats=True)
        x = total[0] if total else tensors["x"]
        others = _pick(tensors, "gate", "skip", "weight", "bias", "dtotal")
        return {"y": y, **backward(tensors["dy"], x, stats, **others)._asdict()}

    return Contender(lambda tensors: forward(**_pick(tensors, *_LEARNED, *_RUNNING)), step)


def floor(work: Workload) -> Contender:
    """The memory traffic of an operator that reads each array once."""
    if work.quantized:
        return _quantizing(lambda x, _: (x.to(torch.int8), None))

    def forward(tensors: Tensors) -> Any:
        if work.gated or work.skip:
            return torch.add(*_pick(tensors, *_FULL).values())
        # A kernel, where a graph might give clone() to a slower copy engine.
        return [array.neg() for array in _pick(tensors, *_FULL).values()]

    def step(tensors: Tensors) -> dict[str, Any]:
        y, dy = forward(tensors), tensors["dy"]
        if work.total_dtype:
            return {"y": y, "dx": [tensors["residual"] + tensors["dtotal"], dy.neg()]}
        if work.has_residual:
            return {"y": y, "dx": torch.addcmul(tensors["x"], dy, tensors["dtotal"])}
        others = [array.neg() for array in _pick(tensors, "gate", "skip").values()]
        return {"y": y, "dx": [tensors["x"] + dy, *others]}

    return Contender(forward, step)


def _through_autograd(work: Workload, function: Callable[..., Any]) -> Contender:
    def step(tensors: Tensors) -> dict[str, Any]:
        learned = {n: t.detach().requires_grad_() for n, t in _pick(tensors, *_LEARNED).items()}
        results = function(*learned.values(), *_pick(tensors, *_RUNNING).values())
        incoming = list(_pick(tensors, "dy", "dtotal").values())
        gradients = torch.autograd.grad(results, list(learned.values()), incoming)
        y = results[0] if work.has_residual else results
        return {"y": y.detach()} | {f"d{n}": g for n, g in zip(learned, gradients, strict=True)}

    return Contender(lambda t: function(*_pick(t, *_LEARNED, *_RUNNING).values()), step)


def compiled(function: Any) -> Any:
    # Or Inductor would keep the tuning that it did while other processes had the card.
    return torch.compile(function, dynamic=False, options={"autotune_local_cache": False})


def _liger(work: Workload) -> Callable[..., Any] | None:
    from liger_kernel.ops.fused_add_rms_norm import LigerFusedAddRMSNormFunction
    from liger_kernel.ops.group_norm import LigerGroupNormFunction
    from liger_kernel.ops.layer_norm import LigerLayerNormFunction
    from liger_kernel.ops.rms_norm import LigerRMSNormFunction

    if work.dtype == "float64" or work.activation or channels_last(work):
        return None
    if work.modulated or work.total_dtype:
        return None
    if work.operator == "group_norm" and work.groups:
        # Four warps hold a whole group, so a larger one is all spills, and slow to compile.
        if math.prod(work.shape[1:]) // work.groups > 2**15:
            return None
        return lambda *t: LigerGroupNormFunction.apply(*t, work.shape[1], work.groups, work.eps)
    if work.axis != -1:
        return None
    rms = work.eps, 0.0, "llama", False  # not in place, which would overwrite dy
    return {
        "rms_norm": lambda *t: LigerRMSNormFunction.apply(*t, *rms),
        "add_rms_norm": lambda *t: LigerFusedAddRMSNormFunction.apply(*t, *rms),
        "layer_norm": lambda *t: LigerLayerNormFunction.apply(*t, work.eps),
    }.get(work.operator)


def make(name: str, work: Workload) -> Contender | None:
    """None where that library has no such operator."""
    if name in ("pynorm", "floor"):
        return ours(work) if name == "pynorm" else floor(work)
    function = _liger(work) if name == "liger" else contenders.torch_forward(work)
    if name == "compile":
        torch.compiler.reset()
        function = compiled(function)
    if function is None:
        return None
    return _quantizing(function) if work.quantized else _through_autograd(work, function)
