"""A norm in a graph with what it has absorbed so far, and whether one call can stand for that."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from pynorm.torch._checks import accepts
from pynorm.torch._fuse._memory import Memory, writes_in_place
from pynorm.torch._fuse._nodes import example, is_tensor, name_of
from pynorm.torch._norm import CHANNEL_KINDS, Norm

# Calls without a value that do not matter to a norm whose dtypes are all given.
_HARMLESS = ("_enter_autocast", "_exit_autocast", "_assert_scalar", "_check")
_DTYPES_TOGETHER = (
    {torch.float32, torch.bfloat16},
    {torch.float32, torch.float16},
    {torch.float64},
)


class Match(NamedTuple):
    norm: Norm
    nodes: frozenset[Node]  # that the call replaces
    y: Node
    x: Node
    weight: Node | None = None
    bias: Node | None = None
    other: Node | None = None
    running_mean: Node | None = None
    running_var: Node | None = None
    total: Node | None = None
    # A modulation on top of a weight or a bias, which is folded into them.
    scale: Node | None = None
    scale_offset: float = 0.0
    shift: Node | None = None
    # If the norm is a call of ours already: that, and the batch statistics that it reports.
    operator: Node | None = None
    batch: Node | None = None
    absorbed: tuple[str, ...] = ()

    def absorbing(self, name: str, *nodes: Node, **changes: Any) -> "Match":
        """`changes` are to fields of the match or of its norm."""
        norm = self.norm._replace(**{k: changes.pop(k) for k in Norm._fields if k in changes})
        absorbed = self.absorbed if name in self.absorbed else (*self.absorbed, name)
        return self._replace(norm=norm, nodes=self.nodes.union(nodes), absorbed=absorbed, **changes)

    def arguments(self) -> tuple[Node | None, ...]:
        return self.x, self.weight, self.bias, self.other, self.running_mean, self.running_var

    def name_of_other(self) -> str:
        if self.norm.kind in CHANNEL_KINDS:
            return "skip"
        return "residual" if self.norm.gate_activation is None else "gate"

    def operands(self, other: Any, running_mean: Any, running_var: Any) -> dict[str, Any]:
        return {
            self.name_of_other(): other,
            "running_mean": running_mean,
            "running_var": running_var,
        }

    def inputs(self) -> list[Node]:
        return [each for each in (*self.arguments(), self.scale, self.shift) if each is not None]

    def results(self) -> list[Node]:
        return [each for each in (self.y, self.total, self.batch) if each is not None]

    def place(self) -> Node:
        """The node after which the call goes: as early as its inputs allow."""
        return max(min(self.nodes), *self.inputs())


def is_supported(match: Match) -> bool:
    """Whether the kernels have this form."""
    if not all(map(is_tensor, (*match.inputs(), *match.results()))):
        return False
    full = (match.x, match.other, match.y, match.total)
    dtypes = {example(each).dtype for each in full if each is not None}
    dtypes |= {match.norm.dtype} - {None}
    x, weight, bias, *others = map(example, match.arguments())
    operands = match.operands(*others)
    return (
        any(dtypes <= together for together in _DTYPES_TOGETHER)
        and example(match.y).shape == example(match.x).shape
        and accepts(match.norm, x, weight, bias, operands)
        and accepts(match.norm, x, example(match.scale), example(match.shift), operands)
    )


def is_safe(match: Match, memory: Memory) -> bool:
    """Whether the rest of the graph sees the same values with one call in the nodes' place."""
    nodes, place = match.nodes, match.place()
    if not nodes.isdisjoint(match.inputs()):
        return False
    for node in nodes:
        outsiders = node.users.keys() - nodes
        if outsiders and (node not in match.results() or min(outsiders) <= place):
            return False
        if writes_in_place(node) and not memory.is_unseen(node):
            return False
    writers: set[Node] = set()
    for node in (*match.inputs(), match.total or match.x):
        is_running = node in (match.running_mean, match.running_var)  # no counter shows those
        writers |= memory.readers(node) if is_running else memory.possible_writers(node)
    return not any(node in writers or _has_effect(node) for node in _in_between(nodes))


def _in_between(nodes: frozenset[Node]) -> Iterator[Node]:
    node, last = min(nodes), max(nodes)
    while node is not last:
        if node not in nodes:
            yield node
        node = node.next


def _has_effect(node: Node) -> bool:
    """A call without a value is there for one, such as a change of the grad mode."""
    return example(node) is None and name_of(node) not in ("", *_HARMLESS)
