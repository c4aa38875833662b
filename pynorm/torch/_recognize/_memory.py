"""Which nodes share memory, and which may change it. A graph is not yet free of writes."""

from collections import defaultdict
from collections.abc import Collection
from typing import Any

from torch.fx import Graph, Node

from pynorm.torch._recognize._calls import CASTS, VIEWS, name_of, writes_in_place, written_by
from pynorm.torch._recognize._values import example, shares_memory, storages


class Memory:
    """`free` is the product of the primes that stand for free lengths in the graph, if any do."""

    def __init__(self, graph: Graph, free: int = 1) -> None:
        self.free = free
        self.proposed: list[Node] = []  # views that were added for an operand
        self._holders: dict[object, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            self.add(node)

    def add(self, node: Node) -> None:
        for storage in storages(example(node)):
            self._holders[storage].append(node)

    def drop_proposed(self, kept: Collection[Node] = ()) -> None:
        """Those that have found no user."""
        for node in self.proposed[::-1]:
            if not node.users and node not in kept:
                self.proposed.remove(node)
                node.graph.erase_node(node)

    def _aliases(self, node: Node) -> list[Node]:
        return [node, *(each for key in storages(example(node)) for each in self._holders[key])]

    def readers(self, node: Node) -> set[Node]:
        """Every node that is given this memory, through any view."""
        return {user for alias in self._aliases(node) for user in alias.users}

    def writers(self, node: Node) -> set[Node]:
        """Those of its readers that change it, or are not known to leave it alone."""
        written = {each: written_by(each) for each in self.readers(node) if each.op != "output"}
        return {
            reader
            for reader, operands in written.items()
            if operands is None or any(shares_memory(each, node) for each in operands)
        }

    def is_unseen(self, write: Node) -> bool:
        """Whether a write in place could as well have made a new tensor, since no view sees it."""
        chain: list[Any] = [write]
        while writes_in_place(chain[-1]):
            chain.append(chain[-1].all_input_nodes[0])
        source = chain[-1]
        if name_of(source) == "getitem" and name_of(source.args[0]) == "pynorm":
            chain.append(source := source.args[0])
        # With other strides, what is a copy here may be a view.
        is_new = name_of(source) not in ("", *VIEWS)
        if name_of(source) in CASTS:
            is_new = example(source).dtype != example(source.all_input_nodes[0]).dtype
        earlier = (each for each in self._aliases(write) if each.users and each < write)
        return is_new and all(each in chain for each in earlier)
