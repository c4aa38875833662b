"""Which nodes share memory, and which of it changes. Dynamo's graph is not yet free of writes."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from torch import Tensor, strided
from torch._subclasses import FakeTensor
from torch.fx import Graph, Node
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves

from pynorm.torch._fuse._nodes import example, name_of

_OPERATORS_IN_PLACE = ("iadd", "isub", "imul", "itruediv", "ipow")


def writes_in_place(node: Node) -> bool:
    """Whether it changes its first argument and returns it."""
    name = name_of(node)
    may = name.endswith("_") or name in (*_OPERATORS_IN_PLACE, "relu", "silu")
    return may and bool(node.args) and example(node) is example(node.args[0])


def _tensors(node: Any) -> Iterator[Tensor]:
    for each in tree_leaves(example(node)):
        if type(each) is FakeTensor and each.layout is strided:
            yield each


def _storages(node: Any) -> set[StorageWeakRef]:
    return {StorageWeakRef(each.untyped_storage()) for each in _tensors(node)}


class Memory:
    """Views share their example values' storage, and a write moves their version counter."""

    def __init__(self, graph: Graph) -> None:
        self._holders: dict[StorageWeakRef, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            self.add(node)

    def add(self, node: Node) -> None:
        for storage in _storages(node):
            self._holders[storage].append(node)

    def _aliases(self, node: Node) -> list[Node]:
        return [each for storage in _storages(node) for each in self._holders[storage]]

    def readers(self, node: Node) -> set[Node]:
        """Every node that is given this memory, through any view."""
        return {user for alias in self._aliases(node) for user in alias.users}

    def possible_writers(self, node: Node) -> set[Node]:
        """A counter tells that memory was written but not by whom, so all its readers are."""
        tensors = (each for alias in self._aliases(node) for each in _tensors(alias))
        is_written = any(each.is_inference() or each._version for each in tensors)
        return self.readers(node) if is_written else set()

    def is_unseen(self, write: Node) -> bool:
        """Whether a write in place could as well have made a new tensor, since no view sees it."""
        chain: list[Any] = [write]
        while writes_in_place(chain[-1]):
            chain.append(chain[-1].args[0])
        if isinstance(example((chain[-1].args or [None])[0]), tuple):  # one of a call's results
            chain.append(chain[-1].args[0])
        earlier = (each for each in self._aliases(write) if each.users and each < write)
        return bool(name_of(chain[-1])) and all(each in chain for each in earlier)
