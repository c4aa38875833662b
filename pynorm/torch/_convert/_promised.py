"""What a registered class is vouched to compute, in PyTorch's operations.

It is traced as any forward is, and so is written in what the sandbox allows.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def as_forward(promise: tuple[Any, ...], *names: str) -> Callable[..., Tensor]:
    """`names` are those of the original's first two arguments."""

    def forward(layer: Any, *arguments: Any, **keywords: Any) -> Tensor:
        rest = [keywords.pop(name) for name in names[len(arguments) :] if name in keywords]
        tensors = [each for each in (*arguments, *rest) if each is not None]
        assert not keywords and len(tensors) == 1 + (promise[0] == "gated_rms_norm")
        return _promised(layer, promise, *tensors).to(tensors[0].dtype)

    return forward


def _promised(layer: Any, promise: Any, x: Tensor, gate: Tensor | None = None) -> Tensor:
    operator, *names, eps, axis, num_groups, weight_offset, activation, gate_first = promise
    weight, bias = [name and getattr(layer, name) for name in names]
    eps = getattr(layer, eps) if isinstance(eps, str) else eps
    wide = torch.promote_types(x.dtype, torch.float32)
    y, factor = x.to(wide), None
    if gate is not None:
        factor = _activated(gate.to(wide), activation or "silu")
        y = y * factor if gate_first else y
    if operator == "batch_norm":
        y, axis = _batch_norm(layer, y, eps), 1
    elif operator == "group_norm":
        groups = getattr(layer, num_groups) if isinstance(num_groups, str) else num_groups
        y, axis = F.group_norm(y, groups, eps=eps), 1
    else:
        y = y - y.mean(axis, keepdim=True) if operator == "layer_norm" else y
        y = y * (y.square().mean(axis, keepdim=True) + eps).rsqrt()
    if weight is not None:
        weight = _along(weight, axis, x)
        y = y * (weight.to(wide) + weight_offset if weight_offset else weight)
    y = y if bias is None else y + _along(bias, axis, x)
    if factor is None:
        return _activated(y, activation)
    return y if gate_first else y * factor


def _along(parameter: Tensor, axis: int, x: Tensor) -> Tensor:
    sizes = [length for length in parameter.shape if length != 1]
    shape = (*sizes, *[1] * (x.dim() - 1 - axis % x.dim()))
    return parameter if parameter.shape == shape else parameter.reshape(shape)


def _activated(y: Tensor, activation: str | None) -> Tensor:
    if activation == "gelu_tanh":
        return F.gelu(y, approximate="tanh")
    if activation == "sigmoid":
        return y.sigmoid()
    return y if activation is None else getattr(F, activation)(y)


def _batch_norm(layer: Any, x: Tensor, eps: float) -> Tensor:
    """Under the names that `torch.nn` gives. A layer without a momentum is frozen."""
    mean, var = layer.running_mean, layer.running_var
    if mean is not None and not (layer.training and hasattr(layer, "momentum")):
        return F.batch_norm(x, mean, var, eps=eps)
    if mean is None or not getattr(layer, "track_running_stats", True):
        return F.batch_norm(x, None, None, training=True, eps=eps)
    momentum, counter = layer.momentum, getattr(layer, "num_batches_tracked", None)
    if counter is not None:
        counter.add_(1)
        momentum = 1 / float(counter) if momentum is None else momentum
    return F.batch_norm(x, mean, var, None, None, True, 0.0 if momentum is None else momentum, eps)
