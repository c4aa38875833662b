"""Norms with an 8-bit result. Each is documented by its namesake in `pynorm`."""

from typing import Any

from jax import Array
from jax.typing import ArrayLike

from pynorm._binding._results import Activation, DType
from pynorm.jax._call import SCALE, TOTAL, Y
from pynorm.jax._forward import as_array, forward
from pynorm.jax._norm import Norm


def quantized_rms_norm(
    x: ArrayLike,
    weight: ArrayLike | None = None,
    *,
    bias: ArrayLike | None = None,
    dtype: DType,
    residual: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    block: int | None = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    activation: Activation = None,
    negative_slope: float = 0.01,
    total_dtype: DType = None,
) -> tuple[Array, ...]:
    """An 8-bit RMS norm, its scale, and any total. See `pynorm.quantized_rms_norm`.

    >>> pynorm.jax.quantized_rms_norm([2.0, 2.0], [5.0, 127.0], dtype="int8", eps=0)
    (Array([  5, 127], dtype=int8), Array([1.], dtype=float32))
    """
    norm = Norm(
        "rms",
        eps,
        weight_offset=weight_offset,
        total_dtype=total_dtype,
        activation=activation,
        negative_slope=negative_slope,
        dtype=dtype,
        quantizes=True,
        block=block,
    )
    return _quantized(norm, x, weight, bias, residual, scale)


def quantized_layer_norm(
    x: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    dtype: DType,
    residual: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    block: int | None = None,
    eps: float = 1e-5,
    weight_offset: float = 0.0,
    activation: Activation = None,
    negative_slope: float = 0.01,
    total_dtype: DType = None,
) -> tuple[Array, ...]:
    """An 8-bit layer norm, its scale, and any total. See `pynorm.quantized_layer_norm`.

    >>> pynorm.jax.quantized_layer_norm([1.0, 3.0], dtype="int8", scale=0.125, eps=0)[0]
    Array([-8,  8], dtype=int8)
    """
    norm = Norm(
        "layer",
        eps,
        weight_offset=weight_offset,
        total_dtype=total_dtype,
        activation=activation,
        negative_slope=negative_slope,
        dtype=dtype,
        quantizes=True,
        block=block,
    )
    return _quantized(norm, x, weight, bias, residual, scale)


def _quantized(
    norm: Norm, x: Any, weight: Any, bias: Any, residual: Any, scale: Any
) -> tuple[Array, ...]:
    given = {} if scale is None else {SCALE: as_array("scale", scale)}
    returned = (Y, SCALE) if residual is None else (Y, SCALE, TOTAL)
    written = tuple(name for name in returned if name not in given)
    results = forward(
        norm, written, x, weight=weight, bias=bias, residual=residual, fixed_scale=given.get(SCALE)
    )
    return tuple({**results, **given}[name] for name in returned)
