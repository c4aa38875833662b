"""Layer and RMS norm with an 8-bit result, for inference."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import pynorm
from pynorm.torch import _kernel, _operators
from pynorm.torch._checks import as_dtype, check_operands, check_tensor
from pynorm.torch._conventions import default_rms_eps
from pynorm.torch._feature_norms import added
from pynorm.torch._formula import affine, widened
from pynorm.torch._norm import Norm
from pynorm.torch._route import forward_route, fusion_pays

_LIMITS = {torch.int8: 127.0, torch.float8_e4m3fn: 448.0}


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
) -> tuple[Tensor, ...]:
    """q and scale, such that q * scale is about `layer_norm(input, ...)` over the last axis.

    As `pynorm.quantized_layer_norm`: with a residual the total comes third. It has no gradient.

    >>> import torch
    >>> from pynorm.torch.functional import quantized_layer_norm
    >>> quantized_layer_norm(torch.tensor([1.0, 3.0]), [2], eps=0, dtype=torch.int8, scale=0.25)
    (tensor([-4,  4], dtype=torch.int8), tensor([0.2500]))
    """
    norm = Norm("layer", eps, (-1,), weight_offset=weight_offset, dtype=dtype)
    return _quantized(norm, input, normalized_shape, weight, bias, residual, scale, block)


def quantized_rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    dtype: Any,
    residual: Tensor | None = None,
    scale: Tensor | float | None = None,
    block: int | None = None,
    weight_offset: float = 0.0,
) -> tuple[Tensor, ...]:
    """As `quantized_layer_norm`, for `rms_norm`.

    >>> import torch
    >>> from pynorm.torch.functional import quantized_rms_norm
    >>> quantized_rms_norm(torch.tensor([1.0, 7.0]), [2], dtype=torch.int8)
    (tensor([ 18, 127], dtype=torch.int8), tensor([0.0110]))
    """
    eps = default_rms_eps(input) if eps is None else eps
    norm = Norm("rms", eps, (-1,), weight_offset=weight_offset, dtype=dtype)
    return _quantized(norm, input, normalized_shape, weight, None, residual, scale, block)


def _quantized(
    norm: Norm,
    x: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    scale: Tensor | float | None,
    block: int | None,
) -> tuple[Tensor, ...]:
    check_tensor("input", x)
    if x.dim() == 0 or tuple(normalized_shape) != (x.shape[-1],):
        raise ValueError(
            f"normalized_shape must hold the length of the last axis alone, but is "
            f"{tuple(normalized_shape)} for an input of shape {tuple(x.shape)}"
        )
    dtype = as_dtype("dtype", norm.dtype, tuple(_LIMITS))
    if isinstance(scale, (int, float)):
        scale = x.new_full([1], scale, dtype=torch.float32)
    tensors = {"input": x, "weight": weight, "bias": bias, "residual": residual, "scale": scale}
    for name, each in tensors.items():
        if isinstance(each, Tensor) and each.requires_grad and torch.is_grad_enabled():
            raise ValueError(f"{name} requires grad, but there is none; use torch.no_grad()")

    arguments = (x, weight, bias, residual, scale, block, *norm[:2], norm.weight_offset, dtype)
    route = forward_route(x, weight, bias, residual, scale)
    if route is _kernel:
        return _on_kernels(*arguments)
    check_operands(norm, x, weight, bias, residual)
    _check_scaling(x, scale, block)
    if route is _operators and fusion_pays(x) and _operators.accepts(norm, x, weight, bias):
        q, scales, total = _operator(*arguments)
    else:
        total = None if residual is None else added(x, residual)
        wide = widened(x if total is None else total)
        function = F.layer_norm if norm.kind == "layer" else F.rms_norm
        y = affine(norm, function(wide, [x.shape[-1]], eps=norm.eps), weight, bias)
        q, scales = _quantize(y, dtype, scale, block)
    scales = scales if scale is None else scale
    return (q, scales) if total is None else (q, scales, total)


def _check_scaling(x: Tensor, scale: Tensor | None, block: int | None) -> None:
    if scale is not None:
        check_tensor("scale", scale)
        if scale.numel() != 1:
            raise ValueError(f"scale must be one value, got the shape {tuple(scale.shape)}")
        if block is not None:
            raise ValueError("block cannot be given with scale, which serves every value")
    if block is not None and (block <= 0 or x.shape[-1] % block != 0):
        raise ValueError(f"block must divide the row's {x.shape[-1]} values, got {block}")


def _quantize(
    y: Tensor, dtype: torch.dtype, scale: Tensor | None, block: int | None
) -> tuple[Tensor, Tensor]:
    limit = _LIMITS[dtype]
    blocks = y.unsqueeze(-2) if block is None else y.unflatten(-1, (y.shape[-1] // block, block))
    if scale is None:
        scale = (blocks.abs().amax(-1).float() / limit).clamp_min(torch.finfo(torch.float32).tiny)
        q = blocks / scale.unsqueeze(-1)
    else:
        q = blocks / scale.reshape(())
    q = q.clamp(-limit, limit).flatten(-2)
    return (q.nan_to_num(0).round() if dtype is torch.int8 else q).to(dtype), scale


def _on_kernels(*arguments: Any) -> Any:
    x, weight, bias, residual, scale, block, kind, eps, weight_offset, dtype = arguments
    keywords = {"residual": residual, "scale": scale, "block": block, "eps": eps}
    keywords |= {"weight_offset": weight_offset, "dtype": dtype}
    if kind == "layer":
        return pynorm.quantized_layer_norm(x, weight, bias, **keywords)
    return pynorm.quantized_rms_norm(x, weight, **keywords)


def _results(*arguments: Any) -> Any:
    """q, the scales and total, or None. An operator may not return the scale that it was given."""
    q, scales, *total = _on_kernels(*arguments)
    return q, scales.contiguous() if arguments[4] is None else None, total[0] if total else None


def _result_shapes(*arguments: Any) -> Any:
    x, _, _, residual, scale, block, *_, dtype = arguments
    shape = (*x.shape[:-1], 1 if block is None else x.shape[-1] // block)
    return (
        torch.empty_like(x, dtype=dtype),
        x.new_empty(shape, dtype=torch.float32) if scale is None else None,
        None if residual is None else torch.empty_like(x),
    )


_operator = _operators.register(
    "pynorm::quantized_norm",
    "(Tensor x, Tensor? weight, Tensor? bias, Tensor? residual, Tensor? scale, SymInt? block, "
    "str kind, float eps, float weight_offset, ScalarType dtype) -> (Tensor, Tensor, Tensor)",
    _results,
    _result_shapes,
)
