"""A norm's autograd node. What it saves does not depend on the route that computed the values."""

from itertools import compress
from typing import Any

import torch
from torch import Tensor

from pynorm.torch import _private
from pynorm.torch._norm import SELECTORS, Operands
from pynorm.torch._routes import _formula, _general, _kernel
from pynorm.torch._routes._backward import gradients
from pynorm.torch._tensors import are_plain

_GRADIENT_OF = {name: f"d{name}" for name in ("residual", "skip", "gate")}
_USUAL = ("dx", "dweight", "dbias", None)


class Normalize(torch.autograd.Function):
    # With ctx in forward, not setup_context, for which apply() binds a signature on every call.
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Any, bias: Any, call: Any, *_: Any) -> Any:
        """The operands come again at the end, for autograd to see."""
        route, norm, operands = call
        results = route.forward(norm, x, weight, bias, operands)
        if bias is not None and norm.activation is None:
            # Only its shape and dtype are needed, so it may change before the backward pass.
            is_hooked = _private.saved_tensor_hooks(True) is not None
            if is_hooked and are_plain(bias) and not norm.is_full_size(bias, x):
                bias = bias.data  # a checkpoint's other run may have had an activation fused
            else:
                is_alike = weight is not None and weight.dtype is bias.dtype
                is_alike = is_alike and weight.shape == bias.shape
                bias = weight if is_alike else bias.new_zeros(()).expand(bias.shape)
        names: Any = _USUAL  # of the gradients of the node's inputs
        terms = None  # the dtypes of a total's two, which their gradients must have
        kept: Operands = {}
        if operands:
            names = (*_USUAL, *map(_GRADIENT_OF.get, operands))
            if (residual := operands.get("residual")) is not None:
                terms, x = (x.dtype, residual.dtype), results[1]
                if not (ctx.needs_input_grad[0] or residual.requires_grad):
                    ctx.mark_non_differentiable(x)
            name = "gate" if norm.activation is None else "skip"
            kept = {} if operands.get(name) is None else {name: operands[name]}
            if norm.general:
                kept |= {name: operands[name] for name in SELECTORS if name in operands}
        # What is being compiled has no memory to look at, and keeps to its route.
        is_bound = route is not _kernel and (route in (_formula, _general) or not are_plain(x))
        ctx.call = norm, names, tuple(kept), terms, route if is_bound else None
        # The statistics come first: no layer of PyTorch's saves their like, so checkpointing
        # notices if one ever takes this node's place.
        ctx.save_for_backward(results[-1], x, weight, bias, *kept.values())
        ctx.set_materialize_grads(False)
        return results[:2] if terms else results[0]

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, dtotal: Tensor | None = None) -> Any:
        norm, names, kept, terms, route = ctx.call
        needs = list(filter(None, compress(names, ctx.needs_input_grad)))
        if dy is None and norm.process_group is None:
            return tuple(dtotal if n in needs and n in ("dx", "dresidual") else None for n in names)
        stats, x, weight, bias, *others = ctx.saved_tensors
        if dy is None:  # the other ranks' samples may have a gradient, and then so have these
            dy, route = torch.zeros_like(x), _formula
        operands = dict(zip(kept, others, strict=True)) if kept else {}
        is_skip_only_added = "dskip" in needs and "skip" not in operands
        if is_skip_only_added:
            needs.remove("dskip")
        addends, copy_dtype = {}, None
        if terms:  # both have the total's gradient
            operands["dtotal"] = dtotal
            addends = {n: t for n, t in zip(("dx", "dresidual"), terms, strict=True) if n in needs}
            needs = [name for name in needs if name not in addends] + ["dx"] * bool(addends)
            for dtype in addends.values():
                if dtype is not x.dtype:  # or autograd would cast dx in a pass of its own
                    copy_dtype = dtype
        arguments = (norm, dy, stats, x, weight, bias, operands, needs, copy_dtype)
        found = gradients(route, dtotal, arguments)
        if addends:
            dx = found.pop("dx")
            found |= {n: found["dx_copy"] if t is copy_dtype else dx for n, t in addends.items()}
        elif is_skip_only_added:
            found["dskip"] = torch.where(operands["where"], dy, 0) if "where" in kept else dy
        return tuple(map(found.get, names))
