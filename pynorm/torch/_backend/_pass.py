"""Goes through a graph, and replaces each norm that can and should run on the kernels."""

import re

import torch
from torch.fx import GraphModule, Node

from pynorm.torch import _private
from pynorm.torch._backend import Fusion
from pynorm.torch._backend._recomputed import mark_for_recomputation
from pynorm.torch._backend._replace import replace
from pynorm.torch._recognize._calls import written_by
from pynorm.torch._recognize._match import Match, is_safe, is_supported
from pynorm.torch._recognize._memory import Memory
from pynorm.torch._recognize._norms import norms_ending_at
from pynorm.torch._recognize._stages import grown
from pynorm.torch._recognize._tidy import tidy
from pynorm.torch._recognize._values import example
from pynorm.torch._routes import _cost


def fuse(module: GraphModule, force: bool, recompute: bool) -> list[Fusion]:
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
        if node.target in _private.regions() and obstacle is None:
            body = module.get_submodule(node.args[0].target)
            fusions += reversed(fuse(body, force, False))  # type: ignore[arg-type]
        readings = [(each, obstacle or _why_not(each)) for each in norms_ending_at(node, memory)]
        if not readings:
            continue
        match, reason = min(readings, key=lambda reading: reading[1] is not None)
        if reason is None:
            fused = grown(match)
            is_forced = force or (recompute and example(fused.y).requires_grad)
            reason = (None if is_forced else _why_slower(fused)) or replace(fused)
            memory.drop_proposed()
            if reason is None:
                gone |= (match := fused).nodes
        if match.is_ours and reason is not None and is_supported(match):  # it keeps to the rule
            reason = _why_slower(match)
        fusions.append(Fusion(_layer(node), match.norm.kind, match.absorbed, reason))
    if recompute and obstacle is None:
        mark_for_recomputation(graph)
    module.recompile()
    return fusions[::-1]


def _obstacle(module: GraphModule) -> str | None:
    """What rules out a whole graph, since its example values do not tell the truth."""
    unknown = (node for node in module.graph.nodes if written_by(node) is None)
    names = {getattr(node.target, "__name__", str(node.target)).split(".")[0] for node in unknown}
    if "_enter_dual_level" in names or _private.is_transformed():
        return "the graph is under torch.func, or takes forward-mode derivatives"
    for name in sorted(names):  # an example value shows only the last shape of such a tensor
        if name.endswith("_") and not name.startswith("_") and hasattr(torch.ops.aten, name):
            operator = getattr(torch.ops.aten, name)
            if torch.Tag.inplace_view in getattr(operator, operator.overloads()[0]).tags:
                return f"the graph changes a tensor's shape in place, with {name}"
    return None


def _why_not(match: Match) -> str | None:
    if not match.norm.training:
        return _cost.FROZEN
    if not is_supported(match):
        return "the kernels do not take its device, dtypes or options"
    if not is_safe(match):
        return "one of its steps is also used elsewhere, or its input changes between them"
    return None


def _why_slower(match: Match) -> str | None:
    y, weight = example(match.before_views()), example(match.scale or match.weight)
    operands = {name: example(each) for name, each in match.operands().items()}
    has_gradient = example(match.y).requires_grad
    return _cost.why_traced(match.norm, y, weight, operands, has_gradient, match.is_ours)


def _layer(node: Node) -> str:
    """Dynamo has paths such as L['self']._modules['blocks']._modules['0'].norm."""
    stack = node.meta.get("nn_module_stack")
    path = next(reversed(stack.values()))[0] if stack else ""
    names = re.findall(r"\w+", path.partition("]")[2])
    return ".".join(name for name in names if name != "_modules")
