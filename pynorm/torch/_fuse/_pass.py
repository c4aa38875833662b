"""Goes through a graph, and replaces each norm that can and should run on the kernels."""

import re

import torch
from torch.fx import GraphModule, Node

from pynorm.torch._fuse import Fusion
from pynorm.torch._fuse._choice import why_slower
from pynorm.torch._fuse._match import Match, is_safe, is_supported
from pynorm.torch._fuse._memory import Memory
from pynorm.torch._fuse._neighbours import grown
from pynorm.torch._fuse._nodes import name_of
from pynorm.torch._fuse._norms import norms_ending_at
from pynorm.torch._fuse._rewrite import replace
from pynorm.torch._fuse._tidy import tidy
from pynorm.torch._route import _is_transformed

_REGIONS = ("tag_activation_checkpoint", "invoke_subgraph")  # their first argument is a graph


def fuse(module: GraphModule, force: bool) -> list[Fusion]:
    """Rewrites the module's graph in place."""
    graph, fusions, gone = module.graph, list[Fusion](), set[Node]()
    obstacle = _obstacle(module)
    if obstacle is None:
        tidy(graph)
    memory = Memory(graph)
    # From the end, so that a sum of two norms goes to the later one, which need not wait for it.
    for node in list(reversed(graph.nodes)):
        if node in gone:
            continue
        if name_of(node) in _REGIONS and obstacle is None:
            body = module.get_submodule(node.args[0].target)
            fusions += reversed(fuse(body, force))  # type: ignore[arg-type]
        readings = [(each, obstacle or _why_not(each, memory)) for each in norms_ending_at(node)]
        if not readings:
            continue
        match, reason = min(readings, key=lambda reading: reading[1] is not None)
        if reason is None:
            fused = grown(match, memory)
            reason = None if force or match.operator else why_slower(fused)
            if reason is None:
                replace(match := fused, memory)
                gone |= match.nodes
        reason = None if match.operator else reason  # that is ours even if it cannot grow
        fusions.append(Fusion(_layer(node), match.norm.kind, match.absorbed, reason))
    module.recompile()
    return fusions[::-1]


def _obstacle(module: GraphModule) -> str | None:
    """What rules out a whole graph."""
    names = {name_of(node) for node in module.graph.nodes}
    if "_enter_dual_level" in names or _is_transformed():
        return "the graph is under torch.func, or takes forward-mode derivatives"
    for name in sorted(names):  # the example values show only the last shape of such a tensor
        if name.endswith("_") and not name.startswith("_") and hasattr(torch.ops.aten, name):
            operator = getattr(torch.ops.aten, name)
            if torch.Tag.inplace_view in getattr(operator, operator.overloads()[0]).tags:
                return f"the graph changes a tensor's shape in place, with {name}"
    return None


def _why_not(match: Match, memory: Memory) -> str | None:
    if not match.norm.training:
        return "frozen statistics make it pointwise, so it fuses with its neighbours as it is"
    if not is_supported(match):
        return "the kernels do not take its device, dtypes or options"
    if not is_safe(match, memory):
        return "one of its steps is also used elsewhere, or its input changes between them"
    return None


def _layer(node: Node) -> str:
    """Dynamo has paths such as L['self']._modules['blocks']._modules['0'].norm."""
    stack = node.meta.get("nn_module_stack")
    path = next(reversed(stack.values()))[0] if stack else ""
    names = re.findall(r"\w+", path.partition("]")[2])
    return ".".join(name for name in names if name != "_modules")
