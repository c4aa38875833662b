"""Layer and RMS norm with an 8-bit result, for inference."""

from typing import Any

from pynorm import _core
from pynorm._binding._results import Activation, Array, DType, Outputs


def quantized_rms_norm(
    x: Array,
    weight: Array | None = None,
    *,
    bias: Array | None = None,
    dtype: DType,
    residual: Array | None = None,
    scale: Array | float | None = None,
    block: int | None = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    activation: Activation = None,
    negative_slope: float = 0.01,
    total_dtype: DType = None,
    out: Outputs = None,
    return_stats: bool = False,
) -> Any:
    """q = round(clip(y / scale, ±limit)), from the unrounded y = rms_norm(x) over the last axis.

    `dtype` is "int8", whose limit is 127, or "float8_e4m3fn", whose limit is 448. The scale is
    max|y| / limit, in float32, for each row or each `block` values of it. A given `scale`, one
    value, is used instead and returned as it is. With a `residual`, y is that of `add_rms_norm`.
    An `activation` comes before the rounding.
    Returns q and scale, then total if there is a residual; `out` has an entry for each.

    >>> pynorm.quantized_rms_norm([[1.0, 7.0]], [1.0, 127 / 1.4], dtype="int8", eps=0)
    (array([[  0, 127]], dtype=int8), array([[1.]], dtype=float32))
    """
    norm = _core.norm(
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
    return norm.forward(x, out, return_stats, weight, bias, residual=residual, fixed_scale=scale)


def quantized_layer_norm(
    x: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    dtype: DType,
    residual: Array | None = None,
    scale: Array | float | None = None,
    block: int | None = None,
    eps: float = 1e-5,
    weight_offset: float = 0.0,
    activation: Activation = None,
    negative_slope: float = 0.01,
    total_dtype: DType = None,
    out: Outputs = None,
    return_stats: bool = False,
) -> Any:
    """As `quantized_rms_norm`, with y = layer_norm(x).

    >>> pynorm.quantized_layer_norm([1.0, 3.0], dtype="int8", scale=0.125, eps=0)
    (array([-8,  8], dtype=int8), 0.125)
    """
    norm = _core.norm(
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
    return norm.forward(x, out, return_stats, weight, bias, residual=residual, fixed_scale=scale)
