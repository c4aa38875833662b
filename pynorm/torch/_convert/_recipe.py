"""What a look-alike computes for one sort of call, as a call of our kernels."""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import _StopRecomputationError

from pynorm.torch import _formula
from pynorm.torch._conventions import batch_norm_format, suggested_format
from pynorm.torch._dispatch import run
from pynorm.torch._norm import Norm
from pynorm.torch._route import forward_route

# An input's shape, with None for each length that may be anything.
Lengths: TypeAlias = tuple[int | None, ...]
# Of the result: as the input, contiguous, as PyTorch's channel norms, or with the axis last.
LAYOUTS = ("input", "contiguous", "channel norm", "innermost")


class Recipe(NamedTuple):
    """The strings that are not layouts name attributes of the layer."""

    norm: Norm
    lengths: Lengths
    eps: str | float = 1e-5
    weight: str | None = None
    bias: str | None = None
    running_mean: str | None = None
    running_var: str | None = None
    momentum: str | None = None  # None for a plain average of all batches
    counter: str | None = None  # of the batches
    parameter_shape: tuple[int, ...] = ()  # as the kernels take the weight and the bias
    split: tuple[int, int] | None = None  # an axis, and the number of groups that it is cut into
    layout: str = "input"
    tail: tuple[str, ...] = ()  # sublayers that the result passes through, in this order

    def fits(self, x: Tensor) -> bool:
        """Given that x has the right number of axes."""
        shape = x.shape
        for axis, length in enumerate(self.lengths):  # a generator is slower
            if length is not None and shape[axis] != length:
                return False
        return True

    def uses_the_batch(self) -> bool:
        return self.norm.kind == "batch" and self.norm.training

    def describe(self, layer: nn.Module) -> str:
        """As a call of one of pynorm's functions."""
        norm = self.norm
        name = {"l2": "l2_normalize"}.get(norm.kind, f"{norm.kind}_norm")
        options = [f"eps={self.eps_of(layer):g}"]
        if norm.kind == "group":
            options.insert(0, f"num_groups={norm.num_groups}")
        elif norm.kind != "batch" and tuple(norm.axes) != (-1,):
            axes = [axis % (len(self.lengths) + bool(self.split)) for axis in norm.axes]
            options.append(f"axis={axes[0] if len(axes) == 1 else tuple(axes)}")
        if norm.weight_offset:
            options.append(f"weight_offset={norm.weight_offset:g}")
        if activation := norm.activation or norm.gate_activation:
            options.append(f"activation={activation!r}")
        if norm.gate_first:
            options.append("gate_first=True")
        call = f"{'gated_' if norm.gate_activation else ''}{name}({', '.join(options)})"
        if self.split:
            call += f" in {self.split[1]} groups"
        return call + "".join(f", then its {name}" for name in self.tail)

    def eps_of(self, layer: nn.Module) -> Any:
        return getattr(layer, self.eps) if isinstance(self.eps, str) else self.eps


def compute(
    recipe: Recipe,
    layer: nn.Module,
    tensors: Mapping[str | None, Any],
    x: Tensor,
    gate: Tensor | None,
    activation: str | None = None,
    process_group: str | None = None,
) -> Tensor | None:
    """The result before the recipe's tail, or None if this is no call for the kernels."""
    norm, shape = recipe.norm, recipe.parameter_shape
    weight, bias = tensors.get(recipe.weight), tensors.get(recipe.bias)
    # As new tuples, since PyTorch 2.11 cannot trace a comparison with a recipe's.
    if weight is not None and tuple(weight.shape) != tuple(shape):
        weight = weight.reshape(shape)
    if bias is not None and tuple(bias.shape) != tuple(shape):
        bias = bias.reshape(shape)
    eps, layout = recipe.eps_of(layer), _memory_format(recipe, x)
    # _replace would take a sixth of a small call.
    fused = activation or norm.activation
    norm = Norm(norm.kind, eps, norm.axes, layout, norm.weight_offset, fused, *norm[6:])
    if norm.kind == "batch":
        return _batch_norm(recipe, norm, layer, tensors, x, weight, bias, process_group)

    if recipe.split:
        axis, groups = recipe.split
        x = x.unflatten(axis, (groups, -1))
        gate = None if gate is None else gate.unflatten(axis, (groups, -1))
        y = _run(norm, x, weight, bias, gate=gate)
        return None if y is None else y.flatten(axis, axis + 1)
    if recipe.layout == "innermost":
        axis = norm.axes[0]
        gate = None if gate is None else gate.movedim(axis, -1)
        y = _run(norm._replace(axes=(-1,)), x.movedim(axis, -1), weight, bias, gate=gate)
        return None if y is None else y.movedim(-1, axis)
    return _run(norm, x, weight, bias, gate=gate)


def _memory_format(recipe: Recipe, x: Tensor) -> torch.memory_format:
    if recipe.layout == "input":
        return torch.preserve_format
    if recipe.layout == "channel norm":
        return batch_norm_format(x) if recipe.norm.kind == "batch" else suggested_format(x)
    return torch.contiguous_format


def _run(
    norm: Norm, x: Tensor, *parameters: Tensor | None, **operands: Tensor | None
) -> Tensor | None:
    route = forward_route(x, *parameters, *operands.values())
    y = None if route is None else run(route, norm, x, *parameters, **operands)
    if y is None and norm.process_group is not None:  # the layer's own forward knows no ranks
        return run(_formula, norm, x, *parameters, **operands)
    return y


def _batch_norm(
    recipe: Recipe,
    norm: Norm,
    layer: nn.Module,
    tensors: Mapping[str | None, Any],
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    process_group: str | None,
) -> Tensor | None:
    mean, var = tensors.get(recipe.running_mean), tensors.get(recipe.running_var)
    if mean is not None and var is not None:
        if mean.requires_grad or var.requires_grad:
            return None
        if mean.dim() != 1:
            mean, var = mean.view(-1), var.view(-1)
    if not norm.training:
        return _run(norm, x, weight, bias, running_mean=mean, running_var=var)
    if process_group is None and x.numel() == x.shape[1]:  # which PyTorch refuses
        return None

    counter, momentum = tensors.get(recipe.counter), 0.0
    if recipe.momentum is not None:
        momentum = getattr(layer, recipe.momentum)
    elif mean is not None and counter is not None:
        momentum = 1 / float(counter + 1)
    norm = norm._replace(momentum=momentum, process_group=process_group)
    if counter is None:
        return _run(norm, x, weight, bias, running_mean=mean, running_var=var)
    try:
        y = _run(norm, x, weight, bias, running_mean=mean, running_var=var)
    except _StopRecomputationError:  # how checkpointing leaves a layer once it has run again
        counter.add_(1)
        raise
    if y is not None:
        counter.add_(1)
    return y
