"""Grows a match by its neighbours, one stage of the core's pipeline after the other.

A stage only proposes. The match grows if the kernels have the form and the graph stays right.
"""

import math
from collections.abc import Callable, Iterator

import torch
from torch.fx import Node

from pynorm.torch._norm import CHANNEL_KINDS
from pynorm.torch._recognize._calls import CONVOLUTIONS, either_way, name_of, operands, written_by
from pynorm.torch._recognize._match import Match, is_safe, is_supported
from pynorm.torch._recognize._norms import before_widening, count_of, plus_number
from pynorm.torch._recognize._values import are_alike, are_equal, example, is_tensor, number
from pynorm.torch._recognize._views import is_view, through_views, viewed, viewed_back

_Stage = Callable[[Match], Iterator[Match]]
_NARROWED_BY_AUTOCAST = ("linear", "matmul", *CONVOLUTIONS)


def grown(match: Match) -> Match:
    """The graph may gain views of its operands. `Memory.drop_proposed` takes those away again."""
    for stage, follows in _STAGES:
        bases = through_views(match) if follows else [match]
        proposals = (each for base in bases for each in stage(base))
        match = next((each for each in proposals if is_supported(each) and is_safe(each)), match)
        match.memory.drop_proposed(match.inputs())
    return match


def _widened(name: str) -> _Stage:
    """The stage that takes an input before its cast to float32."""

    def stage(match: Match) -> Iterator[Match]:
        node = getattr(match, name)
        if (narrow := before_widening(node)) is not node:
            yield match.absorbing("cast", node, **{name: narrow})

    return stage


def _residual(match: Match) -> Iterator[Match]:
    total, terms = match.x, operands(match.x, "add")
    if match.norm.kind not in ("layer", "rms") or match.residual or match.gate or terms is None:
        return
    # The gradient of the call's total lacks the norm's part, which a hook would show.
    readers = (each for each in match.memory.readers(total) if each.op != "output")
    if example(total).requires_grad and any(written_by(each) is None for each in readers):
        return
    if all(are_alike(each, match.y) for each in (*terms, total)):
        x, residual = sorted(terms, key=lambda term: example(term).dtype.itemsize)
        changes = {"x": x, "residual": residual, "total_dtype": example(total).dtype}
        yield match.absorbing("residual", total, total=total, **changes)


def _gates(match: Match, product: Node) -> Iterator[tuple[Node, Node, Match]]:
    """If `product` is a value times an activated gate: those two, and the match with its nodes."""
    if match.norm.kind == "rms" and match.gate is None:
        for value, factor in either_way(product, "mul"):
            for name in "silu", "sigmoid":
                gate = (operands(factor, name) or [None])[0]
                if are_alike(gate, product) and are_alike(value, product):
                    gated = match.absorbing("gate", product, factor, gate_activation=name)
                    if (narrow := before_widening(gate)) is not gate:
                        yield value, narrow, gated.absorbing("cast", gate)
                    yield value, gate, gated


def _gate_before(match: Match) -> Iterator[Match]:
    view = match.x if is_view(match.x) else None
    for x, gate, gated in _gates(match, view.args[0] if view else match.x):  # type: ignore[arg-type]
        if view is None:
            yield gated.absorbing(None, x=x, gate=gate, gate_first=True)
            continue
        target = "reshape" if view.target == "view" else view.target  # a gate is often a slice
        for source in dict.fromkeys([before_widening(x), x]):
            rest, keywords = view.args[1:], view.kwargs
            both = [viewed(match, e, view, target, *rest, **keywords) for e in (source, gate)]
            nodes = [view] if source is x else [view, x]
            yield gated.absorbing(None, *nodes, x=both[0], gate=both[1], gate_first=True)


def _gate_after(match: Match) -> Iterator[Match]:
    for user in list(match.y.users):
        for value, gate, gated in _gates(match, user):
            if value is match.y and (inner := viewed_back(match, gate, user)):
                yield gated._replace(y=user, gate=inner)


def _cast(match: Match) -> Iterator[Match]:
    for user in match.y.users:
        if operands(user, "to") and are_alike(user, match.y):
            yield match.absorbing("cast", user, y=user)


def _with_number(match: Match, name: str) -> Iterator[tuple[Node, float]]:
    """A sum or a product of y with a number, and that number."""
    for user in match.y.users:
        for value, operand in either_way(user, name):
            if value is match.y and (found := number(operand)) is not None:
                yield user, found


def _scaled_l2(match: Match) -> Iterator[Match]:
    """An L2 norm is an RMS norm over the root of the count, but for rows near an eps of 1e-12.

    Only an RMS norm takes a weight. Unless a constant cancels that root, it goes into the weight.
    """
    norm, count = match.example_norm(), count_of(match.x, tuple(match.norm.axes))
    if norm.kind == "l2" and 0 <= norm.eps <= 1e-12 and match.is_static(count) and int(count):
        eps = norm.eps**2 / int(count)
        rms = match.absorbing(None, kind="rms", eps=eps, gain=int(count) ** -0.5)
        for scaled in *_times_a_constant(rms), rms:
            if scaled.gain == 1:
                yield scaled
            for base in through_views(scaled):
                yield from _factor(base)


def _times_a_constant(match: Match) -> Iterator[Match]:
    for product, factor in _with_number(match, "mul"):
        gain = 1.0 if math.isclose(match.gain * factor, 1, rel_tol=1e-15) else match.gain * factor
        if 2**-30 < abs(gain) < 2**30:  # so that the weight stays well within float32's range
            yield match.absorbing(None, product, y=product, gain=gain)


