"""The one autograd node. What it saves does not depend on the route that computed the values."""

from collections.abc import Sequence
from itertools import compress
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from pynorm.torch import _formula, _kernel, _operators
from pynorm.torch._norm import Norm, Operands
from pynorm.torch._route import backward_route
from pynorm.torch._tensors import are_plain

_GRADIENT_OF = {name: f"d{name}" for name in ("residual", "skip", "gate")}
_FIRST_GRADIENTS = ("dx", "dweight", "dbias")
_USUAL = (*_FIRST_GRADIENTS, None)


class Normalize(torch.autograd.Function):
    # With ctx in forward, not setup_context, for which apply() binds a signature on every call.
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        call: tuple[ModuleType, Norm, Operands],
        *_: Tensor | None,  # the operands again, for autograd to see
    ) -> Any:
        route, norm, operands = call
        results = route.forward(norm, x, weight, bias, operands)
        total = results[1] if len(results) == 3 else None
        ctx.needs_formula = route is _formula
        names = (*_FIRST_GRADIENTS, None, *map(_GRADIENT_OF.get, operands)) if operands else _USUAL
        _save(ctx, norm, names, results[-1], total, x, weight, bias, operands)
        return results[0] if total is None else results[:2]

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, dtotal: Tensor | None = None) -> Any:
        route = _formula if dy is None or ctx.needs_formula else backward_route(dy, dtotal)
        return _gradients(ctx, route, dy, dtotal)


# The engine calls apply(), which would take two frames to find backward() again on every call.
Normalize._backward_cls.apply = Normalize.backward  # type: ignore[attr-defined]


def _save(
    ctx: Any,
    norm: Norm,
    names: Sequence[str | None],
    stats: Tensor,
    total: Tensor | None,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    operands: Operands,
) -> None:
    """`names` are those of the gradients of the node's inputs."""
    if bias is not None and norm.activation is None:
        # Only its shape and dtype are needed, so it may change before the backward pass.
        if (
            weight is not None
            and weight.dtype is bias.dtype
            and (weight.ndim == bias.ndim == 1 or weight.shape == bias.shape)
        ):
            bias = weight
        else:
            bias = bias.new_zeros(()).expand(bias.shape)
    terms = None  # the dtypes of a total's two, which their gradients must have
    kept: Operands = {}
    if operands:
        if total is not None and (residual := operands["residual"]) is not None:
            terms, x = (x.dtype, residual.dtype), total
        read_again = ("gate",) if norm.activation is None else ("skip",)
        kept = {name: operands[name] for name in read_again if operands.get(name) is not None}
    ctx.call = norm, names, tuple(kept), terms
    # The statistics come first: no layer of PyTorch's saves their like, so checkpointing notices
    # if one ever takes this node's place.
    ctx.save_for_backward(stats, x, weight, bias, *kept.values())
    ctx.set_materialize_grads(False)


def _gradients(
    ctx: Any, route: ModuleType, dy: Tensor | None, dtotal: Tensor | None
) -> tuple[Tensor | None, ...]:
    """One for each input of the node."""
    norm, names, kept, terms = ctx.call
    needs = [name for name in compress(names, ctx.needs_input_grad) if name]
    if dy is None and norm.process_group is None:
        return tuple(dtotal if n in needs and n in ("dx", "dresidual") else None for n in names)
    stats, x, weight, bias, *others = ctx.saved_tensors
    if dy is None:  # the other ranks' samples may have a gradient, and then so have these
        dy = torch.zeros_like(x)
    operands = dict(zip(kept, others, strict=True)) if kept else {}
    is_skip_only_added = "dskip" in needs and "skip" not in operands
    if is_skip_only_added:
        needs.remove("dskip")
    addends, copy_dtype = {}, None
    if terms:  # both have the total's gradient
        operands["dtotal"] = dtotal
        addends = {
            n: dtype for n, dtype in zip(("dx", "dresidual"), terms, strict=True) if n in needs
        }
        needs = [name for name in needs if name not in addends] + ["dx"] * bool(addends)
        for dtype in addends.values():
            if dtype is not x.dtype:  # or autograd would cast dx in a pass of its own
                copy_dtype = dtype
    arguments = (norm, dy, stats, x, weight, bias, operands, needs, copy_dtype)
    try:
        found = route.backward(*arguments)
    except (TypeError, ValueError):
        if route is not _kernel or are_plain(dy, dtotal):
            raise
        found = _formula.backward(*arguments)
    if addends:
        dx = found.pop("dx")
        found |= {
            n: found["dx_copy"] if dtype is copy_dtype else dx for n, dtype in addends.items()
        }
    elif is_skip_only_added:
        found["dskip"] = dy
    return tuple([found.get(name) for name in names])


# A compiled graph holds no node of ours, so the operators get the same two halves.
def _setup_operator(ctx: Any, inputs: Sequence[Any], output: Sequence[Any]) -> None:
    _, total, stats, batch = output
    norm, x, weight, bias, operands, _ = _operators.parse(inputs)
    names: list[str | None] = [*_FIRST_GRADIENTS, *map(_GRADIENT_OF.get, operands)]
    names += [None] * (len(inputs) - len(names))
    _save(ctx, norm, names, stats, total, x, weight, bias, operands)
    ctx.mark_non_differentiable(*(each for each in (stats, batch) if each is not None))


def _operator_gradients(ctx: Any, dy: Tensor | None, dtotal: Tensor | None, *_: Any) -> Any:
    return _gradients(ctx, _formula if torch.is_grad_enabled() else _operators, dy, dtotal)


for _operator in _operators.norm_operator, _operators.sync_operator:
    _operator.register_autograd(_operator_gradients, setup_context=_setup_operator)
