"""The pointwise stages around a norm, in plain NumPy."""

import math
from collections.abc import Callable

import numpy as np

from pynorm._binding._libraries import dtype_name, numpy_dtype
from pynorm._binding._results import Array, DType

QUANTIZED_LIMITS = {"int8": 127, "float8_e4m3fn": 448}


def rounded_total(x: Array, residual: Array, dtype: DType = None) -> Array:
    """x + residual in `dtype`, or else in x's."""
    x = np.asarray(x)
    total = x.astype(np.float64) + np.asarray(residual).astype(np.float64)
    if dtype is not None:
        return total.astype(as_numpy_dtype(dtype))
    return total if x.dtype.kind in "biu" else total.astype(x.dtype)


def as_numpy_dtype(dtype: DType) -> DType:
    return numpy_dtype(dtype_name(dtype) or dtype)


def sigmoid(z: Array) -> Array:
    return 1 / (1 + np.exp(-z))


def _normal_cdf(z: Array) -> Array:
    """Computed in float64, since Python has no more precise error function."""
    return np.vectorize(math.erfc, otypes=[float])(z.astype(float) / -math.sqrt(2)) / 2


def _normal_density(z: Array) -> Array:
    return np.exp(-z * z / 2) / math.sqrt(2 * math.pi)


def _tanh_cdf(z: Array) -> Array:
    """(1 + tanh(√(2/π) (z + 0.044715 z³))) / 2, without the cancellation in its tail."""
    return sigmoid(math.sqrt(8 / math.pi) * (z + 0.044715 * z**3))


def _tanh_density(z: Array) -> Array:
    return _tanh_cdf(z) * _tanh_cdf(-z) * math.sqrt(8 / math.pi) * (1 + 3 * 0.044715 * z * z)


_Pointwise = Callable[[Array], Array]


def activation_and_slope(name: str | None, negative_slope: float) -> tuple[_Pointwise, _Pointwise]:
    table: dict[str | None, tuple[_Pointwise, _Pointwise]] = {
        None: (lambda z: z, np.ones_like),
        "relu": (lambda z: np.maximum(z, 0), lambda z: ~(z <= 0)),
        "leaky_relu": (
            lambda z: np.where(z <= 0, negative_slope * z, z),
            lambda z: np.where(z <= 0, negative_slope, 1),
        ),
        "sigmoid": (sigmoid, lambda z: sigmoid(z) * sigmoid(-z)),
        "silu": (lambda z: z * sigmoid(z), lambda z: sigmoid(z) * (1 + z * sigmoid(-z))),
        "gelu": (lambda z: z * _normal_cdf(z), lambda z: _normal_cdf(z) + z * _normal_density(z)),
        "gelu_tanh": (lambda z: z * _tanh_cdf(z), lambda z: _tanh_cdf(z) + z * _tanh_density(z)),
    }
    return table[name]


def scales_of(y: Array, dtype: str, block: int | None) -> Array:
    """A scale for each row or block, not yet rounded to float32."""
    *rows, width = y.shape
    blocks = y.reshape(*rows, *((1, width) if block is None else (width // block, block)))
    peak = np.abs(blocks).max(-1, initial=0)
    return np.maximum(peak / QUANTIZED_LIMITS[dtype], np.finfo(np.float32).tiny)


def scale_per_value(scale: Array, y: Array) -> Array:
    scale = np.asarray(scale).astype(np.float32).astype(y.dtype)
    if scale.size <= 1:
        return np.resize(scale, ())
    return np.repeat(scale, y.shape[-1] // scale.shape[-1], -1)


def quantization_step(values: Array, dtype: str) -> Array:
    """The distance between the neighbours of each value. E4M3 has three bits of fraction."""
    if dtype == "int8":
        return 1
    return 2.0 ** (np.floor(np.log2(np.maximum(np.abs(values), 2.0**-6))) - 3)


def quantized(y: Array, scale: Array, dtype: str) -> Array:
    limit = QUANTIZED_LIMITS[dtype]
    values = np.clip(y / scale_per_value(scale, y), -limit, limit)
    step = quantization_step(values, dtype)
    values = (np.rint(values / step) * step).astype(np.float32)
    return (np.nan_to_num(values) if dtype == "int8" else values).astype(numpy_dtype(dtype))
