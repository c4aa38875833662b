"""The one autograd node. What it saves does not depend on the route that computed the values."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from pynorm.torch import _formula, _kernel, _operators
from pynorm.torch._norm import Norm
from pynorm.torch._route import backward_route
from pynorm.torch._tensors import are_plain


class Normalize(torch.autograd.Function):
    # With ctx in forward, not setup_context, for which apply() binds a signature on every call.
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        other: Tensor | None,
        call: tuple[ModuleType, Norm, Tensor | None, Tensor | None],
    ) -> Any:
        route, norm, running_mean, running_var = call
        results = route.forward(norm, x, weight, bias, other, running_mean, running_var)
        total = results[1] if len(results) == 3 else None
        ctx.needs_formula = route is _formula
        _save(ctx, norm, results[-1], total, x, weight, bias, other)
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
    stats: Tensor,
    total: Tensor | None,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    other: Tensor | None,
) -> None:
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
    if other is not None:
        if total is not None:
            terms, x = (x.dtype, other.dtype), total
        if norm.activation is None and norm.gate_activation is None:
            other = None  # it is only added
    ctx.call = norm, terms
    # The statistics come first: no layer of PyTorch's saves their like, so checkpointing notices
    # if one ever takes this node's place.
    ctx.save_for_backward(stats, x, weight, bias, other)
    ctx.set_materialize_grads(False)


def _gradients(
    ctx: Any, route: ModuleType, dy: Tensor | None, dtotal: Tensor | None
) -> tuple[Tensor | None, ...]:
    """One for each input of a node whose first four are x, weight, bias and other."""
    needed, (norm, terms) = ctx.needs_input_grad, ctx.call
    rest = (None,) * (len(needed) - 4)
    if dy is None and norm.process_group is None:
        return (dtotal if needed[0] else None, None, None, dtotal if needed[3] else None, *rest)
    stats, x, weight, bias, other = ctx.saved_tensors
    if dy is None:  # the other ranks' samples may have a gradient, and then so have these
        dy = torch.zeros_like(x)
    needs, copy_dtype = needed[:4], None
    if terms:
        needs = (needed[0] or needed[3], needed[1], needed[2], False)
        for dtype, need in zip(terms, (needed[0], needed[3]), strict=True):
            if need and dtype is not x.dtype:  # or autograd would cast dx in a pass of its own
                copy_dtype = dtype
    arguments = (norm, dy, dtotal, stats, x, weight, bias, other, needs, copy_dtype)
    try:
        dx, dweight, dbias, dother = route.backward(*arguments)
    except (TypeError, ValueError):
        if route is not _kernel or are_plain(dy, dtotal):
            raise
        dx, dweight, dbias, dother = _formula.backward(*arguments)
    if terms:
        dx, dother = (dother if dtype is copy_dtype else dx for dtype in terms)
    elif other is None:
        dother = dy
    return (dx if needed[0] else None, dweight, dbias, dother if needed[3] else None, *rest)


# A compiled graph holds no node of ours, so the operators get the same two halves.
def _setup_operator(ctx: Any, inputs: Sequence[Any], output: Sequence[Any]) -> None:
    _, total, stats, batch = output
    _save(ctx, Norm(*inputs[7:]), stats, total, *inputs[:4])
    ctx.mark_non_differentiable(*(each for each in (stats, batch) if each is not None))


def _operator_gradients(ctx: Any, dy: Tensor | None, dtotal: Tensor | None, *_: Any) -> Any:
    return _gradients(ctx, _formula if torch.is_grad_enabled() else _operators, dy, dtotal)


for _operator in _operators.norm_operator, _operators.sync_operator:
    _operator.register_autograd(_operator_gradients, setup_context=_setup_operator)
