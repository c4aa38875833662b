"""Group, instance and batch norm as functions with autograd."""

import math
from typing import Any

import torch
from torch import Tensor, preserve_format

from pynorm._binding._results import Activation, Stats
from pynorm.torch._functional._general import run_general
from pynorm.torch._norm import Norm
from pynorm.torch._routes._around import laid_out
from pynorm.torch._routes._checks import as_dtype
from pynorm.torch._routes._choice import forward_route
from pynorm.torch._routes._conventions import batch_norm_format, result_dtype, suggested_format
from pynorm.torch._routes._general import write_running
from pynorm.torch._routes._run import run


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
    where: Tensor | None = None,
    segments: Tensor | None = None,
    stats: Stats | None = None,
    dtype: Any = None,
) -> Tensor:
    """activation((input - mean) / sqrt(var + eps) * weight + bias + skip), per sample and group.

    As `torch.nn.functional.group_norm`, with the keywords of `pynorm.group_norm`, which are fused
    into both passes. A weight or bias of shape (N, C, 1, 1) modulates each sample. `where` leaves
    values out, `segments` cuts a (total, C) input into samples, and `stats` are used as constants.

    >>> import torch
    >>> from pynorm.torch.functional import group_norm
    >>> group_norm(torch.tensor([[1.0, 3.0, 9.0, 5.0]]), 2, eps=0, activation="relu")
    tensor([[0., 1., 1., 0.]])
    """
    options = num_groups, eps, weight_offset, activation, negative_slope, dtype
    if where is None and segments is None and stats is None:
        return by_groups(input, weight, bias, skip, options)
    return by_groups(input, weight, bias, skip, options, (where, segments, stats))


def by_groups(
    input: Tensor, weight: Any, bias: Any, skip: Any, options: Any, controls: Any = None
) -> Tensor:
    num_groups, eps, weight_offset, activation, slope, dtype = options
    route = forward_route(input, weight, bias, skip)
    layout = suggested_format(input) if route else preserve_format
    dtype = result_dtype("group_norm", input, dtype)
    norm = Norm("group", eps, (1,), layout, weight_offset, activation, slope, dtype, num_groups)
    if controls is not None:
        return run_general(norm, input, weight, bias, {"skip": skip}, controls)
    return run(route, norm, input, weight, bias, {} if skip is None else {"skip": skip})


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
    where: Tensor | None = None,
    stats: Stats | None = None,
    dtype: Any = None,
) -> Tensor:
    """activation((input - mean) / sqrt(var + eps) * weight + bias + skip), per channel.

    As `torch.nn.functional.batch_norm`: training uses the batch's statistics and moves the running
    ones towards them by `momentum`; otherwise the running ones are used, or `stats`. Only the
    values `where` a mask is true count.

    >>> import torch
    >>> from pynorm.torch.functional import batch_norm
    >>> mean, var = torch.zeros(1), torch.ones(1)
    >>> batch_norm(torch.tensor([[10.0], [30.0]]), mean, var, training=True).T, mean
    (tensor([[-1.0000,  1.0000]]), tensor([2.]))
    """
    route = forward_route(input, weight, bias, skip, running_mean, running_var)
    layout = batch_norm_format(input) if route else preserve_format
    options = 0.0, activation, negative_slope, None if dtype is None else as_dtype("dtype", dtype)
    norm = Norm("batch", eps, (1,), layout, *options, 1, training, momentum if training else 0.0)
    operands = {"skip": skip, "running_mean": running_mean, "running_var": running_var}
    if where is not None or stats is not None:
        return run_general(norm, input, weight, bias, operands, (where, None, stats))
    return run(route, norm, input, weight, bias, operands)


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
    where: Tensor | None = None,
    segments: Tensor | None = None,
    stats: Stats | None = None,
    dtype: Any = None,
) -> Tensor:
    """activation((input - mean) / sqrt(var + eps) * weight + bias + skip), per sample and channel.

    As `torch.nn.functional.instance_norm`: the running statistics move towards the samples'
    average, and are used in place of the input's if `use_input_stats` is False. Unlike PyTorch's,
    it keeps channels last. `where`, `segments` and `stats` are as in `group_norm`.

    >>> import torch
    >>> from pynorm.torch.functional import instance_norm
    >>> instance_norm(torch.tensor([[[1.0, 3.0], [9.0, 5.0]]]), eps=0)[0]
    tensor([[-1.,  1.],
            [ 1., -1.]])
    """
    route = forward_route(input, weight, bias, skip, running_mean, running_var)
    dtype, slope = None if dtype is None else as_dtype("dtype", dtype), negative_slope
    route = route if 0 <= momentum <= 1 else None
    layout = batch_norm_format(input) if route else torch.contiguous_format
    norm = Norm("instance", eps, (1,), layout, weight_offset, activation, slope, dtype)
    if where is not None or segments is not None or stats is not None:
        norm = norm._replace(training=use_input_stats, momentum=momentum)
        operands = {"skip": skip, "running_mean": running_mean, "running_var": running_var}
        return run_general(norm, input, weight, bias, operands, (where, segments, stats))
    if route and use_input_stats and (running_mean is running_var is None or input.numel() == 0):
        return run(route, norm, input, weight, bias, {} if skip is None else {"skip": skip})
    norm = norm._replace(training=use_input_stats, momentum=momentum)
    operands = {"skip": skip, "running_mean": running_mean, "running_var": running_var}
    if not (route and _is_a_batch_norm(norm, input, weight, bias, operands)):
        return run(None, norm, input, weight, bias, operands)
    if use_input_stats:
        return _tracked(route, norm._replace(kind="batch"), input, weight, bias, operands)
    return run(route, norm._replace(kind="batch", momentum=0.0), input, weight, bias, operands)


def _is_a_batch_norm(norm: Norm, x: Tensor, weight: Any, bias: Any, operands: Any) -> bool:
    """The kernels have running statistics in batch norm alone."""
    skip, mean, var = operands.values()
    plain = [each for each in (weight, bias, mean, var) if each is not None]
    if x.dim() < 3 or mean is None or var is None or any(e.shape != (x.shape[1],) for e in plain):
        return False
    is_shaped = skip is None or skip.shape == x.shape
    return is_shaped and norm.eps > 0 and not (norm.training and math.prod(x.shape[2:]) == 1)


def _tracked(route: Any, norm: Norm, x: Tensor, weight: Any, bias: Any, operands: Any) -> Tensor:
    """A batch norm of one sample that has every sample's channels."""
    (skip, *running), shape = operands.values(), x.shape[:2]
    weight, bias = (e if e is None else e.expand(shape).flatten() for e in (weight, bias))
    with torch.no_grad():
        moved = torch.stack([each.expand(shape) for each in running]).double()
    sample = x.reshape(1, shape[0] * shape[1], -1)
    skip = None if skip is None else skip.reshape(sample.shape)
    operands = dict(zip(operands, (skip, *moved.flatten(1)), strict=True))
    flat = norm._replace(memory_format=torch.contiguous_format)
    y = run(route, flat, sample, weight, bias, operands)
    with torch.no_grad():
        for each, average in zip(running, moved.mean(1), strict=True):
            write_running(each, average)
    return laid_out(y.view(x.shape), x, norm.memory_format)
