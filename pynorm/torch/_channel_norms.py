"""Group, instance and batch norm as functions with autograd."""

import math
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, contiguous_format, preserve_format

from pynorm._binding._results import Activation
from pynorm.torch._checks import as_dtype
from pynorm.torch._composite import compose
from pynorm.torch._conventions import batch_norm_format, result_dtype, suggested_format
from pynorm.torch._dispatch import run
from pynorm.torch._norm import Norm
from pynorm.torch._route import forward_route


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    activation: Activation = None,
    negative_slope: float = 0.01,
    weight_offset: float = 0.0,
    skip: Tensor | None = None,
    dtype: Any = None,
) -> Tensor:
    """activation((input - mean) / sqrt(var + eps) * weight + bias + skip), per sample and group.

    As `torch.nn.functional.group_norm`, with the keywords of `pynorm.group_norm`, which are fused
    into both passes. A weight or bias of shape (N, C, 1, 1) modulates each sample.

    >>> import torch
    >>> from pynorm.torch.functional import group_norm
    >>> group_norm(torch.tensor([[1.0, 3.0, 9.0, 5.0]]), 2, eps=0, activation="relu")
    tensor([[0., 1., 1., 0.]])
    """
    route = forward_route(input, weight, bias, skip)
    layout = suggested_format(input) if route else preserve_format
    dtype = result_dtype("group_norm", input, dtype)
    norm = Norm(
        "group",
        eps,
        (1,),
        layout,
        weight_offset=weight_offset,
        activation=activation,
        negative_slope=negative_slope,
        num_groups=num_groups,
        dtype=dtype,
    )
    is_usual = route and _are_per_channel(input, weight, bias) and input.numel() != num_groups
    if route and is_usual and (y := run(route, norm, input, weight, bias, skip=skip)) is not None:
        return y
    return _in_pytorch(norm, input, weight, bias, skip)


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    activation: Activation = None,
    negative_slope: float = 0.01,
    skip: Tensor | None = None,
    dtype: Any = None,
) -> Tensor:
    """activation((input - mean) / sqrt(var + eps) * weight + bias + skip), per channel.

    As `torch.nn.functional.batch_norm`: training uses the batch's statistics and moves the running
    ones towards them by `momentum`; otherwise the running ones are used.

    >>> import torch
    >>> from pynorm.torch.functional import batch_norm
    >>> mean, var = torch.zeros(1), torch.ones(1)
    >>> batch_norm(torch.tensor([[10.0], [30.0]]), mean, var, training=True).T, mean
    (tensor([[-1.0000,  1.0000]]), tensor([2.]))
    """
    route = forward_route(input, weight, bias, skip, running_mean, running_var)
    layout = batch_norm_format(input) if route else preserve_format
    dtype = None if dtype is None else as_dtype("dtype", dtype)
    step = momentum if training else 0.0
    norm = Norm(
        "batch",
        eps,
        (1,),
        layout,
        activation=activation,
        negative_slope=negative_slope,
        training=training,
        momentum=step,
        dtype=dtype,
    )
    if route and _is_usual_batch(input, running_mean, running_var, training, eps):
        y = run(
            route,
            norm,
            input,
            weight,
            bias,
            skip=skip,
            running_mean=running_mean,
            running_var=running_var,
        )
        if y is not None:
            return y
    return _in_pytorch(norm, input, weight, bias, skip, running_mean, running_var)


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    activation: Activation = None,
    negative_slope: float = 0.01,
    weight_offset: float = 0.0,
    skip: Tensor | None = None,
    dtype: Any = None,
) -> Tensor:
    """activation((input - mean) / sqrt(var + eps) * weight + bias + skip), per sample and channel.

    As `torch.nn.functional.instance_norm`: the running statistics move towards the samples'
    average, and are used in place of the input's if `use_input_stats` is False.

    >>> import torch
    >>> from pynorm.torch.functional import instance_norm
    >>> instance_norm(torch.tensor([[[1.0, 3.0], [9.0, 5.0]]]), eps=0)[0]
    tensor([[-1.,  1.],
            [ 1., -1.]])
    """
    route = forward_route(input, weight, bias, skip, running_mean, running_var)
    dtype = None if dtype is None else as_dtype("dtype", dtype)
    norm = Norm(
        "instance",
        eps,
        (1,),
        contiguous_format,
        weight_offset=weight_offset,
        activation=activation,
        negative_slope=negative_slope,
        training=use_input_stats,
        momentum=momentum,
        dtype=dtype,
    )
    y = None
    if route and _are_per_channel(input, weight, bias):
        if use_input_stats and math.prod(input.shape[2:]) == 1:
            pass  # which PyTorch refuses
        elif use_input_stats and (
            (running_mean is None and running_var is None) or input.numel() == 0
        ):
            y = run(route, norm, input, weight, bias, skip=skip)
        elif running_mean is not None and running_var is not None:
            y = _as_batch_norm(route, norm, input, weight, bias, skip, running_mean, running_var)
    if y is not None:
        return y
    return _in_pytorch(norm, input, weight, bias, skip, running_mean, running_var)