def _constant(match: Match) -> Iterator[Match]:
    """One after the weight, where that already has a constant to take."""
    if match.gain != 1 and match.bias is None and match.scale is None:
        yield from _times_a_constant(match)


def _idle(match: Match) -> Iterator[Match]:
    """A sum with 0, or a product with 1."""
    for name, neutral in ("add", 0), ("mul", 1):
        for user, found in _with_number(match, name):
            if found == neutral:
                yield match.absorbing(None, user, y=user)


def _with_tensor(match: Match, name: str) -> Iterator[tuple[Node, Node]]:
    """A sum or a product of y with another tensor, and that tensor."""
    for user in list(match.y.users):
        for value, operand in either_way(user, name):
            if value is match.y and is_tensor(operand) and are_alike(user, match.y):
                yield user, operand


def _takes_parameters(match: Match) -> bool:
    """Not once a stage follows them."""
    follows = match.skip or match.norm.activation or (match.gate and not match.norm.gate_first)
    return match.norm.kind != "l2" and not follows


def _varying_axes(parameter: Node, match: Match) -> set[int]:
    """Those of x, for a tensor that broadcasts against it."""
    shape = example(parameter).shape
    first = example(match.x).dim() - len(shape)
    return {axis for axis, length in enumerate(shape, first) if not are_equal(length, 1)}


def _is_full(node: Node, match: Match) -> bool:
    """Whether it has a value of its own for each of x's, which are more than one row."""
    axes = _varying_axes(node, match)
    return axes == _varying_axes(match.x, match) and axes != set(match.norm.axes)


def _factor(match: Match) -> Iterator[Match]:
    """A weight, or the scale of a modulation. One per token is told from a mask by its `1 +`."""
    if not _takes_parameters(match) or match.scale is not None:
        return
    is_first = match.weight is None and match.bias is None
    for product, factor in _with_tensor(match, "mul"):
        spellings: list[tuple[Node, float | None, list[Node]]] = [(factor, 0.0, [product])]
        if terms := plus_number(factor):
            spellings.insert(0, (terms[0], number(terms[1]), [product, factor]))
        for outer, offset, nodes in spellings:
            scale = viewed_back(match, outer, product)
            if not scale or not (axes := _varying_axes(scale, match)).issuperset(match.norm.axes):
                continue
            name = "weight" if len(axes) == len(match.norm.axes) else "modulation"
            if is_first and (offset or not _is_full(scale, match)):
                yield match.absorbing(name, *nodes, y=product, weight=scale, weight_offset=offset)
            elif not _is_full(scale, match):
                changes = {"y": product, "scale": scale, "scale_offset": offset}
                yield match.absorbing("modulation", *nodes, **changes)


def _addend(match: Match) -> Iterator[Match]:
    """A bias, or the shift of a modulation. It varies along no axis that the factor does not."""
    if not _takes_parameters(match) or (match.shift if match.scale else match.bias) is not None:
        return
    least, most = set(match.norm.axes), set(match.norm.axes)
    for factor in match.weight, match.scale:
        if factor is not None and match.norm.broadcasts(example(factor)):
            most |= _varying_axes(factor, match)
    for total, outer in _with_tensor(match, "add"):
        addend = viewed_back(match, outer, total)
        if addend and least <= (axes := _varying_axes(addend, match)) <= most:
            name = "bias" if axes == least and not match.scale else "modulation"
            role = "shift" if match.scale else "bias"
            yield match.absorbing(name, total, y=total, **{role: addend})


def _skip(match: Match) -> Iterator[Match]:
    if match.norm.kind in CHANNEL_KINDS and not (match.skip or match.norm.activation):
        for total, outer in _with_tensor(match, "add"):
            if are_alike(outer, match.y) and (skip := viewed_back(match, outer, total)):
                yield match.absorbing("skip", total, y=total, skip=skip)


def _activation(match: Match) -> Iterator[Match]:
    if match.norm.activation is not None or match.gate is not None:
        return
    for user in match.y.users:
        for name in "relu", "silu":
            if operands(user, name):
                yield match.absorbing(name, user, y=user, activation=name)
        if gelu := operands(user, "gelu"):
            name = "gelu_tanh" if gelu[1] == "tanh" else "gelu"
            yield match.absorbing(name, user, y=user, activation=name)
        if (leaky := operands(user, "leaky_relu")) and (slope := number(leaky[1])) is not None:
            name = "leaky_relu"
            yield match.absorbing(name, user, y=user, activation=name, negative_slope=slope)
    for product, factor in _with_tensor(match, "mul"):
        if operands(factor, "sigmoid") == (match.y,):
            yield match.absorbing("silu", factor, product, y=product, activation="silu")


def _autocast(match: Match) -> Iterator[Match]:
    """The cast that autocast makes inside each of y's users. It has no node."""
    if all(name_of(user) in _NARROWED_BY_AUTOCAST and is_tensor(user) for user in match.y.users):
        dtypes = {example(user).dtype for user in match.y.users}
        if example(match.y).dtype is torch.float32 and dtypes in ({torch.half}, {torch.bfloat16}):
            yield match.absorbing("cast", dtype=dtypes.pop())


_BEFORE = (_widened("x"), _residual, _gate_before, _widened("x"))
_WEIGHT = (_cast, _scaled_l2, _factor, _constant, _addend)
_AFFINE = (*_WEIGHT, _cast, _factor, _addend, _idle, _cast)
_AFTER = (*_AFFINE, _gate_after, _skip, _activation, _idle, _cast)
_LAST = (_autocast, *map(_widened, ("weight", "bias", "residual", "skip")))
# Each stage, and whether it may come after views.
_STAGES = [(stage, stages is _AFTER) for stages in (_BEFORE, _AFTER, _LAST) for stage in stages]
