"""Finds a norm by its last node: PyTorch's function, a call of ours, or elementary operations."""

import inspect
import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import contiguous_format
from torch.fx import Node

from pynorm.torch._norm import Norm
from pynorm.torch._recognize._calls import VIEWS, bound, either_way, name_of, operands
from pynorm.torch._recognize._match import OPERANDS, Match
from pynorm.torch._recognize._memory import Memory
from pynorm.torch._recognize._values import are_equal, example, is_tensor, number, shares_memory
from pynorm.torch._routes._conventions import batch_norm_format, default_rms_eps, suggested_format
from pynorm.torch._routes._operators import parse

_Axes = tuple[int, ...]


def norms_ending_at(y: Node, memory: Memory) -> Iterator[Match]:
    """The ways to read it as a norm, the one that takes in most first."""
    if name_of(y) and is_tensor(y):
        blank = Match(memory, Norm("", 0.0), frozenset([y]), y, y)
        for read in _function, _ours, _spelled_out, _frozen:
            for match in read(blank):
                norm = match.norm
                if norm.axes and type(norm.num_groups) is int and type(norm.training) is bool:
                    yield match


def plus_number(node: Any) -> tuple[Node, Any] | None:
    """The two terms, if it adds a number to a tensor."""
    for tensor, term in either_way(node, "add"):
        if is_tensor(tensor) and number(term) is not None:
            return tensor, term
    return None


def before_widening(node: Any) -> Any:
    """The 16-bit tensor that it casts to float32, which the kernels do as they load; or itself."""
    cast = operands(node, "to")
    widens = cast and cast[1] is torch.float32 and is_tensor(cast[0])
    return cast[0] if widens and example(cast[0]).dtype.itemsize == 2 else node


def count_of(x: Node, axes: _Axes) -> Any:
    return math.prod(example(x).shape[axis] for axis in axes)


def _axes(x: Any, dim: Any) -> _Axes:
    given = dim if isinstance(dim, (tuple, list)) else [dim]
    if not (is_tensor(x) and example(x).dim() and all(type(each) is int for each in given)):
        return ()
    return tuple(sorted(each % example(x).dim() for each in given))


# By target: the function whose signature it has, the kind of norm, and its result's layout.
_FUNCTIONS: dict[Any, tuple[Any, str, Any]] = {
    **dict.fromkeys([F.layer_norm, torch.layer_norm], (F.layer_norm, "layer", None)),
    **dict.fromkeys([F.rms_norm, torch.rms_norm], (F.rms_norm, "rms", suggested_format)),
    **dict.fromkeys([F.group_norm, torch.group_norm], (F.group_norm, "group", suggested_format)),
    F.normalize: (F.normalize, "l2", None),
    F.instance_norm: (F.instance_norm, "instance", batch_norm_format),
    F.batch_norm: (F.batch_norm, "batch", batch_norm_format),
}


def _function(blank: Match) -> Iterator[Match]:
    if blank.y.target not in _FUNCTIONS:
        return
    function, kind, format_for = _FUNCTIONS[blank.y.target]
    if (arguments := bound(blank.y, inspect.signature(function).bind)) is None:
        return
    arguments.apply_defaults()
    given = dict(arguments.arguments)
    x, eps = given.pop("input"), given.pop("eps")
    norm = Norm(kind, default_rms_eps(example(x)) if eps is None else eps)
    if kind in ("layer", "rms"):
        count = len(example(given.pop("normalized_shape")))
        norm = norm._replace(axes=_axes(x, list(range(-count, 0))))
    elif kind == "l2" and number(given.pop("p")) == 2 and given.pop("out") is None:
        norm = norm._replace(axes=_axes(x, given.pop("dim")))
    elif kind == "instance" and given["running_mean"] is given["running_var"] is None:
        given["training"], given["momentum"] = given.pop("use_input_stats"), 0.0
    if kind == "layer":
        norm = norm._replace(memory_format=contiguous_format)
    # An argument that is left over, or that a later release adds, must not be ignored.
    if given.keys() <= {"weight", "bias", *OPERANDS, "num_groups", "training", "momentum"}:
        yield blank._replace(norm=norm, x=x, format_for=format_for).absorbing(None, **given)


def _ours(blank: Match) -> Iterator[Match]:
    call, index = operands(blank.y, "getitem") or (blank.y, None)
    if name_of(call) != "pynorm" or index != 0:
        return
    norm, x, weight, bias, given, _ = parse(call.args)
    given = {name: each for name, each in given.items() if each is not None}
    results = {user.args[1]: user for user in call.users if name_of(user) == "getitem"}
    numbers: Any = {key: number(getattr(norm, key)) for key in ("weight_offset", "negative_slope")}
    is_known = not norm.quantizes and given.keys() <= set(OPERANDS) and None not in numbers.values()
    if is_known and len(results) == len(call.users):
        total_dtype = example(call)[1].dtype if "residual" in given else None
        numbers |= {"axes": _axes(x, norm.axes), "dtype": None, "total_dtype": total_dtype}
        nodes = frozenset([call, *call.users])
        match = Match(blank.memory, norm, nodes, blank.y, x, weight, bias, is_ours=True, **given)
        stages = tuple(n for n in (*given, norm.activation) if n and "running" not in n)
        yield match.absorbing(None, **numbers)._replace(total=results.get(1), absorbed=stages)


def _spelled_out(blank: Match) -> Iterator[Match]:
    """y = deviation / sqrt(mean square + eps), in any of the usual spellings."""
    for deviation, radicand in _quotients(blank.y):
        if terms := plus_number(radicand):
            for kind, x, axes in _statistics(blank, deviation, terms[0]):
                nodes = _between([x], blank.y)
                yield blank._replace(norm=Norm(kind, terms[1], axes), nodes=nodes, x=x)


