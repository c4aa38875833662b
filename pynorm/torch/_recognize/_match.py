"""A norm in a graph with what it has absorbed so far, and whether one call can stand for that."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_static_value

from pynorm.torch import _private
from pynorm.torch._norm import Norm
from pynorm.torch._recognize._calls import writes_in_place, written_by
from pynorm.torch._recognize._memory import Memory
from pynorm.torch._recognize._values import are_equal, example, is_tensor, number
from pynorm.torch._routes._checks import accepts

OPERANDS = ("residual", "skip", "gate", "running_mean", "running_var")
_DTYPES_TOGETHER = ({torch.float, torch.bfloat16}, {torch.float, torch.half}, {torch.double})


class Match(NamedTuple):
    memory: Memory  # of its graph
    norm: Norm  # its eps and momentum may be nodes
    nodes: frozenset[Node]  # that the call replaces
    y: Node
    x: Node
    weight: Node | None = None
    bias: Node | None = None
    residual: Node | None = None
    skip: Node | None = None
    gate: Node | None = None
    running_mean: Node | None = None
    running_var: Node | None = None
    total: Node | None = None
    gain: float = 1.0  # a constant factor of the weight
    # A modulation on top of a weight or a bias, which is folded into them.
    scale: Node | None = None
    scale_offset: float = 0.0
    shift: Node | None = None
    views: tuple[Node, ...] = ()  # between the stages; they are made again after the call
    format_for: Callable[[Tensor], torch.memory_format] | None = None  # if that depends on x
    is_ours: bool = False  # a call of one of our layers or functions
    absorbed: tuple[str, ...] = ()

    def absorbing(self, name: str | None, *nodes: Node, **changes: Any) -> "Match":
        """`changes` are to fields of the match or of its norm."""
        norm = self.norm._replace(**{k: changes.pop(k) for k in Norm._fields if k in changes})
        absorbed = tuple(dict.fromkeys([*self.absorbed, name])) if name else self.absorbed
        return self._replace(norm=norm, nodes=self.nodes.union(nodes), absorbed=absorbed, **changes)

    def operands(self) -> dict[str, Node]:
        return {name: each for name in OPERANDS if (each := getattr(self, name)) is not None}

    def inputs(self) -> list[Node]:
        sizes = [each for view in self.views for each in view.all_input_nodes[1:]]
        given = [self.x, self.weight, self.bias, self.scale, self.shift, *self.operands().values()]
        numbers = self.norm.eps, self.norm.momentum
        return [each for each in (*given, *numbers, *sizes) if isinstance(each, Node)]

    def results(self) -> list[Node]:
        return [self.y] if self.total is None else [self.y, self.total]

    def before_views(self) -> Any:
        """A node with the shape and the layout of the call's own result."""
        return self.views[0].args[0] if self.views else self.y

    def numbers(self) -> set[Node]:
        """The nodes whose values it rests on, but for its eps and momentum."""
        given = [each for node in self.nodes for each in node.all_input_nodes]
        followed: Any = self.norm.eps, self.norm.momentum
        for each in set(followed) & set(given):
            given.remove(each)
        return {each for each in given if isinstance(example(each), (float, torch.SymFloat))}

    def example_norm(self) -> Norm:
        eps, momentum = number(self.norm.eps), number(self.norm.momentum)
        return self.norm._replace(eps=eps, momentum=momentum or 0.0)  # type: ignore[arg-type]

    def place(self) -> Node:
        """The node after which the call goes: as early as its inputs allow."""
        return max(min(self.nodes), *self.inputs())

    def is_static(self, length: Any) -> bool:
        return has_static_value(length) and math.gcd(int(length), self.memory.free) == 1


def is_supported(match: Match) -> bool:
    """Whether the kernels have this form."""
    tensors = match.x, match.weight, match.bias, match.scale, match.shift
    given = filter(None, (*tensors, *match.operands().values(), *match.results()))
    if not all(map(is_tensor, given)) or number(match.norm.eps) is None:
        return False
    x, weight, bias, scale, shift = map(example, tensors)
    full = (match.x, match.residual, match.skip, match.gate, match.y, match.total)
    dtypes = {example(each).dtype for each in full if each} | {match.norm.dtype} - {None}
    # One call rounds once. It may leave out a rounding only to a dtype that goes in or comes out.
    unseen = {*dtypes, torch.float64, torch.promote_types(x.dtype, torch.float32)}
    steps = [value for node in match.nodes if isinstance(value := example(node), Tensor)]
    norm = match.example_norm()
    operands = {name: example(each) for name, each in match.operands().items()}
    return (
        any(dtypes <= together for together in _DTYPES_TOGETHER)
        and all(each.dtype in unseen and each.device == x.device for each in steps)
        and are_equal(example(match.before_views()).shape, x.shape)
        and accepts(norm, x, weight, bias, operands)
        and (scale is None or accepts(norm, x, scale, shift, operands))
    )


def is_safe(match: Match) -> bool:
    """Whether the rest of the graph sees the same values with one call in the nodes' place."""
    memory, nodes, place, inputs = match.memory, match.nodes, match.place(), match.inputs()
    inputs += [each.meta["view_of"] for each in inputs if "view_of" in each.meta]
    if not nodes.isdisjoint(inputs):
        return False
    for node in nodes:
        outsiders = node.users.keys() - nodes
        if outsiders and (node not in match.results() or min(outsiders) <= place):
            return False
        if writes_in_place(node) and not memory.is_unseen(node):
            return False
    in_the_way: set[Node] = set()
    for node in (*inputs, match.total or match.x):
        is_moved = match.norm.training and node in (match.running_mean, match.running_var)
        in_the_way |= memory.readers(node) if is_moved else memory.writers(node)
    node, last = min(nodes), max(nodes)
    while node is not last:
        # Autocast and assertions do not matter to a norm whose dtypes are all given.
        is_unknown = written_by(node) is None and node.target not in _private.harmless_calls()
        if node not in nodes and (is_unknown or node in in_the_way):
            return False
        node = node.next
    return True
