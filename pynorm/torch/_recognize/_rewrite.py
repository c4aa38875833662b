"""Replaces the nodes of a match with one call."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from pynorm.torch._recognize._match import Match
from pynorm.torch._recognize._values import example
from pynorm.torch._recognize._views import add_call


class Rewrite:
    """New nodes go where the call goes. The graph's results change only with `finish`."""

    def __init__(self, match: Match) -> None:
        self.match, self.added = match, list[Node]()
        self.following = match.place().next

    def add(self, target: Any, *arguments: Any, **keywords: Any) -> Node:
        node = add_call(self.following, target, *arguments, **keywords)
        node.meta = self.match.y.meta | node.meta  # its origin
        self.added.append(node)
        return node

    def call(self, take: Callable[[Node], Node] = lambda node: node) -> Any:
        """The norm, x, weight, bias and operands. Each input is read through `take` of it."""
        match = self.match
        x_dtype, dtype = example(match.x).dtype, match.norm.dtype or example(match.y).dtype
        dtype, total_dtype = (None if e is x_dtype else e for e in (dtype, match.norm.total_dtype))
        norm = match.norm._replace(dtype=dtype, total_dtype=total_dtype)
        x, weight, bias = (each and take(each) for each in (match.x, match.weight, match.bias))
        if match.gain != 1:
            wide = self.add("to", weight, torch.promote_types(x_dtype, torch.float32))
            weight = self.add("mul", self._widened(wide, norm.weight_offset), match.gain)
            norm = norm._replace(weight_offset=0.0)
        if match.scale is not None:
            weight, bias = self._folded(take, weight, norm.weight_offset, bias)
            norm = norm._replace(weight_offset=0.0)
        operands = {n: e if "running" in n else take(e) for n, e in match.operands().items()}
        return norm, x, weight, bias, operands

    def _folded(self, take: Callable[[Node], Node], weight: Any, offset: float, bias: Any) -> Any:
        """(x̂ * weight + bias) * scale + shift is x̂ times one small tensor, plus another."""
        match: Any = self.match
        scale = self._widened(take(match.scale), match.scale_offset)
        bias = bias and self.add("mul", self._along_axes(bias, 0.0), scale)
        if match.shift is not None:
            bias = self.add("add", bias, take(match.shift)) if bias else take(match.shift)
        if weight is not None:
            scale = self.add("mul", self._along_axes(weight, offset), scale)
        return scale, bias

    def _widened(self, node: Node, offset: float) -> Node:
        wide = self.add("to", node, torch.promote_types(example(node).dtype, torch.float32))
        return self.add("add", wide, offset) if offset else wide

    def _along_axes(self, node: Node, offset: float) -> Node:
        norm, term = self.match.norm, self._widened(node, offset)
        if not norm.broadcasts(example(node)):
            for axis in range(norm.axes[0], example(self.match.x).dim()):
                if axis not in norm.axes:
                    term = self.add("unsqueeze", term, axis - norm.axes[0])
        return term

    def viewed(self, y: Node) -> Node:
        """The call's result, through the views that stood between its stages."""
        for view in self.match.views:
            target = "reshape" if view.target == "view" else view.target
            y = self.add(target, y, *view.args[1:], **view.kwargs)
        return y

    def finish(self, results: dict[Node, Node]) -> None:
        """Without results it gives up, and leaves the graph as it was."""
        for old, new in results.items():
            old.replace_all_uses_with(new)
            new.meta["example_value"] = example(old)  # which its later views share memory with
            self.match.memory.add(new)
        for node in reversed(sorted(self.match.nodes) if results else self.added):
            node.graph.erase_node(node)
        self.match.memory.drop_proposed()
