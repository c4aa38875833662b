"""The route in PyTorch's elementary operations, within the kernels' bounds of accuracy.

A compiler fuses it with its neighbours, and autograd differentiates it to any order. It saves what
the kernels save and sends what they send, so passes and ranks may mix the two. Sums are float64.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pynorm._core import CENTRED
from pynorm.torch import _private
from pynorm.torch._norm import CHANNEL_KINDS, Norm, Operands
from pynorm.torch._ranks import as_sum_over_ranks, gather
from pynorm.torch._routes import _stages
from pynorm.torch._routes._stages import affine, after_affine, along, widened
from pynorm.torch._tensors import expect_memory


def forward(norm: Norm, x: Tensor, weight: Any, bias: Any, operands: Operands) -> Any:
    """As the kernels'."""
    totals = []
    if (residual := operands.get("residual")) is not None:
        total = _stages.added(x, residual, norm.total_dtype)
        totals = [full_result(norm, x, norm.total_dtype).copy_(total)]
    wide = _stages.before_statistics(norm, totals[0] if totals else x, operands)
    mean, rstd = _statistics(norm, wide, operands.get("running_mean"), operands.get("running_var"))
    standard = ungrouped(norm, standardized(norm, grouped(norm, wide)[0], mean, rstd))
    y = after_affine(norm, affine(norm, standard, weight, bias), operands)
    if norm.quantizes:
        q, scales = _stages.quantized(norm, y, operands.get("fixed_scale"))
        return q, *totals, scales
    stats = rstd if mean is None else torch.stack([mean, rstd])
    return full_result(norm, x, norm.dtype).copy_(y), *totals, stats.flatten()


def bare_norm(norm: Norm, x: Tensor, running_mean: Any, running_var: Any) -> Tensor:
    """x̂, for torch.func and forward mode to differentiate. It moves no running statistics."""
    running = (None, None) if norm.training else (running_mean, running_var)
    mean, rstd = _statistics(norm, x.detach(), *running)
    values, axes = grouped(norm, x)
    standard = standardized(norm, values, mean, rstd)
    if norm.training:
        count = at_least_one(divisor(norm, values, axes))
        standard = following_x(norm, standard, rstd, axes, count)[0]
    return ungrouped(norm, standard)


