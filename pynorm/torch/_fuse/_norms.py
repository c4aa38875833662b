"""Finds a norm by its last node: PyTorch's function, our operator, or elementary operations."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from pynorm.torch import _operators
from pynorm.torch._conventions import default_rms_eps
from pynorm.torch._fuse._match import Match
from pynorm.torch._fuse._nodes import (
    before_widening,
    bound,
    either_way,
    example,
    is_tensor,
    number,
    operands,
    plus_number,
)
from pynorm.torch._norm import Norm


def norms_ending_at(y: Node) -> Iterator[Match]:
    """The ways to read it as a norm, the one that takes in most first."""
    if y.op.startswith("call_") and is_tensor(y):
        for read in _function, _operator, _spelled_out:
            for match in read(y):
                if (norm := _with_numbers(match.norm)) is not None:
                    yield match._replace(norm=norm)


def _with_numbers(norm: Norm) -> Norm | None:
    numbers: Any = {key: number(getattr(norm, key)) for key in ("eps", "momentum", "weight_offset")}
    if None in numbers.values() or not isinstance(norm.num_groups, int) or not norm.axes:
        return None
    return norm._replace(**numbers)


def _axes(x: Any, dim: Any) -> tuple[int, ...]:
    given = dim if isinstance(dim, (tuple, list)) else [dim]
    if not (is_tensor(x) and example(x).dim() and all(type(each) is int for each in given)):
        return ()
    return tuple(sorted(each % example(x).dim() for each in given))


def _last_axes(x: Any, normalized_shape: Any) -> tuple[int, ...]:
    return _axes(x, list(range(-len(example(normalized_shape)), 0)))


# Each has the signature of a function of PyTorch's, and gives the norm and its tensors.
def _layer_norm(
    input: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5
) -> Any:
    return Norm("layer", eps, _last_axes(input, normalized_shape)), input, weight, bias


def _rms_norm(input: Any, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Any:
    eps = default_rms_eps(example(input)) if eps is None else eps
    return Norm("rms", eps, _last_axes(input, normalized_shape)), input, weight


def _normalize(input: Any, p: Any = 2, dim: Any = 1, eps: Any = 1e-12) -> Any:
    return (Norm("l2", eps, _axes(input, dim)), input) if number(p) == 2 else None


def _group_norm(
    input: Any, num_groups: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5
) -> Any:
    return Norm("group", eps, num_groups=num_groups), input, weight, bias


def _instance_norm(
    input: Any,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: bool = True,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> Any:
    is_tracked = running_mean is not None or running_var is not None
    return None if is_tracked else (Norm("instance", eps), input, weight, bias)


def _batch_norm(
    input: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> Any:
    norm = Norm("batch", eps, training=training, momentum=momentum)
    return norm, input, weight, bias, None, running_mean, running_var


_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys([F.layer_norm, torch.layer_norm], _layer_norm),
    **dict.fromkeys([F.rms_norm, torch.rms_norm], _rms_norm),
    **dict.fromkeys([F.group_norm, torch.group_norm], _group_norm),
    F.normalize: _normalize,
    F.instance_norm: _instance_norm,
    F.batch_norm: _batch_norm,
}


def _function(y: Node) -> Iterator[Match]:
    if y.target in _FUNCTIONS and (call := bound(y, _FUNCTIONS[y.target])):
        norm, *tensors = call
        yield Match(norm, frozenset([y]), y, *tensors)


def _operator(y: Node) -> Iterator[Match]:
    call, index = operands(y, "getitem") or (y, None)
    ours = torch.ops.pynorm.norm.default, torch.ops.pynorm.sync_norm.default
    if isinstance(call, Node) and call.target in ours and index == 0:
        norm, x, weight, bias, given, _ = _operators.parse(call.args)
        norm = norm._replace(axes=_axes(x, norm.axes), dtype=None, total_dtype=None)
        results = {user.args[1]: user for user in call.users}
        match = Match(norm, frozenset([call, *call.users]), y, x, weight, bias)
        match = match._replace(
            other=given[match.name_of_other()],
            running_mean=given["running_mean"],
            running_var=given["running_var"],
        )
        stages = [match.name_of_other() if match.other is not None else None, norm.activation]
        match = match._replace(absorbed=tuple(each for each in stages if each is not None))
        yield match._replace(operator=call, total=results.get(1), batch=results.get(3))


def _spelled_out(y: Node) -> Iterator[Match]:
    """y = deviation / sqrt(mean square + eps), in any of the usual spellings."""
    for deviation, radicand in _quotients(y):
        if (terms := plus_number(radicand)) is None:
            continue
        mean_square, eps = terms
        for kind, x, axes in _statistics(deviation, mean_square):
            yield Match(Norm(kind, eps, axes), _between(x, y), y, x)


def _quotients(y: Node) -> Iterator[tuple[Node, Node]]:
    """a and b, if y = a / sqrt(b)."""
    if (quotient := operands(y, "div")) and (root := operands(quotient[1], "sqrt")):
        yield quotient[0], root[0]
    for numerator, factor in either_way(y, "mul"):
        factor = (operands(factor, "to") or [factor])[0]
        if root := operands(factor, "rsqrt") or operands(_inverse(factor), "sqrt"):
            yield numerator, root[0]
        elif (power := operands(factor, "pow")) and power[1] == -0.5:
            yield numerator, power[0]


def _inverse(node: Node) -> Node | None:
    quotient = operands(node, "div")
    return (
        quotient[1]
        if quotient and quotient[0] == 1
        else (operands(node, "reciprocal") or [None])[0]
    )


def _statistics(deviation: Node, mean_square: Node) -> Iterator[tuple[str, Node, tuple[int, ...]]]:
    """The kind, the input and the axes."""
    centred = _centred(deviation)
    if centred and _variance(mean_square) == centred:
        yield "layer", *centred
    if (mean := _mean(mean_square)) and (squared := _squared(mean[0])):
        if centred and _centred(squared) == centred and mean[1] == centred[1]:
            yield "layer", *centred
        if squared is deviation or before_widening(squared) is deviation:
            yield "rms", deviation, mean[1]


def _mean(node: Node | None) -> tuple[Node, tuple[int, ...]] | None:
    """Of what, and over which axes."""
    if mean := operands(node, "mean") or _part_of_var_mean(node, 1):
        x, dim, keepdim = mean[:3]
        return (x, _axes(x, dim)) if keepdim else None
    return None


def _variance(node: Node) -> tuple[Node, tuple[int, ...]] | None:
    if variance := operands(node, "var") or _part_of_var_mean(node, 0):
        x, dim, keepdim, is_corrected = variance
        return (x, _axes(x, dim)) if keepdim and not is_corrected else None
    return None


def _part_of_var_mean(node: Node | None, index: int) -> Any:
    item = operands(node, "getitem")
    return operands(item[0], "var_mean") if item and item[1] == index else None


def _centred(node: Node) -> tuple[Node, tuple[int, ...]] | None:
    x, subtrahend = operands(node, "sub") or (None, None)
    mean = _mean(subtrahend)
    return mean if mean and mean[0] is x else None


def _squared(node: Node) -> Node | None:
    if (power := operands(node, "pow")) and power[1] == 2:
        return power[0]
    if (product := operands(node, "mul")) and product[0] is product[1]:
        return product[0]
    return (operands(node, "square") or [None])[0]


def _between(x: Node, y: Node) -> frozenset[Node]:
    if y is x or isinstance(example(y), (torch.SymFloat, torch.SymInt)):
        return frozenset()
    return frozenset([y]).union(*(_between(x, each) for each in y.all_input_nodes))
