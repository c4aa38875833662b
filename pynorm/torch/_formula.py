"""The route in PyTorch's elementary operations, which differentiate to any order.

It saves what the kernels save and sends what they send, so passes and ranks may mix the two.
"""

import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from pynorm._core import CENTRED
from pynorm.torch._norm import Norm, Operands
from pynorm.torch._ranks import as_sum_over_ranks, gather
from pynorm.torch._tensors import expect_memory

_Function = Callable[[Tensor], Tensor]
_Activation = Callable[[Tensor, float], Tensor]  # which takes a negative slope


def _gelu(approximate: str) -> tuple[_Activation, _Activation]:
    return (
        lambda z, _: F.gelu(z, approximate=approximate),
        lambda z, _: torch.ops.aten.gelu_backward(torch.ones_like(z), z, approximate=approximate),
    )


def _silu_slope(z: Tensor) -> Tensor:
    return z.sigmoid() * (1 + z * (1 - z.sigmoid()))


# Each activation, and its slope.
ACTIVATIONS: dict[str, tuple[_Activation, _Activation]] = {
    "relu": (lambda z, _: torch.relu(z), lambda z, _: z > 0),
    "silu": (lambda z, _: F.silu(z), lambda z, _: _silu_slope(z)),
    "gelu": _gelu("none"),
    "gelu_tanh": _gelu("tanh"),
    "leaky_relu": (F.leaky_relu, lambda z, slope: torch.full_like(z, slope).masked_fill(z > 0, 1)),
}
GATES: dict[str, tuple[_Function, _Function]] = {
    "silu": (F.silu, _silu_slope),
    "sigmoid": (torch.sigmoid, lambda z: z.sigmoid() * (1 - z.sigmoid())),
}


def activate(y: Tensor, activation: str | None, negative_slope: float = 0.01) -> Tensor:
    return y if activation is None else ACTIVATIONS[activation][0](y, negative_slope)


def widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def move_running(running: Tensor, batch: Tensor, momentum: float, is_known: Tensor) -> None:
    moved = (1 - momentum) * running.double() + momentum * batch
    # PyTorch's batch norm leaves the version counter alone. A compiler must see the write.
    is_eager = isinstance(running, Tensor) and not torch.compiler.is_compiling()
    target = running.data if is_eager else running
    target.copy_(torch.where(is_known, moved, running))


def before_statistics(norm: Norm, x: Tensor, operands: Operands) -> Tensor:
    """What is normalized, in float32 or wider."""
    return widened(x) * _gate(norm, operands) if norm.gate_first else widened(x)


