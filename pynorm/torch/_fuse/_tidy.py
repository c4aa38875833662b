"""Gives a graph one spelling for casts, sizes and writes in place. Its results stay the same."""

import operator

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from pynorm.torch._fuse._memory import writes_in_place
from pynorm.torch._fuse._nodes import bound, example, is_tensor, name_of, number

_CASTS = ("to", "type", "type_as", "float", "double", "half", "bfloat16")


def tidy(graph: Graph) -> None:
    for node in list(graph.nodes):
        source = node.args[0] if node.args else None
        if node.target is operator.getitem and not node.users:
            graph.erase_node(node)
        elif not (isinstance(source, Node) and is_tensor(source)):
            continue
        elif name_of(node) in ("size", "numel"):  # or it would count as a user of the values
            node.replace_input_with(source, _first_of_its_shape(source))
        elif not is_tensor(node):
            continue
        elif _does_nothing(node, source):
            node.replace_all_uses_with(source)
            graph.erase_node(node)
        elif _is_cast(node, example(source), example(node)):
            node.target, node.args, node.kwargs = "to", (source, example(node).dtype), {}
        elif writes_in_place(node):  # whoever reads the tensor from here on, reads this result
            for user in [user for user in source.users if user > node]:
                user.replace_input_with(source, node)


def _first_of_its_shape(node: Node) -> Node:
    shape = example(node).shape
    while alike := [
        each
        for each in node.all_input_nodes
        if is_tensor(each) and statically_known_true(sym_eq(example(each).shape, shape))
    ]:
        node = alike[0]
    return node


def _does_nothing(node: Node, source: Node) -> bool:
    if node.target is torch.nn.functional.dropout:
        rate, training = bound(node, lambda _, p=0.5, training=True, inplace=False: (p, training))
        return not training or number(rate) == 0
    is_conversion = node.op == "call_method" and name_of(node) in (*_CASTS, "contiguous")
    return is_conversion and example(node) is example(source)


def _is_cast(node: Node, before: Tensor, after: Tensor) -> bool:
    return (
        node.op == "call_method"
        and node.target in _CASTS
        and "memory_format" not in node.kwargs
        and before.dtype != after.dtype
        and before.device == after.device
    )
