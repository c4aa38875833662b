"""Gives a graph one spelling for casts, sizes and writes in place. Its results stay the same."""

import operator

from torch.fx import Graph, Node

from pynorm.torch._recognize._calls import CASTS, name_of, operands, writes_in_place
from pynorm.torch._recognize._values import are_equal, example, is_tensor


def tidy(graph: Graph) -> None:
    for node in list(graph.nodes):
        source, name = node.args[0] if node.args else None, name_of(node)
        if node.target is operator.getitem and not node.users:
            graph.erase_node(node)
        elif not (isinstance(source, Node) and is_tensor(source)):
            continue
        elif (
            node.target is getattr and not node.users
        ):  # such as is_cpu, which Dynamo leaves behind
            graph.erase_node(node)
        elif name in ("size", "numel"):  # or it would count as a user of the values
            node.replace_input_with(source, _first_of_its_shape(source))
        elif name in CASTS and is_tensor(node) and "memory_format" not in node.kwargs:
            _cast(node, source)
        elif name.startswith("dropout") and _is_idle(node, name):
            node.replace_all_uses_with(source)
            graph.erase_node(node)
        elif writes_in_place(node):  # whoever reads the tensor from here on, reads this result
            for user in [user for user in source.users if user > node]:
                user.replace_input_with(source, node)


def _first_of_its_shape(node: Node) -> Node:
    shape = example(node).shape
    while alike := [
        each
        for each in node.all_input_nodes
        if is_tensor(each) and are_equal(example(each).shape, shape)
    ]:
        node = alike[0]
    return node


def _is_idle(dropout: Node, name: str) -> bool:
    """An idle one returns its very input. An example value may not show that."""
    source, p, training = operands(dropout, name) or (None, 1, True)
    has_its_axes = name == "dropout" or example(source).dim() == int(name[-2]) + 2
    return (training is False or p == 0) and has_its_axes


def _cast(node: Node, source: Node) -> None:
    before, after = example(source), example(node)
    if after is before:
        node.replace_all_uses_with(source)
        node.graph.erase_node(node)
    elif after.dtype != before.dtype and after.device == before.device:
        node.args, node.kwargs, node.target = (source, after.dtype), {}, "to"
