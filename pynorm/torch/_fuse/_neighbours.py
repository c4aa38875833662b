"""Grows a match by its neighbours, one stage of the fused pipeline after the other.

A stage only proposes. The match grows if the kernels have the form and the graph stays right.
"""

from collections.abc import Callable, Iterator

import torch
from torch.fx import Node

from pynorm.torch._fuse._match import Match, is_safe, is_supported
from pynorm.torch._fuse._memory import Memory
from pynorm.torch._fuse._nodes import (
    CONVOLUTIONS,
    are_alike,
    before_widening,
    either_way,
    example,
    is_tensor,
    name_of,
    operands,
    plus_number,
)
from pynorm.torch._norm import CHANNEL_KINDS

_SEE_GRADIENTS = ("register_hook", "retain_grad", "grad")
_NARROWED_BY_AUTOCAST = ("linear", "matmul", *CONVOLUTIONS)


def grown(match: Match, memory: Memory) -> Match:
    for stage in _STAGES:
        proposals = (each for each in stage(match) if is_supported(each) and is_safe(each, memory))
        match = next(proposals, match)
    return match


def _widened(name: str) -> Callable[[Match], Iterator[Match]]:
    """The stage that takes an input before its cast to float32."""

    def stage(match: Match) -> Iterator[Match]:
        node = getattr(match, name)
        if (narrow := before_widening(node)) is not node:
            yield match.absorbing("cast", node, **{name: narrow})

    return stage


def _residual(match: Match) -> Iterator[Match]:
    total, terms = match.x, operands(match.x, "add")
    if match.norm.kind not in ("layer", "rms") or match.other is not None or terms is None:
        return
    # The gradient of the call's total lacks the norm's part, and it has y's grad mode.
    if any(name_of(user) in _SEE_GRADIENTS for user in total.users):
        return
    if example(total).requires_grad and not example(match.y).requires_grad:
        return
    if all(are_alike(each, match.y) for each in (*terms, total)):
        x, residual = sorted(terms, key=lambda term: example(term).dtype.itemsize)
        yield match.absorbing("residual", total, x=x, other=residual, total=total)


def _gates(match: Match, product: Node) -> Iterator[tuple[Node, Match]]:
    """If `product` is a value times an activated gate: that value, and the match with the gate."""
    if match.norm.kind == "rms" and match.other is None:
        for value, factor in either_way(product, "mul"):
            for name in "silu", "sigmoid":
                if (gate := operands(factor, name)) and are_alike(gate[0], match.y):
                    changes = {"other": gate[0], "gate_activation": name}
                    yield value, match.absorbing("gate", product, factor, **changes)


def _gate_before(match: Match) -> Iterator[Match]:
    for x, gated in _gates(match, match.x):
        yield gated.absorbing("gate", x=x, gate_first=True)


def _gate_after(match: Match) -> Iterator[Match]:
    for user in match.y.users:
        for value, gated in _gates(match, user):
            if value is match.y:
                yield gated._replace(y=user)


def _cast(match: Match) -> Iterator[Match]:
    for user in match.y.users:
        if operands(user, "to") and is_tensor(user) and are_alike(user, match.y):
            yield match.absorbing("cast", user, y=user)


def _next(match: Match, name: str) -> Iterator[tuple[Node, Node]]:
    """A sum or a product of y with another tensor, and that tensor."""
    for user in match.y.users:
        for value, operand in either_way(user, name):
            if value is match.y and is_tensor(operand) and are_alike(user, match.y):
                yield user, operand


def _takes_parameters(match: Match) -> bool:
    """Not once a stage follows them."""
    norm = match.norm
    follows = match.other is not None and match.total is None and not norm.gate_first
    return norm.kind != "l2" and norm.activation is None and not follows


def _varying_axes(parameter: Node, match: Match) -> set[int]:
    """Those of x, for a tensor that broadcasts against it."""
    shape = example(parameter).shape
    first = example(match.x).dim() - len(shape)
    return {axis for axis, length in enumerate(shape, first) if length != 1}


def _is_full(node: Node, match: Match) -> bool:
    """Whether it has a value of its own for each of x's, which are more than one row."""
    axes = _varying_axes(node, match)
    return axes == _varying_axes(match.x, match) and axes != set(match.norm.axes)


def _factor(match: Match) -> Iterator[Match]:
    """A weight, or the scale of a modulation. One per token is told from a mask by its `1 +`."""
    if not _takes_parameters(match) or match.scale is not None:
        return
    for product, factor in _next(match, "mul"):
        axes = _varying_axes(factor, match)
        if not axes.issuperset(match.norm.axes):
            continue
        name = "weight" if len(axes) == len(match.norm.axes) else "modulation"
        is_first = match.weight is None and match.bias is None
        spellings = [(factor, 0.0, [product])]
        if (terms := plus_number(factor)) is not None:
            spellings.insert(0, (*terms, [product, factor]))
        for scale, offset, nodes in spellings:
            if is_first and (offset or not _is_full(scale, match)):
                yield match.absorbing(name, *nodes, y=product, weight=scale, weight_offset=offset)
            elif not _is_full(scale, match):
                yield match.absorbing(
                    "modulation", *nodes, y=product, scale=scale, scale_offset=offset
                )


def _addend(match: Match) -> Iterator[Match]:
    """A bias, or the shift of a modulation. It varies along no axis that the factor does not."""
    if not _takes_parameters(match) or (match.shift if match.scale else match.bias) is not None:
        return
    least, most = set(match.norm.axes), set(match.norm.axes)
    for factor in match.weight, match.scale:
        if factor is not None and match.norm.broadcasts(example(factor)):
            most |= _varying_axes(factor, match)
    for total, addend in _next(match, "add"):
        axes = _varying_axes(addend, match)
        if least <= axes <= most:
            name = "bias" if axes == least and not match.scale else "modulation"
            yield match.absorbing(
                name, total, y=total, **{"shift" if match.scale else "bias": addend}
            )


def _skip(match: Match) -> Iterator[Match]:
    if match.norm.kind in CHANNEL_KINDS and match.other is None and match.norm.activation is None:
        for total, skip in _next(match, "add"):
            if are_alike(skip, match.y):
                yield match.absorbing("skip", total, y=total, other=skip)


def _activation(match: Match) -> Iterator[Match]:
    if match.norm.kind not in CHANNEL_KINDS or match.norm.activation is not None:
        return
    for user in match.y.users:
        for name in "relu", "silu":
            if operands(user, name):
                yield match.absorbing(name, user, y=user, activation=name)
        if gelu := operands(user, "gelu"):
            name = "gelu_tanh" if gelu[1] == "tanh" else "gelu"
            yield match.absorbing(name, user, y=user, activation=name)
    for product, factor in _next(match, "mul"):
        if operands(factor, "sigmoid") == (match.y,):
            yield match.absorbing("silu", factor, product, y=product, activation="silu")


def _autocast(match: Match) -> Iterator[Match]:
    """The cast that autocast makes inside each of y's users. It has no node."""
    if all(name_of(user) in _NARROWED_BY_AUTOCAST and is_tensor(user) for user in match.y.users):
        dtypes = {example(user).dtype for user in match.y.users}
        if example(match.y).dtype is torch.float32 and dtypes in ({torch.half}, {torch.bfloat16}):
            yield match.absorbing("cast", dtype=dtypes.pop())


_STAGES = (
    *(_widened("x"), _residual, _gate_before, _widened("x")),
    *(_cast, _factor, _addend, _cast, _factor, _addend),
    *(_gate_after, _skip, _activation, _cast, _autocast),
    *(_widened("weight"), _widened("bias"), _widened("other")),
)