def full_result(norm: Norm, model: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Empty, with the strides that the kernels give."""
    return torch.empty_like(model, dtype=dtype, memory_format=norm.memory_format)


def move_running(running: Any, batch: Tensor, momentum: float, is_known: Any = True) -> None:
    moved = (1 - momentum) * running.double() + momentum * batch
    moved = moved if is_known is True else torch.where(is_known, moved, running)
    running.data.copy_(moved)  # as PyTorch's batch norm, which leaves the version counter alone


def backward(norm: Norm, *arguments: Any) -> dict[str, Tensor]:
    """As the kernels', with a graph of its own if grad mode is on."""
    dy, stats, x, weight, bias, operands, needs, copy_dtype = arguments
    expect_memory(x=x, weight=weight, bias=bias, **operands)
    with _private.without_subclasses():  # as in PyTorch's own nodes, gradients keep no such type
        wide, dy = _stages.before_statistics(norm, x, operands), widened(dy)
        standard, dz, terms, dwide = _adjoints(norm, dy, stats, wide, weight, bias, operands)
        found = {}
        if "dx" in needs:
            dx = dwide * _stages.gate(norm, operands) if norm.gate_first else dwide
            dx = dx if (dtotal := operands.get("dtotal")) is None else dx + dtotal
            found = {"dx": dx.to(x.dtype)} | ({"dx_copy": dx.to(copy_dtype)} if copy_dtype else {})
        if "dweight" in needs and weight is not None:
            found["dweight"] = sum_to(weight, norm.axes, terms[1])
        if "dbias" in needs and bias is not None:
            found["dbias"] = sum_to(bias, norm.axes, terms[0])
        if "dskip" in needs and (skip := operands.get("skip")) is not None:
            found["dskip"] = dz.to(skip.dtype)
        if "dgate" in needs and (gate := operands.get("gate")) is not None:
            dfactor = x * dwide if norm.gate_first else dy * affine(norm, standard, weight, None)
            slope = _stages.GATES[str(norm.gate_activation)][1](widened(gate))
            found["dgate"] = (dfactor * slope).to(gate.dtype)
        return found


def grouped(norm: Norm, x: Tensor) -> tuple[Tensor, list[int]]:
    """A view of x with the values of each statistic on whole axes, and those axes."""
    if norm.kind == "group":
        x = x.reshape(x.shape[0], norm.num_groups, x.shape[1] // norm.num_groups, *x.shape[2:])
    if norm.kind in CHANNEL_KINDS:
        return x, [0] * (norm.kind == "batch") + list(range(2, x.dim()))
    return x, [axis % x.dim() for axis in norm.axes]


def ungrouped(norm: Norm, values: Tensor) -> Tensor:
    if norm.kind != "group":
        return values
    return values.reshape(values.shape[0], values.shape[1] * values.shape[2], *values.shape[3:])


def _sum(terms: Tensor, axes: list[int]) -> Tensor:
    return terms.sum(axes, keepdim=True, dtype=torch.float64) if axes else terms.double()


def sum_to(parameter: Tensor, axes: Sequence[int], terms: Tensor) -> Tensor:
    shape = [1] * terms.dim() + list(along(parameter, axes, terms).shape)
    summed = [axis for axis in range(-terms.dim(), 0) if shape[axis] == 1]
    return _sum(terms, summed).reshape(parameter.shape).to(parameter.dtype)


def _statistics(norm: Norm, x: Tensor, running_mean: Any, running_var: Any) -> tuple[Any, Tensor]:
    """The mean, if any, and rstd. They broadcast against what `grouped` gives."""
    mean: Any
    if not norm.training:
        mean, var = (along(each.double(), [1], x) for each in (running_mean, running_var))
        return mean, torch.rsqrt(var + norm.eps)
    values, axes = grouped(norm, x.double())
    count: Any = math.prod([values.shape[axis] for axis in axes])
    if norm.kind not in CENTRED:
        mean, squares = None, _sum(values.square(), axes)
    else:
        if x.dtype is torch.float32 and type(count) is int and 0 < count <= 1 << 16:
            # float64 has the bits to spare for a sum around any one of so few values.
            centre = values[tuple(slice(1 if a in axes else None) for a in range(values.dim()))]
        else:
            centre = _sum(values, axes) / at_least_one(count)
        values = values - centre
        rest = _sum(values, axes) / at_least_one(count)
        mean, squares = centre + rest, _sum(values.square(), axes) - rest.square() * count
    if norm.kind == "l2":
        return None, 1 / squares.sqrt().clamp_min(norm.eps)
    if norm.process_group is not None:
        count, mean, squares = merged(_exchange(norm, count, mean, squares, is_backward=False))
        if running_var is not None and count.item() == 1:
            raise ValueError("the ranks hold one value per channel in all, which has no variance")
    if running_mean is not None and running_var is not None:
        is_known = norm.process_group is None or count.flatten() > 0
        move_running(running_mean, mean.flatten(), norm.momentum, is_known)
        move_running(running_var, (squares / (count - 1)).flatten(), norm.momentum, is_known)
    count = count.clamp_min(1) if isinstance(count, Tensor) else count
    return mean, torch.rsqrt(squares / count + norm.eps)


def _exchange(norm: Norm, count: int, first: Any, second: Tensor, is_backward: bool) -> Any:
    """Each rank's count and two values per channel, as the kernels send them."""
    message = torch.cat([first.new_full([1], count), first.flatten(), second.flatten()])
    everyone = gather(message, str(norm.process_group), is_backward)
    return [(row[0], *row[1:].view(2, *first.shape)) for row in everyone]


def merged(ranks: list[tuple[Tensor, Tensor, Tensor]]) -> tuple[Tensor, Tensor, Tensor]:
    """The count, mean and sum of squared deviations, merged as the kernels merge them."""
    (count, mean, squares), *others = ranks
    for other_count, other_mean, other_squares in others:
        share, delta = other_count / (count + other_count).clamp_min(1), other_mean - mean
        squares = squares + other_squares + (delta * share) * (delta * count)
        count, mean = count + other_count, mean + delta * share
    return count, mean, squares


def _coefficients(norm: Norm, mean: Tensor | None, rstd: Tensor, dtype: torch.dtype) -> Any:
    """rstd as a power of two, which keeps all steps in float32's range, and the other factor.

    Then the scaled mean in two parts, so that the first difference is exact or nearly so. They are
    stacked, or a compiler would compute them again for each value.
    """
    if mean is not None and norm.eps > 2.0**-200:  # a constant, and so one array less to read
        return 0.25, *torch.stack(_scaled(mean, rstd, 0.25, dtype))
    power = torch.where(rstd < 2.0**-100, 2.0**-64, torch.where(rstd > 2.0**100, 2.0**64, 0.25))
    return torch.stack([power.to(dtype), *_scaled(mean, rstd, power, dtype)]).unbind()


def _scaled(mean: Tensor | None, rstd: Tensor, power: Any, dtype: torch.dtype) -> list[Tensor]:
    if mean is None:
        return [(rstd / power).to(dtype)]
    centre = (mean * power).to(dtype)
    return [(rstd / power).to(dtype), centre, (mean * power - centre).to(dtype)]


def _standardized(values: Tensor, power: Tensor, factor: Tensor, *centre: Tensor) -> Tensor:
    return ((values * power - centre[0]).sub_(centre[1]) if centre else values * power).mul_(factor)


def standardized(norm: Norm, values: Tensor, mean: Tensor | None, rstd: Tensor) -> Tensor:
    """x̂, from statistics that broadcast against the values."""
    return _standardized(values, *_coefficients(norm, mean, rstd, values.dtype))


def unpacked(norm: Norm, stats: Tensor, values: Tensor, axes: list[int]) -> tuple[Any, Tensor]:
    """The saved mean, if any, and rstd, as `_statistics` gives them."""
    shape = [1 if axis in axes else length for axis, length in enumerate(values.shape)]
    *means, rstd = stats.reshape(1 + (norm.kind in CENTRED), *shape)
    return means[0] if means else None, rstd


def divisor(norm: Norm, values: Tensor, axes: list[int]) -> Any:
    """Of a statistic's sums on this rank."""
    return 1 if norm.kind == "l2" else math.prod([values.shape[axis] for axis in axes])


def at_least_one(count: Any) -> Any:
    """Adds no guard. PyTorch 2.11 cannot trace sym_max of plain integers."""
    return max(count, 1) if type(count) is int else torch.sym_max(count, 1)


def varies(norm: Norm, rstd: Tensor) -> Any:
    """Whether rstd depends on x. It does not where an L2 norm is clamped."""
    return rstd * norm.eps < 1 - 1e-15 if norm.kind == "l2" else 1


def following_x(
    norm: Norm, standard: Tensor, rstd: Tensor, axes: list[int], count: Any
) -> tuple[Tensor, Tensor]:
    """From an x̂ with constant statistics, the same values as functions of every rank's x.

    Its mean is 0, and with the part that eps makes up its variance is 1. The second result is 1,
    with the derivatives of rstd over its value.
    """

    def mean(terms: Tensor, value: Tensor) -> Tensor:
        share = terms.sum(axes, keepdim=True) / count
        return as_sum_over_ranks(share, value, norm.process_group).to(terms.dtype)

    if norm.kind in CENTRED:
        standard = standard - mean(standard, torch.zeros_like(rstd))
    squares = standard.square() * varies(norm, rstd) if norm.kind == "l2" else standard.square()
    scale = mean(squares, torch.ones_like(rstd)).rsqrt()
    return standard * scale, scale


def _adjoints(
    norm: Norm, dy: Tensor, stats: Tensor, x: Tensor, weight: Any, bias: Any, operands: Operands
) -> tuple[Tensor, Tensor, list[Tensor], Tensor]:
    """x̂; dz, the gradient after the affine stage; the terms of dbias and dweight; and dx.

    With g = dz * weight, dx = rstd * (g - mean(g) - x̂ * mean(g * x̂)).
    """
    values, axes = grouped(norm, x)
    positions = range(2, x.dim()) if norm.kind in CHANNEL_KINDS else ()

    def at(standard: Tensor) -> tuple[Tensor, list[Tensor]]:
        standard = ungrouped(norm, standard)
        dz = after_affine(norm, dy, operands) if norm.gate_activation else dy  # which is linear
        if norm.activation is not None:
            z = _stages.with_skip(affine(norm, standard, weight, bias), operands)
            dz = _stages.ACTIVATIONS[norm.activation][1](dy, z, norm.negative_slope)
        # One pass over a channel's positions serves its parameters and its statistics.
        return dz, [_sum(e, list(positions)) if positions else e for e in (dz, dz * standard)]

    def weighted(terms: Tensor) -> Tensor:
        return grouped(norm, affine(norm, terms, weight, None))[0]

    mean, rstd = unpacked(norm, stats, values, axes)
    power, factor, *centre = _coefficients(norm, mean, rstd, x.dtype)
    standard = _standardized(values, power, factor, *centre)
    dz, terms = at(standard)
    if not norm.training:
        return standard, dz, terms, weighted(dz) * factor * power

    count: Any = divisor(norm, values, axes)
    with torch.no_grad():
        sums: Any = [_sum(weighted(each), axes) for each in terms]
    if norm.process_group is None:
        count = at_least_one(count)
    else:  # g holds the weight, in which the ranks may differ
        count, *sums = map(sum, zip(*_exchange(norm, count, sums[0], sums[1], True), strict=True))
        count = count.clamp_min(1)
    # Inductor would divide again for each value.
    averages = [each * (1 / count) if type(count) is int else each / count for each in sums]
    if _private.is_differentiated():
        standard, scale = following_x(norm, standard, rstd, axes, count)
        factor = factor * scale
        dz, terms = at(standard)
        known, averages = averages, [_sum(weighted(each), axes) / count for each in terms]
        if (name := norm.process_group) is not None:
            averages = [as_sum_over_ranks(a, b, name) for a, b in zip(averages, known, strict=True)]
    mean_g, mean_gx = averages[0].to(x.dtype), (averages[1] * varies(norm, rstd)).to(x.dtype)
    g = weighted(dz) if mean is None else weighted(dz) - mean_g
    dx = (g - standard * mean_gx) * factor * power
    return ungrouped(norm, standard), dz, terms, ungrouped(norm, dx)
