"""Runs a backward pass on its route, with an autograd node of its own if it needs one.

So `create_graph=True` changes no bit of a gradient.
"""

from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from pynorm.torch import _private
from pynorm.torch._norm import SELECTORS
from pynorm.torch._routes import _bare, _formula, _general, _kernel, _second_order
from pynorm.torch._routes._choice import backward_route
from pynorm.torch._tensors import are_plain, expect_memory

_INPUTS = ("dy", "x", "weight", "bias", "skip", "gate", *SELECTORS)


def gradients(route: Any, dtotal: Tensor | None, arguments: tuple[Any, ...]) -> dict[str, Tensor]:
    """`arguments` are those of a route's `backward`. Without a route, one is chosen."""
    if is_grad_enabled():
        return _with_graph(route, dtotal, *arguments)
    route = route or backward_route(arguments[1], dtotal)
    if route is _formula:
        return _by_formula(*arguments)
    try:
        return route.backward(*arguments)
    except (TypeError, ValueError):
        if route is not _kernel or are_plain(arguments[1], dtotal):
            raise
    return _by_formula(*arguments)


def _by_formula(*arguments: Any) -> dict[str, Tensor]:
    return (_general if arguments[0].general else _formula).backward(*arguments)


def _with_graph(route: Any, dtotal: Tensor | None, *arguments: Any) -> dict[str, Tensor]:
    norm, dy, _, x, weight, bias, operands, needs, copy_dtype = arguments
    is_seen = not (is_dynamo_compiling() or _private.is_transformed())
    # A batched gradient has no storage, and hides its graph from a node of ours.
    if not (is_seen and all(e is None or _private.has_storage(e) for e in (dy, dtotal))):
        return _by_formula(*arguments)
    names = [*needs, "dx_copy"] if copy_dtype else needs
    # Without an activation, the bias is only a stand-in with its shape and dtype.
    inputs = dy, x, weight, bias if norm.activation else None, *map(operands.get, _INPUTS[4:])
    found = _Gradients.apply(*inputs, dtotal, (route, names, arguments))
    return dict(zip(names, found, strict=True))


class _Gradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *given: Any) -> tuple[Tensor, ...]:
        *inputs, dtotal, (route, names, arguments) = given
        found = gradients(route, dtotal, arguments)
        ctx.call = arguments[0], names
        ctx.save_for_backward(arguments[2], *inputs)
        ctx.set_materialize_grads(False)
        return tuple(found[name] for name in names)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> Any:
        norm, names = ctx.call
        stats, *saved = ctx.saved_tensors
        inputs = dict(zip(_INPUTS, saved, strict=True))
        expect_memory(**inputs)
        tangents = {name[1:]: each for name, each in zip(names, incoming, strict=True)}
        with _private.without_subclasses():
            if (copy := tangents.pop("x_copy", None)) is not None:
                tangents["x"] = copy if tangents["x"] is None else tangents["x"] + copy
            if norm.process_group is not None and tangents.get("x") is None:
                tangents["x"] = torch.zeros_like(inputs["x"])  # all ranks must meet alike
            found = _second_order.derivatives(norm, stats, inputs, tangents, _bare.jacobian_times)
            found["dtotal"] = tangents.get("x")
            needs = dict(zip((*_INPUTS, "dtotal"), ctx.needs_input_grad, strict=False))
            # As through PyTorch's ReLU, what comes before an activation gets zeros and not None.
            for name in inputs if norm.activation else ():
                if needs[name] and found.get(name) is None:
                    found[name] = torch.zeros_like(inputs[name])
        return *(found.get(name) if is_needed else None for name, is_needed in needs.items()), None
