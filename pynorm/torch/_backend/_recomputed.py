"""Tells the compiler's partitioner to run our calls again in the backward pass.

Of its own accord it runs no custom operator twice, nor any step whose result a convolution reads.
"""

import torch
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from pynorm.torch._recognize._calls import CASTS, CONVOLUTIONS, VIEWS, name_of, written_by
from pynorm.torch._recognize._memory import Memory
from pynorm.torch._recognize._values import example, is_tensor
from pynorm.torch._recognize._views import add_call
from pynorm.torch._routes._operators import parse

_ACTIVATIONS = "relu leaky_relu silu gelu sigmoid tanh elu mish relu6 hardswish hardtanh softplus"
_CHEAP = frozenset([*VIEWS, *CASTS, *_ACTIVATIONS.split(), "clone", "pad", "cat"])
_TRANSPOSED = (f"conv_transpose{rank}d" for rank in (1, 2, 3))
_SAVE_THEIR_INPUT = frozenset([*CONVOLUTIONS, *_TRANSPOSED, "linear", "matmul"])


def mark_for_recomputation(graph: Graph) -> None:
    """Each call whose result a later layer saves, and the cheap steps on the way there."""
    following, stale, states = set[Node](), _reading_what_changes(graph), _states(graph)
    for node in graph.nodes:
        is_cheap = name_of(node) in _CHEAP and written_by(node) == []
        follows = is_cheap and not following.isdisjoint(node.all_input_nodes)
        follows = follows and states.isdisjoint(node.all_input_nodes)
        if (follows or _is_repeatable(node)) and node not in stale:
            following.add(node)
    marked = set[Node]()
    for node in sorted(following, reverse=True):
        savers = [user for user in node.users if name_of(user) in _SAVE_THEIR_INPUT]
        if savers or not marked.isdisjoint(node.users):
            marked |= {node, *(_cast_for(node, user) for user in savers)}
    for node in marked:
        node.meta["recompute"] = CheckpointPolicy.PREFER_RECOMPUTE
        node.meta["ac_graph_id"] = 0
        if name_of(node) == "pynorm":  # the key of the compiler's cache lacks a node's metadata
            node.args = (*node.args[:-1], f"{node.args[-1]!s}, recomputed")


def _is_repeatable(node: Node) -> bool:
    """Ranks must not meet again, and it must need no large tensor that it does not save anyway."""
    if name_of(node) != "pynorm":
        return False
    norm, *_, operands, is_forced = parse(node.args)
    is_only_added = operands["skip"] is not None and norm.activation is None
    needs_more = is_only_added or operands["residual"] is not None
    return is_forced and norm.process_group is None and not needs_more


def _states(graph: Graph) -> set[Node]:
    """Buffers and the like, and what follows from them. They may change once the graph has run."""
    found = set[Node]()
    for node in graph.nodes:
        if node.op in ("placeholder", "get_attr"):
            found |= {node} if is_tensor(node) and not example(node).requires_grad else set()
        elif name_of(node) not in (*_SAVE_THEIR_INPUT, "pynorm"):
            found |= set() if found.isdisjoint(node.all_input_nodes) else {node}
    return found


def _reading_what_changes(graph: Graph) -> set[Node]:
    """What the compiler could make again from an input that the graph has overwritten by then."""
    memory, found = Memory(graph), set[Node]()
    for node in graph.nodes:
        sources = set(node.all_input_nodes)
        if name_of(node) == "pynorm":
            sources -= set(written_by(node) or ())  # running statistics, which it does not read
        if node.op in ("placeholder", "get_attr"):
            found |= {node} if memory.writers(node) else set()
        elif name_of(node) not in _SAVE_THEIR_INPUT and not found.isdisjoint(sources):
            found.add(node)
    return found


def _cast_for(node: Node, user: Node) -> Node:
    """What `user` saves. The cast that autocast makes inside it gets a node, to be marked."""
    is_wide = is_tensor(node) and is_tensor(user) and example(node).dtype is torch.float32
    if not is_wide or example(user).dtype.itemsize != 2:
        return node
    cast = add_call(user, "to", node, example(user).dtype)
    user.replace_input_with(node, cast)
    return cast
