"""A node's example value. Asking about a symbolic one adds no guard, which would add graphs."""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg
from torch.fx.experimental.symbolic_shapes import (
    has_free_unbacked_symbols,
    statically_known_true,
    sym_eq,
)
from torch.multiprocessing.reductions import StorageWeakRef

from pynorm.torch import _private
from pynorm.torch._tensors import DTYPES


def example(node: Any) -> Any:
    """The fake value that a node was traced with. A constant is its own."""
    return node.meta.get("example_value") if isinstance(node, Node) else node


def evaluate(node: Node) -> Any:
    """What a call makes of its arguments' example values."""
    arguments, keywords = map_arg((node.args, node.kwargs), example)
    if isinstance(node.target, str):
        return operator.methodcaller(node.target, *arguments[1:], **keywords)(arguments[0])
    return node.target(*arguments, **keywords)


def is_tensor(node: Any) -> bool:
    """Whether it is one that the kernels could read, of a size that does not depend on data."""
    value = example(node)
    return (
        _private.is_fake(value)  # no subclass, nor a wrapper of torch.func's
        and value.dtype in DTYPES
        and value.layout is torch.strided
        and not has_free_unbacked_symbols(value)
    )


def number(node: Any) -> float | None:
    """Its value as it was traced. Whoever acts on a match must guard those that it rests on."""
    value = example(node)
    if isinstance(value, torch.SymFloat):
        return _private.hint(value)
    is_constant = type(value) is int and not isinstance(node, Node)  # or it may be a length
    return float(value) if is_constant or type(value) is float else None


def are_equal(first: Any, second: Any) -> bool:
    """Of two lengths or shapes, whatever the dynamic ones turn out to be."""
    return statically_known_true(sym_eq(first, second))


def layout(tensor: Tensor) -> list[int]:
    """The axes from the outermost in memory to the innermost, less those of length 1."""
    axes = [axis for axis in range(tensor.dim()) if not are_equal(tensor.shape[axis], 1)]
    return sorted(axes, key=lambda axis: _private.hint(tensor.stride(axis)), reverse=True)


def are_alike(node: Any, model: Node) -> bool:
    """Whether it is a tensor of the model's shape and layout."""
    one, other = example(node), example(model)
    return is_tensor(node) and are_equal(one.shape, other.shape) and layout(one) == layout(other)


def storages(value: Any) -> set[StorageWeakRef]:
    """Of the tensors in a value. A view shares its base's."""
    if isinstance(value, (tuple, list)):
        return set().union(*map(storages, value))
    is_plain = _private.is_fake(value) and value.layout is torch.strided
    return {StorageWeakRef(value.untyped_storage())} if is_plain else set()


def shares_memory(first: Any, second: Any) -> bool:
    return not storages(example(first)).isdisjoint(storages(example(second)))
