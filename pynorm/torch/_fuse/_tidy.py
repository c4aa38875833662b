"""Gives a graph one spelling for casts, sizes and writes in place. Its results stay the same."""

import operator

from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from pynorm.torch._fuse._memory import writes_in_place
from pynorm.torch._fuse._nodes import example, is_tensor, name_of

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
        elif node.target in _CASTS and is_tensor(node) and "memory_format" not in node.kwargs:
            _cast(node, source)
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


def _cast(node: Node, source: Node) -> None:
    before, after = example(source), example(node)
    if after is before:
        node.replace_all_uses_with(source)
        node.graph.erase_node(node)
    elif after.dtype != before.dtype and after.device == before.device:
        node.args, node.kwargs, node.target = (source, after.dtype), {}, "to"