def _quotients(y: Node) -> Iterator[tuple[Node, Node]]:
    """a and b, if y = a / sqrt(b)."""
    if (quotient := operands(y, "div")) and (root := operands(quotient[1], "sqrt")):
        yield quotient[0], root[0]
    for numerator, factor in either_way(y, "mul"):
        factor = (operands(factor, "to") or [factor])[0]
        if root := operands(factor, "rsqrt") or operands(_inverse(factor), "sqrt"):
            yield numerator, root[0]
        elif (power := operands(factor, "pow")) and number(power[1]) == -0.5:
            yield numerator, power[0]


def _inverse(node: Node) -> Node | None:
    if (quotient := operands(node, "div")) and number(quotient[0]) == 1:
        return quotient[1]
    return (operands(node, "reciprocal") or [None])[0]


def _statistics(blank: Match, deviation: Node, square: Node) -> Iterator[tuple[str, Node, _Axes]]:
    """The kind, the input and the axes, if `square` is the deviation's mean square."""
    centred = _centred(blank, deviation)
    if centred and _variance(square) == centred:
        yield "layer", *centred
    if (mean := _mean(blank, square)) and (squared := _squared(mean[0])):
        if centred and _centred(blank, squared) == centred and mean[1] == centred[1]:
            yield "layer", *centred
        if squared is deviation or before_widening(squared) is deviation:
            yield "rms", deviation, mean[1]


def _mean(blank: Match, node: Node | None) -> tuple[Node, _Axes] | None:
    """Of what, and over which axes."""
    if mean := operands(node, "mean") or _part_of_var_mean(node, 1):
        return (mean[0], _axes(*mean[:2])) if mean[2] is True else None
    total, divisor = operands(node, "div") or (None, None)
    if (terms := operands(total, "sum")) and terms[2] is True and (axes := _axes(*terms[:2])):
        count = count_of(terms[0], axes)
        if number(divisor) is not None:
            is_count = blank.is_static(count) and number(divisor) == int(count)
        else:
            length = example(divisor)
            is_count = isinstance(length, (int, torch.SymInt)) and are_equal(length, count)
        return (terms[0], axes) if is_count else None
    return None


def _variance(node: Node) -> tuple[Node, _Axes] | None:
    if variance := operands(node, "var") or _part_of_var_mean(node, 0):
        x, dim, keepdim, correction = variance
        return (x, _axes(x, dim)) if keepdim is True and correction in (False, 0) else None
    return None


def _part_of_var_mean(node: Node | None, index: int) -> Any:
    item = operands(node, "getitem")
    return operands(item[0], "var_mean") if item and item[1] == index else None


def _centred(blank: Match, node: Node) -> tuple[Node, _Axes] | None:
    x, subtrahend = operands(node, "sub") or (None, None)
    mean = _mean(blank, subtrahend)
    return mean if mean and mean[0] is x else None


def _squared(node: Node) -> Node | None:
    if (power := operands(node, "pow")) and number(power[1]) == 2:
        return power[0]
    if (product := operands(node, "mul")) and product[0] is product[1]:
        return product[0]
    return (operands(node, "square") or [None])[0]


def _frozen(blank: Match) -> Iterator[Match]:
    """y = x * scale + (bias - mean * scale), where scale = weight / sqrt(var + eps)."""
    for product, shift in either_way(blank.y, "add"):
        bias, moved = operands(_unviewed(shift), "sub") or (None, None)
        for x, factor in either_way(product, "mul"):
            scale = _unviewed(factor)
            means = [mean for mean, other in either_way(moved, "mul") if other is scale]
            for weight, radicand in _quotients(scale) if means else ():
                if not (terms := plus_number(radicand)):
                    continue
                given = [weight, bias, means[0], terms[0]]
                tensors = [_unviewed(each) for each in given]
                if _are_per_channel(x, [factor, shift], given, tensors):
                    names = ("weight", "bias", "running_mean", "running_var")
                    fields = dict(zip(names, tensors, strict=True), x=x)
                    match = blank._replace(norm=Norm("batch", terms[1], training=False))
                    yield match.absorbing(None, *_between([x, *tensors], blank.y), **fields)


def _unviewed(node: Any) -> Any:
    """The tensor from which it differs only by axes of length 1."""
    while name_of(node) in VIEWS and node.args and is_tensor(source := node.args[0]):
        before, after = example(source), example(node)
        is_all = is_tensor(node) and are_equal(before.numel(), after.numel())
        if not (is_all and before.dtype == after.dtype and shares_memory(node, source)):
            break
        node = source
    return node


def _are_per_channel(x: Any, applied: list[Any], combined: list[Any], plain: list[Any]) -> bool:
    if not all(map(is_tensor, (x, *applied, *combined, *plain))) or example(x).dim() < 2:
        return False
    channels, *positions = example(x).shape[1:]
    along = (channels, *[1] * len(positions))
    shapes = [tuple(example(each).shape) for each in applied]
    return (
        all(are_equal(each, along) or are_equal(each, (1, *along)) for each in shapes)
        and all(are_equal(example(each).shape, example(combined[0]).shape) for each in combined)
        and all(are_equal(tuple(example(each).shape), (channels,)) for each in plain)
    )


def _between(inputs: list[Node], y: Node) -> frozenset[Node]:
    if y in inputs or isinstance(example(y), (int, float, torch.SymInt, torch.SymFloat)):
        return frozenset()
    return frozenset([y]).union(*(_between(inputs, each) for each in y.all_input_nodes))
