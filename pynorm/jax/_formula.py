"""The one formula: every call's stages in jax.numpy, around standardized values that are given.

JAX differentiates it for whatever the backward kernel does not give.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp

from pynorm.jax import _segments
from pynorm.jax._call import MEAN, RSTD, SEGMENTS, WHERE, Arrays, Call, selectors
from pynorm.jax._sharding import replicated, sharded_along


def _saturated(z: jax.Array) -> jax.Array:
    """Further out GELU's factor is 0 or 1, and powers of z would overflow."""
    return jnp.clip(z, -40, 40)


def _gelu_tanh(z: jax.Array) -> jax.Array:
    near = _saturated(z)
    return z * jax.nn.sigmoid(math.sqrt(8 / math.pi) * (near + 0.044715 * near**3))


def _activated(z: jax.Array, name: str | None, negative_slope: float) -> jax.Array:
    functions: dict[str | None, Callable[[jax.Array], jax.Array]] = {
        None: lambda z: z,
        "relu": lambda z: jnp.where(z <= 0, 0, z),
        "leaky_relu": lambda z: jnp.where(z <= 0, negative_slope * z, z),
        "sigmoid": jax.nn.sigmoid,
        "silu": jax.nn.silu,
        "gelu": lambda z: z * jax.lax.erfc(_saturated(z) * -math.sqrt(0.5)) / 2,
        "gelu_tanh": _gelu_tanh,
    }
    return functions[name](z)


def wide_dtype(arrays: Iterable[jax.Array]) -> Any:
    return jnp.float64 if any(each.dtype == jnp.float64 for each in arrays) else jnp.float32


def masked(values: jax.Array, inputs: Arrays) -> jax.Array:
    """With 0 where a mask leaves a value out. It comes before any product, since 0 * NaN is NaN."""
    if WHERE not in inputs:
        return values
    return jnp.where(sharded_along(inputs[WHERE], values), values, 0)


def result(call: Call, inputs: Arrays, standardize: Callable[[jax.Array], jax.Array]) -> jax.Array:
    """y, unrounded, from the inputs of a backward call."""
    stages, wide = call.stages, wide_dtype(inputs.values())
    x = masked(inputs["x"].astype(wide), inputs)

    def operand(name: str) -> jax.Array:
        return along_x(call, name, inputs[name].astype(wide), x)

    gate = _activated(operand("gate"), stages.gate_activation, 0) if "gate" in inputs else 1
    if call.norm.training:
        z = standardize(x * gate if stages.gate_first else x)
    else:
        mean, rstd = (statistic(call, name, inputs, x) for name in (MEAN, RSTD))
        z = ((x.astype(float) - mean) * rstd).astype(wide)
    if "weight" in inputs:
        z = z * (operand("weight") + stages.weight_offset)
    for name in "bias", "skip":
        z = z + operand(name) if name in inputs else z
    if "gate" in inputs and not stages.gate_first:
        return z * gate
    return masked(_activated(masked(z, inputs), stages.activation, stages.negative_slope), inputs)


def along_x(call: Call, name: str, array: jax.Array, x: jax.Array) -> jax.Array:
    """An operand with all the axes of x, so that it broadcasts against it."""
    if call.rows[name].rule == "full":
        return sharded_along(array, x)
    axes = call.parameter_axes(x.ndim)
    if name == RSTD:
        axes = _axes_of_statistics(call, x.ndim)
    elif array.ndim > len(axes):
        axes = [*range(x.ndim - array.ndim, x.ndim)]
    array = jnp.expand_dims(array, [axis for axis in range(x.ndim) if axis not in axes])
    for axis in axes:
        if array.shape[axis] not in (1, x.shape[axis]):  # one value per group
            array = jnp.repeat(replicated(array), x.shape[axis] // array.shape[axis], axis)
    return sharded_along(array, x)


def _axes_of_statistics(call: Call, ndim: int) -> list[int]:
    """Groups lie along the channels."""
    return [call.parameter_axes(ndim)[0] if a is None else a for a in call.statistics_axes(ndim)]


def _spread(call: Call, statistics: jax.Array, inputs: Arrays, x: jax.Array) -> jax.Array:
    if SEGMENTS in inputs:
        statistics = _segments.spread(statistics, inputs[SEGMENTS], x.shape[0])
    return along_x(call, RSTD, statistics, x)


def statistic(call: Call, name: str, inputs: Arrays, x: jax.Array) -> jax.Array:
    """The kernels' mean or rstd in JAX's widest float, for x to broadcast against."""
    words = inputs[name]
    if jax.dtypes.canonicalize_dtype(float) == jnp.float64:
        return _spread(call, jax.lax.bitcast_convert_type(words, jnp.float64), inputs, x)
    # The float32 with the same sign and exponent, and the first 23 bits of the fraction.
    low, high = words[..., 0], words[..., 1]
    exponent = (high >> 20 & 0x7FF).astype(jnp.int32) - (1023 - 127)
    bits = exponent.astype(jnp.uint32) << 23 | (high & 0xFFFFF) << 3 | low >> 29
    size = jnp.where(exponent <= 0, 0, jax.lax.bitcast_convert_type(bits, jnp.float32))
    size = jnp.where(exponent >= 255, jnp.inf, size)
    size = jnp.where((high & 0x7FFFFFFF) > 0x7FF00000, jnp.nan, size)
    return _spread(call, jnp.where(high >> 31 == 1, -size, size), inputs, x)


def unclamped_rstd(call: Call, inputs: Arrays, x: jax.Array) -> jax.Array:
    """With 0 where an L2 norm is clamped, since rstd is a constant there."""
    rstd = statistic(call, RSTD, inputs, x).astype(x.dtype)
    if WHERE in inputs:  # that of no values may be infinite
        rstd = jnp.where(sharded_along(inputs[WHERE], x), rstd, 0)
    if not call.stages.least_norm:
        return rstd
    return jnp.where(rstd * call.stages.least_norm >= 1 - 2 * jnp.finfo(x.dtype).eps, 0, rstd)


def average(call: Call, values: jax.Array, inputs: Arrays) -> jax.Array:
    """Over the values of each statistic, on every rank. An L2 norm takes their sum."""
    means = _reduced(call, values, inputs)
    if selectors(inputs) and call.operator != "l2":
        weights = _reduced(call, jnp.ones_like(values), inputs)
        means = means / jnp.where(weights > 0, weights, 1)
    return _spread(call, means, inputs, values)


def _reduced(call: Call, values: jax.Array, inputs: Arrays) -> jax.Array:
    """The average if every value counts and there are no segments, or else a multiple of it."""
    kept = _axes_of_statistics(call, values.ndim)
    reduce = jnp.sum if call.operator == "l2" else jnp.mean
    means = reduce(
        masked(values, inputs), [axis for axis in range(values.ndim) if axis not in kept]
    )
    if call.operator == "group" and 0 not in means.shape:
        means = replicated(means).reshape(means.shape[0], call.stages.groups, -1).mean(-1)
    for name, size in call.ranks:
        means = jax.lax.psum(means, name) / size
    return _segments.sums(means, inputs[SEGMENTS]) if SEGMENTS in inputs else means