def _in_pytorch(
    norm: Norm,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    skip: Tensor | None,
    *running: Tensor | None,
) -> Tensor:
    def function(x: Tensor, weight: Tensor | None, bias: Tensor | None, *running: Any) -> Tensor:
        if norm.kind == "group":
            return F.group_norm(x, norm.num_groups, weight, bias, norm.eps)
        theirs = F.batch_norm if norm.kind == "batch" else F.instance_norm
        mean, var = running
        return theirs(x, mean, var, weight, bias, norm.training, norm.momentum, norm.eps)

    return compose(function, norm, x, weight, bias, *running, skip=skip)


def _are_per_channel(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> bool:
    """Or may broadcast. The kernels would also take a value per group, which PyTorch refuses."""
    shape = x.shape
    if len(shape) < 2:
        return False
    channels = (shape[1],)
    return (weight is None or weight.shape == channels or weight.dim() > 1) and (
        bias is None or bias.shape == channels or bias.dim() > 1
    )


def _is_usual_batch(
    x: Tensor, running_mean: Tensor | None, running_var: Tensor | None, training: bool, eps: float
) -> bool:
    """False where PyTorch is stricter than the kernels, so that it can raise its errors."""
    if running_mean is None or running_var is None:
        if running_mean is not running_var or not training:
            return False
    elif running_mean.requires_grad or running_var.requires_grad:
        return False
    return x.dim() >= 2 and (not training or (eps > 0 and x.numel() != x.shape[1]))


def _as_batch_norm(
    route: ModuleType,
    norm: Norm,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    skip: Tensor | None,
    running_mean: Tensor,
    running_var: Tensor,
) -> Tensor | None:
    """An instance norm with running statistics, which the kernels have in batch norm alone."""
    if not running_mean.shape == running_var.shape == (x.shape[1],):
        return None
    if not norm.training:
        if not _is_usual_batch(x, running_mean, running_var, False, norm.eps):
            return None
        norm = norm._replace(kind="batch", momentum=0.0)
        return run(
            route,
            norm,
            x,
            weight,
            bias,
            skip=skip,
            running_mean=running_mean,
            running_var=running_var,
        )
    if (
        norm.broadcasts(weight)
        or norm.broadcasts(bias)
        or (skip is not None and skip.shape != x.shape)
    ):
        return None
    # One sample that has every sample's channels.
    norm, shape = norm._replace(kind="batch"), x.shape[:2]
    weight, bias = (
        None if each is None else each.expand(shape).flatten() for each in (weight, bias)
    )
    with torch.no_grad():
        moved = torch.stack([running_mean.expand(shape), running_var.expand(shape)]).double()
    sample = x.reshape(1, shape[0] * shape[1], -1)
    skip = None if skip is None else skip.reshape(sample.shape)
    means, variances = moved.flatten(1)
    y = run(route, norm, sample, weight, bias, skip=skip, running_mean=means, running_var=variances)
    if y is None:
        return None
    with torch.no_grad():
        mean, var = moved.mean(1)
        running_mean.copy_(mean)
        running_var.copy_(var)
    return y.view(x.shape)