def affine(norm: Norm, standard: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    if weight is not None:
        scale = widened(_along(weight, norm.axes, standard))
        standard = standard * (scale + norm.weight_offset if norm.weight_offset else scale)
    return standard if bias is None else standard + _along(bias, norm.axes, standard)


def after_affine(norm: Norm, y: Tensor, operands: Operands) -> Tensor:
    """The result before it is rounded."""
    if norm.gate_activation is not None:
        return y if norm.gate_first else y * _gate(norm, operands)
    return activate(_with_skip(y, operands), norm.activation, norm.negative_slope)


def forward(
    norm: Norm,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    operands: Operands,
) -> tuple[Tensor, Tensor]:
    """As the kernels', for a synchronized batch norm. PyTorch has functions for the others."""
    assert norm.process_group is not None
    running_mean, running_var = operands.get("running_mean"), operands.get("running_var")
    count, mean, m2 = _moments_over_ranks(x, norm.process_group)
    if running_mean is not None and running_var is not None:
        if count == 1:
            raise ValueError("the ranks hold one value per channel in all, which has no variance")
        move_running(running_mean, mean, norm.momentum, count > 0)
        move_running(running_var, m2 / (count - 1), norm.momentum, count > 0)
    stats = torch.cat([mean, torch.rsqrt(m2 / count.clamp_min(1) + norm.eps)])
    standard, _ = _standardized_by(stats, widened(x))
    y = after_affine(norm, affine(norm, standard, weight, bias), operands)
    return y.to(norm.dtype or x.dtype).contiguous(memory_format=norm.memory_format), stats


def backward(
    norm: Norm,
    dy: Tensor,
    stats: Tensor,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    operands: Operands,
    needs: Sequence[str],
    copy_dtype: torch.dtype | None,
) -> dict[str, Tensor]:
    """As the kernels', with a graph of its own if grad mode is on."""
    expect_memory(x=x, weight=weight, bias=bias, **operands)
    # As in PyTorch's own nodes, a subclass does not pass its type on to the gradients.
    with torch._C.DisableTorchFunctionSubclass():
        found = _backward(norm, dy, stats, x, weight, bias, operands, needs)
        if "dx" in found:
            dtotal = operands.get("dtotal")
            dx = found["dx"] if dtotal is None else found["dx"] + dtotal
            found["dx"] = dx.to(x.dtype)
            if copy_dtype is not None:
                found["dx_copy"] = dx.to(copy_dtype)
        return found


def _backward(
    norm: Norm,
    dy: Tensor,
    stats: Tensor,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    operands: Operands,
    needs: Sequence[str],
) -> dict[str, Tensor]:
    """The stages in reverse. dx is not yet rounded."""
    wide, dy = before_statistics(norm, x, operands), widened(dy)
    if norm.process_group is not None:
        standard, rstd, correction = _terms_over_ranks(
            norm, dy, stats, wide, weight, bias, operands
        )
    elif norm.training:
        standard, rstd = _standardized(norm, wide)
    else:
        standard, rstd = _standardized_by(stats, wide)
    dz = _to_affine(norm, dy, standard, weight, bias, operands)

    found = {}
    if "dx" in needs or ("dgate" in needs and norm.gate_first):
        g = affine(norm, dz, weight, None)
        if norm.process_group is not None:
            dnormalized = (g - correction) * rstd
        elif norm.training:
            dnormalized = _through_statistics(norm, g, wide, standard, rstd)
        else:
            dnormalized = g * rstd
    if "dx" in needs:
        found["dx"] = dnormalized * _gate(norm, operands) if norm.gate_first else dnormalized
    if "dweight" in needs and weight is not None:
        found["dweight"] = _sum_to(weight, norm.axes, dz * standard)
    if "dbias" in needs and bias is not None:
        found["dbias"] = _sum_to(bias, norm.axes, dz)
    if "dskip" in needs and (skip := operands.get("skip")) is not None:
        found["dskip"] = dz.to(skip.dtype)
    if "dgate" in needs and (gate := operands.get("gate")) is not None:
        assert norm.gate_activation is not None
        dfactor = x * dnormalized if norm.gate_first else dy * affine(norm, standard, weight, None)
        found["dgate"] = (dfactor * GATES[norm.gate_activation][1](widened(gate))).to(gate.dtype)
    return found


def _gate(norm: Norm, operands: Operands) -> Tensor:
    gate = operands["gate"]
    assert gate is not None and norm.gate_activation is not None
    return GATES[norm.gate_activation][0](widened(gate))


def _with_skip(z: Tensor, operands: Operands) -> Tensor:
    skip = operands.get("skip")
    return z if skip is None else z + skip


def _along(values: Tensor, axes: Sequence[int], x: Tensor) -> Tensor:
    """`values`, which run along `axes` unless they have more, shaped to broadcast against x."""
    kept = sorted(axis % x.dim() for axis in axes)
    if values.dim() > len(kept) or kept[0] == x.dim() - len(kept):
        return values
    return values.reshape([length if i in kept else 1 for i, length in enumerate(x.shape)])


def _sum_to(parameter: Tensor, axes: Sequence[int], terms: Tensor) -> Tensor:
    sums = terms.sum_to_size(_along(parameter, axes, terms).shape)
    return sums.reshape(parameter.shape).to(parameter.dtype)


def _to_affine(
    norm: Norm,
    dy: Tensor,
    standard: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    operands: Operands,
) -> Tensor:
    """The gradient of what `after_affine` is given."""
    if norm.gate_activation is not None:
        return after_affine(norm, dy, operands)  # which is linear
    if norm.activation is None:
        return dy
    z = affine(norm, standard, weight, bias)
    return dy * ACTIVATIONS[norm.activation][1](_with_skip(z, operands), norm.negative_slope)


def _grouped(norm: Norm, x: Tensor) -> tuple[Tensor, list[int]]:
    """x with the values of each statistic on whole axes, and those axes."""
    if norm.kind == "batch":
        return x, [0, *range(2, x.dim())]
    if norm.kind in ("group", "instance"):
        groups = norm.num_groups if norm.kind == "group" else x.shape[1]
        return x.reshape(x.shape[0], groups, math.prod(x.shape[1:]) // max(groups, 1)), [2]
    return x, list(norm.axes)


def _standardized(norm: Norm, x: Tensor) -> tuple[Tensor, Tensor]:
    """x̂, and rstd in the shape that `_grouped` gives."""
    values, axes = _grouped(norm, x)
    if norm.kind in CENTRED:
        values = values - values.mean(axes, keepdim=True)
    if norm.kind == "l2":
        rstd = 1 / torch.linalg.vector_norm(values, 2, axes, keepdim=True).clamp_min(norm.eps)
    else:  # not mean(), which makes the gradients of an empty batch NaN
        count = max(math.prod(values.shape[axis] for axis in axes), 1)
        rstd = torch.rsqrt(values.square().sum(axes, keepdim=True) / count + norm.eps)
    return (values * rstd).reshape(x.shape), rstd


def _through_statistics(norm: Norm, g: Tensor, x: Tensor, standard: Tensor, rstd: Tensor) -> Tensor:
    """dx = rstd * (g - mean(g) - x̂ * mean(g * x̂))."""
    (g, axes), (standard, _) = _grouped(norm, g), _grouped(norm, standard)
    if norm.kind == "l2":  # a clamped norm is a constant
        is_clamped = torch.linalg.vector_norm(x.detach(), 2, axes, keepdim=True) < norm.eps
        mean_gx = (g * standard).sum(axes, keepdim=True) * ~is_clamped
    else:
        mean_gx = (g * standard).mean(axes, keepdim=True)
    if norm.kind in CENTRED:
        g = g - g.mean(axes, keepdim=True)
    return (rstd * (g - standard * mean_gx)).reshape(x.shape)


def _standardized_by(stats: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """x̂ and rstd of a batch norm whose statistics are constants."""
    mean, rstd = (_along(each, [1], x) for each in stats.detach().reshape(2, x.shape[1]))
    centre, rstd = mean.to(x.dtype), rstd.to(x.dtype)
    return (x - centre - (mean - centre).to(x.dtype)) * rstd, rstd


def _per_channel(terms: Tensor) -> Tensor:
    return terms.sum([0, *range(2, terms.dim())], keepdim=True)


def _exchange(x: Tensor, first: Tensor, second: Tensor, name: str, backward: bool) -> Tensor:
    count = first.new_full([1], x.numel() // x.shape[1])
    return gather(torch.cat([count, first.flatten(), second.flatten()]), name, backward)


def _moments_over_ranks(x: Tensor, name: str) -> tuple[Tensor, Tensor, Tensor]:
    """The count, mean and sum of squared deviations, merged as the kernels merge them."""
    channels, x = x.shape[1], x.double()
    mean = _per_channel(x) / max(x.numel() // channels, 1)
    everyone = _exchange(x, mean, _per_channel((x - mean).square()), name, backward=False)
    (count, mean, m2), *others = (row.split([1, channels, channels]) for row in everyone)
    for other_count, other_mean, other_m2 in others:
        share, delta = other_count / (count + other_count).clamp_min(1), other_mean - mean
        m2 = m2 + other_m2 + (delta * share) * (delta * count)
        count, mean = count + other_count, mean + delta * share
    return count, mean, m2


def _terms_over_ranks(
    norm: Norm,
    dy: Tensor,
    stats: Tensor,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    operands: Operands,
) -> tuple[Tensor, Tensor, Tensor]:
    """x̂, rstd and mean(g) + x̂ * mean(g * x̂), from the one exchange that the kernels make.

    g holds the weight, in which the ranks may differ.
    """

    def g_at(standard: Tensor) -> Tensor:
        return affine(norm, _to_affine(norm, dy, standard, weight, bias, operands), weight, None)

    name = norm.process_group
    assert name is not None
    known, known_rstd = _standardized_by(stats, x)
    with torch.no_grad():
        g = g_at(known).double()
        totals = _exchange(x, _per_channel(g), _per_channel(g * known), name, backward=True).sum(0)
    count, sum_g, sum_gx = totals.split([1, x.shape[1], x.shape[1]])
    count = count.clamp_min(1)

    def mean(terms: Tensor, value: Tensor) -> Tensor:
        return as_sum_over_ranks(_per_channel(terms) / count.to(terms.dtype), value, name)

    # The same values again, as functions of every rank's x. `known` has mean 0 and, with the part
    # that eps makes up, variance 1.
    centred = known - mean(known, torch.zeros_like(sum_g))
    scale = torch.rsqrt(mean(centred.square(), torch.ones_like(sum_g)))
    standard = centred * scale
    g = g_at(standard)
    correction = mean(g, sum_g / count) + standard * mean(g * standard, sum_gx / count)
    return standard, known_rstd * scale, correction
