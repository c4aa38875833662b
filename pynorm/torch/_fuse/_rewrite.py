"""Replaces the nodes of a match with one call of our operator."""

from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch.fx import Interpreter, Node, Proxy, map_arg
from torch.fx.proxy import GraphAppendingTracer

from pynorm.torch import _operators
from pynorm.torch._fuse._match import Match
from pynorm.torch._fuse._memory import Memory
from pynorm.torch._fuse._nodes import CONVOLUTIONS, example, layout, name_of


def replace(match: Match, memory: Memory) -> None:
    place, graph = match.place(), match.y.graph
    following = place.next
    with graph.inserting_before(following):
        results = _Call(match, memory).results()
    _describe(place.next, following, match.y)
    for old, new in results.items():
        old.replace_all_uses_with(new.node)
        before, after = example(old), example(new.node)
        if (before.dtype, layout(before)) == (after.dtype, layout(after)):
            new.node.meta["example_value"] = before  # which its later views share memory with
        memory.add(new.node)
    for node in sorted(match.nodes, reverse=True):
        graph.erase_node(node)


class _Call:
    """Operations on its proxies add nodes to the graph."""

    def __init__(self, match: Match, memory: Memory) -> None:
        self.match, self.memory = match, memory
        self.tracer = GraphAppendingTracer(match.y.graph)

    def results(self) -> dict[Node, Proxy]:
        match = self.match
        dtype = match.norm.dtype or self._dtype(match.y)
        norm = match.norm._replace(dtype=dtype, total_dtype=self._dtype(match.total))
        if match.scale is not None:
            norm = norm._replace(weight_offset=0.0)
        tensors = self._x(), *self._parameters()
        running = self._proxy(match.running_mean), self._proxy(match.running_var)
        operands = match.operands(self._input(match.other), *running)
        if match.operator is None:
            call = _operators.normalize(norm, *tensors, operands)
        else:  # the graph moves the running statistics already
            operator: Any = match.operator.target
            reports_batch = _operators.parse(match.operator.args)[-1]
            call = operator(*_operators.flatten(norm, *tensors, operands, reports_batch))
        results = {match.y: call[0]}
        if match.total is not None:
            results[match.total] = self._kept(match.total, call[1])
        if match.batch is not None:
            results[match.batch] = call[3]
        return results

    def _dtype(self, node: Node | None) -> torch.dtype | None:
        """That of a result, if it is not x's."""
        usual = node is None or example(node).dtype == example(self.match.x).dtype
        return None if usual else example(node).dtype

    def _proxy(self, node: Node | None) -> Any:
        return None if node is None else Proxy(node, self.tracer)

    def _kept(self, node: Node, value: Any) -> Any:
        """Parted from later writes, as the backward pass reads it. Inductor drops the copy."""
        place, writers = self.match.place(), self.memory.possible_writers(node) - self.match.nodes
        return value.clone() if any(writer > place for writer in writers) else value

    def _input(self, node: Node | None) -> Any:
        return None if node is None else self._kept(node, self._proxy(node))

    def _x(self) -> Any:
        """In y's layout, which the call takes from it and later views rely on."""
        match = self.match
        x, y, given = self._input(match.x), example(match.y), layout(example(match.x))
        order = layout(y)
        # On a GPU, PyTorch's group norm undoes channels last, and the next convolution redoes it.
        goes_back = match.other is None and all(
            name_of(user) in CONVOLUTIONS and layout(example(user)) == given
            for user in match.y.users
        )
        if (given == order or goes_back) and 0 not in example(match.x).stride():
            return x
        order = [axis for axis in range(y.dim()) if axis not in order] + order
        return x.permute(order).contiguous().permute([order.index(i) for i in range(y.dim())])

    def _parameters(self) -> tuple[Any, Any]:
        """(x̂ * weight + bias) * scale + shift is x̂ times one small tensor, plus another."""
        match = self.match
        if match.scale is None:
            return self._input(match.weight), self._input(match.bias)
        weight, bias = self._term(match.scale, match.scale_offset), None
        if match.bias is not None:
            bias = self._along_axes(match.bias, 0.0) * weight
        if match.shift is not None:
            bias = self._input(match.shift) if bias is None else bias + self._input(match.shift)
        if match.weight is not None:
            weight = self._along_axes(match.weight, match.norm.weight_offset) * weight
        return weight, bias

    def _term(self, node: Node, offset: float) -> Any:
        wide = self._input(node).to(torch.promote_types(example(node).dtype, torch.float32))
        return wide + offset if offset else wide

    def _along_axes(self, node: Node, offset: float) -> Any:
        norm, term = self.match.norm, self._term(node, offset)
        if not norm.broadcasts(example(node)):
            for axis in range(norm.axes[0], example(self.match.x).dim()):
                term = term if axis in norm.axes else term.unsqueeze(axis - norm.axes[0])
        return term


def _describe(node: Node, end: Node, model: Node) -> None:
    """Gives the new nodes their origin, and the example values that Inductor's cache asks for."""
    interpreter = Interpreter(torch.nn.Module(), graph=torch.fx.Graph())
    with example(model).fake_mode, enable_python_dispatcher():
        while node is not end:
            arguments, keywords = map_arg((node.args, node.kwargs), example)
            value = getattr(interpreter, node.op)(node.target, arguments, keywords)
            node.meta = {**model.meta, "example_value": value}
            node = node.next
