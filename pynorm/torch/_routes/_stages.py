"""The stages before and after the statistics, in PyTorch's elementary operations."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from pynorm.torch._norm import Norm, Operands

_Function = Callable[[Tensor], Tensor]
_Activation = Callable[[Tensor, float], Tensor]  # which takes a negative slope


def _gelu(form: str) -> tuple[_Activation, _Activation]:
    def slope(z: Tensor, _: float) -> Tensor:
        flat = z.clamp(-100, 100)  # further out it is 0 or 1, but its terms overflow
        return torch.ops.aten.gelu_backward(torch.ones_like(z), flat, approximate=form)

    return lambda z, _: F.gelu(z, approximate=form), slope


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
LIMITS = {torch.int8: 127.0, torch.float8_e4m3fn: 448.0}


def widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def added(x: Tensor, residual: Tensor, total_dtype: torch.dtype | None) -> Tensor:
    """The total, rounded once."""
    dtype = total_dtype or x.dtype
    return (x.to(torch.promote_types(x.dtype, dtype)) + residual).to(dtype)


def gate(norm: Norm, operands: Operands) -> Tensor:
    given = operands["gate"]
    assert given is not None and norm.gate_activation is not None
    return GATES[norm.gate_activation][0](widened(given))


def before_statistics(norm: Norm, x: Tensor, operands: Operands) -> Tensor:
    """What is normalized, in float32 or wider."""
    wide = x.double() if norm.dtype is torch.float64 else widened(x)
    return wide * gate(norm, operands) if norm.gate_first else wide


def along(values: Tensor, axes: Sequence[int], x: Tensor) -> Tensor:
    """`values`, which run along `axes` unless they have more, shaped to broadcast against x."""
    kept = sorted(axis % x.dim() for axis in axes)
    if values.dim() > len(kept) or kept[0] == x.dim() - len(kept):
        return values
    return values.reshape([length if i in kept else 1 for i, length in enumerate(x.shape)])


def affine(norm: Norm, standard: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    if weight is not None:
        scale = widened(along(weight, norm.axes, standard))
        standard = standard * (scale + norm.weight_offset if norm.weight_offset else scale)
    return standard if bias is None else standard + along(bias, norm.axes, standard)


def with_skip(z: Tensor, operands: Operands) -> Tensor:
    skip = operands.get("skip")
    return z if skip is None else z + skip


def after_affine(norm: Norm, y: Tensor, operands: Operands) -> Tensor:
    """The result before it is rounded."""
    if norm.gate_activation is not None:
        return y if norm.gate_first else y * gate(norm, operands)
    z = with_skip(y, operands)
    return z if norm.activation is None else ACTIVATIONS[norm.activation][0](z, norm.negative_slope)


def quantized(norm: Norm, y: Tensor, scale: Tensor | None) -> tuple[Tensor, Tensor]:
    """q and its scales, of which there are none if one is given."""
    assert norm.dtype is not None
    limit, block = LIMITS[norm.dtype], norm.block or y.shape[-1]
    blocks = y.unflatten(-1, (y.shape[-1] // block, block))
    if scale is None:
        scale = (blocks.abs().amax(-1).float() / limit).clamp_min(torch.finfo(torch.float32).tiny)
        q = blocks / scale.unsqueeze(-1)
    else:
        q, scale = blocks / scale.reshape(()), scale.new_empty(0)
    q = q.clamp(-limit, limit).flatten(-2).contiguous()
    return (q.nan_to_num(0).round() if norm.dtype is torch.int8 else q).to(norm.dtype), scale
