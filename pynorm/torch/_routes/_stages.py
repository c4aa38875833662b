"""The stages before and after the statistics, in PyTorch's elementary operations."""

import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from pynorm.torch import _private
from pynorm.torch._norm import Norm, Operands

_Function = Callable[[Tensor], Tensor]
_Activation = Callable[[Tensor, float], Tensor]  # of z and a negative slope
_Adjoint = Callable[[Tensor, Tensor, float], Tensor]  # of dy and those; dy times the slope


def _gelu(form: str) -> tuple[_Activation, _Adjoint]:
    def adjoint(dy: Tensor, z: Tensor, _: float) -> Tensor:
        flat = z.clamp(-100, 100)  # further out it is 0 or 1, but its terms overflow
        return torch.ops.aten.gelu_backward(dy, flat, approximate=form)

    return lambda z, _: F.gelu(z, approximate=form), adjoint


def _silu_slope(z: Tensor) -> Tensor:
    sigmoid = z.sigmoid()
    return sigmoid * (1 + z * (1 - sigmoid))


def _silu_adjoint(dy: Tensor, z: Tensor, _: float) -> Tensor:
    if _private.is_differentiated():  # PyTorch's single pass has no derivative
        return dy * _silu_slope(z)
    return torch.ops.aten.silu_backward(dy, z)


def _relu_adjoint(dy: Tensor, z: Tensor, _: float) -> Tensor:
    return torch.ops.aten.threshold_backward(dy, z, 0)


def _leaky_relu_adjoint(dy: Tensor, z: Tensor, negative_slope: float) -> Tensor:
    return torch.ops.aten.leaky_relu_backward(dy, z, negative_slope, False)


def _sigmoid_slope(z: Tensor) -> Tensor:
    return z.sigmoid() * (1 - z.sigmoid())


def _sigmoid_curvature(z: Tensor) -> Tensor:
    return _sigmoid_slope(z) * (1 - 2 * z.sigmoid())


def _silu_curvature(z: Tensor) -> Tensor:
    sigmoid = z.sigmoid()
    terms = torch.addcmul(z.new_full((), 2), z, torch.rsub(sigmoid, 1, alpha=2))
    return torch.ops.aten.sigmoid_backward(terms, sigmoid)  # times sigmoid * (1 - sigmoid)


def _gelu_curvature(z: Tensor) -> Tensor:
    square = z.clamp(-100, 100).square()
    return (-0.5 * square).exp() * (2 - square) / math.sqrt(2 * math.pi)


def _gelu_tanh_curvature(z: Tensor) -> Tensor:
    """That form is z * sigmoid(k), with k = linear * z + cubic * z³."""
    z, linear = z.clamp(-100, 100), math.sqrt(8 / math.pi)
    cubic = 0.044715 * linear * z.square()  # with its z²
    sigmoid, k_slope = (z * (linear + cubic)).sigmoid(), linear + 3 * cubic
    terms = 2 * k_slope + 6 * cubic + z * k_slope.square() * (1 - 2 * sigmoid)
    return terms * (1 - sigmoid) * sigmoid


# Each activation, its adjoint, and its second derivative unless that is zero.
ACTIVATIONS: dict[str, tuple[_Activation, _Adjoint, _Function | None]] = {
    "relu": (lambda z, _: torch.relu(z), _relu_adjoint, None),
    "silu": (lambda z, _: F.silu(z), _silu_adjoint, _silu_curvature),
    "gelu": (*_gelu("none"), _gelu_curvature),
    "gelu_tanh": (*_gelu("tanh"), _gelu_tanh_curvature),
    "leaky_relu": (F.leaky_relu, _leaky_relu_adjoint, None),
}
# Each gate's activation, its slope and its second derivative.
GATES: dict[str, tuple[_Function, _Function, _Function]] = {
    "silu": (F.silu, _silu_slope, _silu_curvature),
    "sigmoid": (torch.sigmoid, _sigmoid_slope, _sigmoid_curvature),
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
