"""Puts our operator in a match's place, if its results have the dtypes and strides of the old."""

import operator

import torch
from torch.fx import Node

from pynorm.torch import _private
from pynorm.torch._recognize._calls import CONVOLUTIONS, name_of
from pynorm.torch._recognize._match import Match
from pynorm.torch._recognize._rewrite import Rewrite
from pynorm.torch._recognize._values import are_equal, example, layout
from pynorm.torch._routes import _graphs
from pynorm.torch._routes._operators import flatten


def replace(match: Match) -> str | None:
    """Tells why not, if it leaves the graph as it was."""
    rewrite = Rewrite(match)
    norm, x, weight, bias, operands = rewrite.call(lambda node: _kept(rewrite, node, node))
    goes_back = _goes_back(match)
    x = x if goes_back else _laid_out(rewrite, x)
    norm = norm._replace(eps=match.example_norm().eps, memory_format=torch.preserve_format)
    call = rewrite.add(_graphs.operator, *flatten(norm, x, weight, bias, operands, True))
    results = {match.y: rewrite.viewed(rewrite.add(operator.getitem, call, 0))}
    if match.total is not None:
        results[match.total] = _kept(rewrite, match.total, rewrite.add(operator.getitem, call, 1))
    for old, new in results.items():
        if not (goes_back or _has_strides_of(old, new)):
            results[old] = new = _with_strides_of(rewrite, old, new)
            if not _has_strides_of(old, new):
                rewrite.finish({})
                return "the kernels would give its result other strides"
    for node in (*match.numbers(), match.norm.eps):
        float(example(node))  # which guards a symbolic one's value, now that the match is certain
    rewrite.finish(results)
    return None


def _kept(rewrite: Rewrite, node: Node, value: Node) -> Node:
    """Parted from later writes, as the backward pass reads it. Inductor drops the copy."""
    match = rewrite.match
    writers = match.memory.writers(node.meta.get("view_of", node)) - match.nodes
    is_written = any(each > match.place() and each not in rewrite.added for each in writers)
    return rewrite.add("clone", value) if is_written else value


def _goes_back(match: Match) -> bool:
    """Whether only convolutions read y, and would undo its change of layout.

    PyTorch's instance norm makes that change to channels last, and on a GPU its group norm too.
    """
    given, users = layout(example(match.x)), match.y.users
    return (
        given != layout(example(match.y))
        and not (match.residual or match.skip or match.gate or match.views)
        and not _is_expanded(match.x)
        and all(name_of(user) in CONVOLUTIONS and layout(example(user)) == given for user in users)
    )


def _is_expanded(node: Node) -> bool:
    return any(are_equal(stride, 0) for stride in example(node).stride())


def _laid_out(rewrite: Rewrite, x: Node) -> Node:
    """In y's layout, which the call takes from it."""
    y = example(rewrite.match.before_views())
    if layout(example(x)) == layout(y) and not _is_expanded(x):
        return x
    order = _order(y)
    dense = rewrite.add("contiguous", rewrite.add("permute", x, order))
    return rewrite.add("permute", dense, [order.index(axis) for axis in range(y.dim())])


def _order(tensor: torch.Tensor) -> list[int]:
    """All axes, from the outermost. One of length 1 lies within another of the same stride."""
    keys = [tuple(map(_private.hint, e)) for e in zip(tensor.stride(), tensor.shape, strict=True)]
    return sorted(range(tensor.dim()), key=keys.__getitem__, reverse=True)


def _has_strides_of(old: Node, new: Node) -> bool:
    """Also along axes of length 1, by which a convolution chooses its layout."""
    first, second = (list(map(_private.hint, example(each).stride())) for each in (old, new))
    return first == second


def _with_strides_of(rewrite: Rewrite, old: Node, new: Node) -> Node:
    order = _order(example(old))
    ordered = rewrite.add("permute", new, order)
    plain = rewrite.add("view_as", rewrite.add("flatten", ordered), ordered)
    return rewrite.add("permute", plain, [order.index(axis) for axis in range(len(order))])
