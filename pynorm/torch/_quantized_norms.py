"""Layer and RMS norm with an 8-bit result, for inference."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import pynorm
from pynorm._binding._results import Activation
from pynorm.torch import _kernel, _operators
from pynorm.torch._checks import (
    accepts,
    as_dtype,
    check_activation,
    check_operands,
    check_tensor,
    optional_dtype,
)
from pynorm.torch._composite import laid_out
from pynorm.torch._conventions import default_rms_eps
from pynorm.torch._feature_norms import added
from pynorm.torch._formula import activate, affine, widened
from pynorm.torch._norm import Norm
from pynorm.torch._route import forward_route
from pynorm.torch._stepping_aside import is_large

_LIMITS = {torch.int8: 127.0, torch.float8_e4m3fn: 448.0}
_FLOAT32 = torch.finfo(torch.float32)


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
    norm = Norm(
        "layer",
        eps,
        (-1,),
        weight_offset=weight_offset,
        activation=activation,
        negative_slope=negative_slope,
        dtype=dtype,
        total_dtype=total_dtype,
    )
    return _quantized(norm, input, normalized_shape, weight, bias, residual, scale, block)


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
    norm = Norm(
        "rms",
        eps,
        (-1,),
        weight_offset=weight_offset,
        activation=activation,
        negative_slope=negative_slope,
        dtype=dtype,
        total_dtype=total_dtype,
    )
    return _quantized(norm, input, normalized_shape, weight, bias, residual, scale, block)


def _quantized(
    norm: Norm,
    x: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    given_scale: Tensor | float | None,
    block: int | None,
) -> tuple[Any, ...]:
    check_tensor("input", x)
    if x.dim() == 0 or tuple(normalized_shape) != (x.shape[-1],):
        raise ValueError(
            f"normalized_shape must hold the length of the last axis alone, but is "
            f"{tuple(normalized_shape)} for an input of shape {tuple(x.shape)}"
        )
    dtype = as_dtype("dtype", norm.dtype, tuple(_LIMITS))
    total_dtype = optional_dtype("total_dtype", norm.total_dtype)
    scale = _checked_scale(x, given_scale, block)
    tensors = {"input": x, "weight": weight, "bias": bias, "residual": residual, "scale": scale}
    for name, each in tensors.items():
        if isinstance(each, Tensor) and each.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                f"{name} requires grad, but a quantized norm has no gradient; use torch.no_grad()"
            )

    options = (
        block,
        norm.kind,
        norm.eps,
        norm.weight_offset,
        norm.activation,
        norm.negative_slope,
        dtype,
        total_dtype,
    )
    operands = {"residual": residual}
    route = forward_route(x, weight, bias, residual, scale)
    if route is _kernel:
        q, scales, total = _on_kernels(x, weight, bias, residual, scale, *options)
    elif (
        route
        and _beats_the_compiler(x)
        and accepts(norm._replace(dtype=None), x, weight, bias, operands)
    ):
        q, scales, total = _operator(x, weight, bias, residual, scale, *options)
    else:
        check_activation(norm.activation, norm.negative_slope)
        check_operands(norm, x, weight, bias, operands)
        total = None
        if residual is not None:
            total = laid_out(added(x, residual, total_dtype), x, torch.preserve_format)
        function: Any = F.layer_norm if norm.kind == "layer" else F.rms_norm
        standard = function(widened(x if total is None else total), [x.shape[-1]], eps=norm.eps)
        y = activate(affine(norm, standard, weight, bias), norm.activation, norm.negative_slope)
        q, scales = _quantize(y, dtype, scale, block)
    results = (q, scales if given_scale is None else given_scale)
    return results if total is None else (*results, total)


def _beats_the_compiler(x: Tensor) -> bool:
    return not x.is_cuda and is_large(x)


def _checked_scale(x: Tensor, scale: Tensor | float | None, block: int | None) -> Tensor | None:
    if block is not None and (block <= 0 or x.shape[-1] % block != 0):
        raise ValueError(f"block must divide the row's {x.shape[-1]} values, got {block}")
    if scale is None:
        return None
    if block is not None:
        raise ValueError("block cannot be given with scale, which serves every value")
    if isinstance(scale, (int, float)):
        if not 0 < scale <= _FLOAT32.max:
            raise ValueError(f"scale must be positive and finite in float32, got {scale}")
        return x.new_full([1], scale, dtype=torch.float32)
    check_tensor("scale", scale)
    if scale.numel() != 1:
        raise ValueError(f"scale must be one value, got the shape {tuple(scale.shape)}")
    return scale


def _quantize(
    y: Tensor, dtype: torch.dtype, scale: Tensor | None, block: int | None
) -> tuple[Tensor, Tensor]:
    limit = _LIMITS[dtype]
    blocks = y.unsqueeze(-2) if block is None else y.unflatten(-1, (y.shape[-1] // block, block))
    if scale is None:
        scale = (blocks.abs().amax(-1).float() / limit).clamp_min(_FLOAT32.tiny)
        q = blocks / scale.unsqueeze(-1)
    else:
        q = blocks / scale.reshape(())
    q = q.clamp(-limit, limit).flatten(-2).contiguous()
    return (q.nan_to_num(0).round() if dtype is torch.int8 else q).to(dtype), scale


def _on_kernels(*arguments: Any) -> Any:
    """q, the scales and total, or None. An operator may not return the scale that it was given."""
    x, weight, bias, residual, scale, block, kind, *options = arguments
    eps, weight_offset, activation, negative_slope, dtype, total_dtype = options
    function: Any = pynorm.quantized_layer_norm if kind == "layer" else pynorm.quantized_rms_norm
    q, scales, *total = function(
        x,
        weight,
        bias=bias,
        dtype=dtype,
        residual=residual,
        scale=scale,
        block=block,
        eps=eps,
        weight_offset=weight_offset,
        activation=activation,
        negative_slope=negative_slope,
        total_dtype=total_dtype,
    )
    return (
        q.contiguous(),
        scales.contiguous() if scale is None else None,
        total[0] if total else None,
    )


def _result_shapes(*arguments: Any) -> Any:
    x, _, _, residual, scale, block, *_, dtype, total_dtype = arguments
    shape = (*x.shape[:-1], 1 if block is None else x.shape[-1] // block)
    return (
        x.new_empty(x.shape, dtype=dtype),
        x.new_empty(shape, dtype=torch.float32) if scale is None else None,
        None if residual is None else torch.empty_like(x, dtype=total_dtype),
    )


_operator = _operators.register(
    "pynorm::quantized_norm",
    "(Tensor x, Tensor? weight, Tensor? bias, Tensor? residual, Tensor? scale, SymInt? block, "
    "str kind, float eps, float weight_offset, str? activation, float negative_slope, "
    "ScalarType dtype, ScalarType? total_dtype) -> (Tensor, Tensor, Tensor)",
    _on_kernels,
    _result_shapes,
)
