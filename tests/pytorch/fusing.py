"""Runs rewritten graphs against eager PyTorch, mostly without Inductor."""

import copy

import torch
from torch import nn
from torch._dynamo.backends.debugging import aot_eager
from torch.testing import assert_close

import pynorm.torch


class Traced(pynorm.torch.Backend):
    """Runs the rewritten graph as it is. `aot` also traces autograd, as Inductor would."""

    def __init__(self, force=True, aot=False):
        super().__init__(force=force)
        self.aot, self.code = aot, ""

    def _compile(self, module, inputs, mode, options):
        module.graph.lint()
        compiled = aot_eager(module, inputs) if self.aot else module
        self.code += "".join(each.code for each in module.modules())
        return compiled


class Model(nn.Module):
    """`function(model, *inputs)`, with the layers and parameters that are named."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part if isinstance(part, nn.Module) else nn.Parameter(part))

    def forward(self, *inputs):
        return self.function(self, *inputs)


def step(function, model, inputs):
    """The outputs, all gradients, and what the call may have changed."""
    leaves = [each.detach().requires_grad_(torch.is_grad_enabled()) for each in inputs]
    given = [each.clone() for each in leaves]
    outputs = function(*given)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    found = {"outputs": outputs, "inputs": given}
    if differentiable := [each for each in outputs if each.requires_grad]:
        weights = [torch.arange(y.numel()).view(y.shape).sin().to(y) for y in differentiable]
        leaves += model.parameters()
        found["gradients"] = torch.autograd.grad(
            differentiable, leaves, weights, materialize_grads=True
        )
    return found | {"state": model.state_dict()}


def assert_same(found, exact, tolerance):
    """To a share of each tensor's largest value."""
    assert [y.requires_grad for y in found["outputs"]] == [
        y.requires_grad for y in exact["outputs"]
    ]
    assert_close(found["outputs"], exact["outputs"], rtol=0, atol=torch.inf, check_stride=True)
    flat = torch.utils._pytree.tree_leaves_with_path
    for (path, ours), (_, theirs) in zip(flat(found), flat(exact), strict=True):
        bound = tolerance * max(1, theirs.abs().max().item())
        assert_close(
            ours, theirs, rtol=0, atol=bound, msg=lambda text, path=path: f"{path}: {text}"
        )


def fused(model, *batches, tolerance=2e-5, convert=False, backend=None, **options):
    """Checks the compiled model on each batch of inputs, and lists what it fused."""
    torch.compiler.reset()
    backend = backend or Traced()
    twin = copy.deepcopy(model)
    twin = pynorm.torch.convert(twin) if convert else twin
    function = torch.compile(twin, backend=backend, fullgraph=True, **options)
    for inputs in batches:
        assert_same(step(function, twin, inputs), step(model, model, inputs), tolerance)
    if isinstance(backend, Traced):
        taken = [each for each in backend.fusions if each.reason is None]
        assert backend.code.count("torch.ops.pynorm.") == len(taken)
    return [
        " + ".join([each.kind, *each.absorbed]) if each.reason is None else f"left: {each.reason}"
        for each in backend.fusions
    ]
