"""Sees through views. A stage that comes after one is absorbed with its operand viewed back."""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node

from pynorm.torch import _private
from pynorm.torch._recognize._calls import PERMUTATIONS, RESHAPES, name_of
from pynorm.torch._recognize._match import Match
from pynorm.torch._recognize._values import are_equal, evaluate, example, is_tensor


def add_call(before: Node, target: Any, *arguments: Any, **keywords: Any) -> Node:
    """A new call of a function or, by name, of a method, with its example value."""
    graph = before.graph
    with graph.inserting_before(before):
        op = "call_method" if isinstance(target, str) else "call_function"
        node = graph.create_node(op, target, arguments, keywords)
    fake = example(node.all_input_nodes[0])
    with _private.faking(fake[0] if isinstance(fake, list) else fake), torch.no_grad():
        node.meta["example_value"] = evaluate(node)
    return node


def is_view(node: Any) -> bool:
    """Whether it only rearranges its first operand. `view` may also read it as another dtype."""
    return (
        name_of(node) in (*RESHAPES, *PERMUTATIONS)
        and bool(node.args)
        and is_tensor(node)
        and example(node).dtype == example(node.args[0]).dtype
    )


def through_views(match: Match) -> Iterator[Match]:
    """The match, and then with each view more that its result goes through."""
    yield match
    while len(match.y.users) == 1:
        (view,) = match.y.users
        if not is_view(view) or view.args[0] is not match.y:
            return
        yield (match := match.absorbing(None, view, y=view, views=(*match.views, view)))


def viewed(
    match: Match, operand: Node, before: Node, target: Any, *arguments: Any, **keywords: Any
) -> Node:
    node = add_call(before, target, operand, *arguments, **keywords)
    node.meta["view_of"] = operand.meta.get("view_of", operand)
    match.memory.proposed.append(node)
    return node


def viewed_back(match: Match, operand: Node, user: Node) -> Node | None:
    """`operand`, which broadcasts against y, as it broadcasts against x."""
    found: Node | None = operand
    for view in reversed(match.views):
        if found is not None and name_of(view) != "contiguous":
            undo = _reshaped_back if name_of(view) in RESHAPES else _permuted_back
            found = undo(match, view, found, user)
    return found


def _padded(match: Match, operand: Node, rank: int, user: Node) -> Node:
    missing = rank - example(operand).dim()
    index = (None,) * missing
    return viewed(match, operand, user, operator.getitem, index) if missing else operand


def _permuted_back(match: Match, view: Node, operand: Node, user: Node) -> Node | None:
    if len(view.all_input_nodes) > 1:
        return None
    rank = example(view).dim()
    # Each axis of this tensor has a length of its own, which shows where the view takes it.
    marked = torch.empty(()).expand(list(range(2, rank + 2)))
    function = getattr(torch.Tensor, view.target) if isinstance(view.target, str) else view.target
    lengths = list(function(marked, *view.args[1:], **view.kwargs).shape)
    back = [lengths.index(axis + 2) for axis in range(rank)]
    return viewed(match, _padded(match, operand, rank, user), user, "permute", back)


def _reshaped_back(match: Match, view: Node, operand: Node, user: Node) -> Node | None:
    """The axes that the view regroups must be all of y's lengths in the operand, or all 1."""
    inner, outer = list(example(view.args[0]).shape), list(example(view).shape)
    shape = [1] * (len(outer) - example(operand).dim()) + list(example(operand).shape)
    start, end, most = 0, 0, min(len(inner), len(outer)) - 1
    while start < most and are_equal(inner[start], outer[start]):
        start += 1
    while start + end < most and are_equal(inner[-1 - end], outer[-1 - end]):
        end += 1
    stop, lengths = len(outer) - end, inner[start : len(inner) - end]
    if most < 0:
        return None
    if all(are_equal(each, 1) for each in shape[start:stop]):
        lengths = [1] * len(lengths)
    elif not are_equal(shape[start:stop], outer[start:stop]):
        return None
    if all(map(match.is_static, whole := [*shape[:start], *lengths, *shape[stop:]])):
        return viewed(match, operand, user, "reshape", [int(each) for each in whole])
    lengths = [int(each) if match.is_static(each) else -1 for each in lengths]
    if lengths.count(-1) > 1:
        return None
    padded = _padded(match, operand, len(outer), user)
    flat = viewed(match, padded, user, "flatten", start, stop - 1)
    return viewed(match, flat, user, "unflatten", start, lengths)
