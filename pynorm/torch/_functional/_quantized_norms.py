"""Layer and RMS norm with an 8-bit result, for inference."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pynorm._binding._results import Activation
from pynorm.torch._norm import Norm
from pynorm.torch._routes._checks import as_dtype, check_tensor, optional_dtype
from pynorm.torch._routes._choice import forward_route
from pynorm.torch._routes._conventions import default_rms_eps
from pynorm.torch._routes._run import run
from pynorm.torch._routes._stages import LIMITS


def quantized_layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    dtype: Any,
    residual: Tensor | None = None,
    scale: Tensor | float | None = None,
    block: int | None = None,
    weight_offset: float = 0.0,
    activation: Activation = None,
    negative_slope: float = 0.01,
    total_dtype: Any = None,
) -> tuple[Any, ...]:
    """q and scale, such that q * scale is about `layer_norm(input, ...)` over the last axis.

    As `pynorm.quantized_layer_norm`: with a residual the total comes third. It has no gradient.

    >>> import torch
    >>> from pynorm.torch.functional import quantized_layer_norm
    >>> quantized_layer_norm(torch.tensor([1.0, 3.0]), [2], eps=0, dtype=torch.int8, scale=0.25)
    (tensor([-4,  4], dtype=torch.int8), 0.25)
    """
    options = weight_offset, activation, negative_slope, dtype
    norm = Norm("layer", eps, (-1,), torch.preserve_format, *options, quantizes=True, block=block)
    return _quantized(norm, input, normalized_shape, weight, bias, residual, scale, total_dtype)


def quantized_rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    bias: Tensor | None = None,
    dtype: Any,
    residual: Tensor | None = None,
    scale: Tensor | float | None = None,
    block: int | None = None,
    weight_offset: float = 0.0,
    activation: Activation = None,
    negative_slope: float = 0.01,
    total_dtype: Any = None,
) -> tuple[Any, ...]:
    """As `quantized_layer_norm`, for `rms_norm`.

    >>> import torch
    >>> from pynorm.torch.functional import quantized_rms_norm
    >>> quantized_rms_norm(torch.tensor([1.0, 7.0]), [2], dtype=torch.int8)
    (tensor([ 18, 127], dtype=torch.int8), tensor([0.0110]))
    """
    eps = default_rms_eps(input) if eps is None else eps
    options = weight_offset, activation, negative_slope, dtype
    norm = Norm("rms", eps, (-1,), torch.preserve_format, *options, quantizes=True, block=block)
    return _quantized(norm, input, normalized_shape, weight, bias, residual, scale, total_dtype)


def _quantized(
    norm: Norm, x: Tensor, shape: Sequence[int], weight: Any, bias: Any, *others: Any
) -> tuple[Any, ...]:
    residual, scale, total_dtype = others
    check_tensor("input", x)
    if x.dim() == 0 or tuple(shape) != (x.shape[-1],):
        raise ValueError(
            f"normalized_shape must hold the length of the last axis alone, but is "
            f"{tuple(shape)} for an input of shape {tuple(x.shape)}"
        )
    dtype = as_dtype("dtype", norm.dtype, tuple(LIMITS))
    norm = norm._replace(dtype=dtype, total_dtype=optional_dtype("total_dtype", total_dtype))
    operands = {"residual": residual, "fixed_scale": _checked_scale(x, scale, norm.block)}
    tensors = {"input": x, "weight": weight, "bias": bias, "residual": residual, "scale": scale}
    for name, each in tensors.items():
        if isinstance(each, Tensor) and each.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                f"{name} requires grad, but a quantized norm has no gradient; use torch.no_grad()"
            )
    route = forward_route(x, weight, bias, *operands.values())
    q, *total, scales = run(route, norm, x, weight, bias, operands, shape)
    return q, scales if scale is None else scale, *total


def _checked_scale(x: Tensor, scale: Tensor | float | None, block: int | None) -> Tensor | None:
    if block is not None and (block <= 0 or x.shape[-1] % block != 0):
        raise ValueError(f"block must divide the row's {x.shape[-1]} values, got {block}")
    if scale is None:
        return None
    if block is not None:
        raise ValueError("block cannot be given with scale, which serves every value")
    if isinstance(scale, (int, float)):
        if not 0 < scale <= torch.finfo(torch.float32).max:
            raise ValueError(f"scale must be positive and finite in float32, got {scale}")
        return x.new_full([1], scale, dtype=torch.float32)
    check_tensor("scale", scale)
    if scale.numel() != 1:
        raise ValueError(f"scale must be one value, got the shape {tuple(scale.shape)}")
    return scale
