"""From a public function's arguments to its results."""

from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pynorm._binding._libraries import (
    DTYPES,
    as_numpy,
    missing,
    not_a_selector,
    refuse_lookalikes,
    unsupported_dtype,
)
from pynorm.jax._call import MESSAGES, RUNNING, SEGMENTS, TOTAL, WHERE, Arrays, Call, Y
from pynorm.jax._norm import Norm
from pynorm.jax._primitive import run
from pynorm.jax._ranks import ranks_along, with_messages
from pynorm.jax._sharding import sharded_along


def _converted(name: str, value: Any) -> jax.Array:
    if value is None:
        raise missing(name)
    if isinstance(value, np.ndarray):
        value = as_numpy(name, value)  # which refuses a masked array
    elif not isinstance(value, jax.Array):
        refuse_lookalikes(name, value)
    try:
        return jnp.asarray(value)
    except (TypeError, ValueError, OverflowError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"{name} is not an array that JAX takes: {error}") from None


def _as_mask(name: str, value: Any) -> jax.Array:
    mask = _converted(name, value)
    if mask.dtype != bool:
        raise not_a_selector(name, getattr(value, "dtype", mask.dtype), True)
    return mask


def _as_offsets(name: str, value: Any) -> jax.Array:
    offsets = _converted(name, value)
    if not jnp.issubdtype(offsets.dtype, jnp.integer):
        raise not_a_selector(name, getattr(value, "dtype", offsets.dtype), False)
    if isinstance(value, np.ndarray) and (value != value.astype(offsets.dtype)).any():
        raise ValueError(f"{name} has offsets beyond {offsets.dtype}, which need jax_enable_x64")
    return offsets if offsets.dtype.name in ("int32", "int64") else offsets.astype(int)


def as_array(name: str, value: Any) -> jax.Array:
    array = _converted(name, value)
    if array.dtype.kind in "biu":
        return array.astype(float)
    if array.dtype.name not in DTYPES or array.dtype.itemsize == 1:
        raise unsupported_dtype(name, array.dtype)
    return array


def forward(
    norm: Norm,
    results: tuple[str, ...],
    x: Any,
    *,
    axis_name: Hashable = (),
    **optional: Any,
) -> Arrays:
    """`optional` has the other inputs, by their names in the core's table."""
    inputs = {"x": as_array("x", x)}
    for name, value in optional.items():
        if value is not None:
            inputs[name] = {WHERE: _as_mask, SEGMENTS: _as_offsets}.get(name, as_array)(name, value)
    for name in inputs.keys() & {*RUNNING, "fixed_scale"}:
        inputs[name] = jax.lax.stop_gradient(inputs[name])
    options, stages = norm.for_axes(inputs["x"].ndim)
    call = Call(options, results, stages=stages)
    ranks = ranks_along(axis_name) if call.uses_batch_statistics else ()
    is_alone = all(size == 1 for _, size in ranks)
    _check(call, inputs if is_alone else {**inputs, MESSAGES: None})
    if WHERE in inputs:
        inputs[WHERE] = jax.lax.broadcast_to_rank(inputs[WHERE], inputs["x"].ndim)
    if ranks:
        return _synchronized(call.but(ranks=ranks), inputs)
    if "residual" in inputs:  # it shares x's gradient, whose type has the explicit sharding
        inputs["residual"] = sharded_along(inputs["residual"], inputs["x"])
    return run(call, inputs)


def _check(call: Call, inputs: Arrays) -> None:
    """Before vmap adds an axis, which could make a bad `axis` or shape pass."""
    for name, result in call.describe(inputs).items():
        if result.dtype != jax.dtypes.canonicalize_dtype(result.dtype):
            option = "total_dtype" if name == TOTAL else "dtype"
            raise ValueError(f"{option} is {result.dtype}, which needs jax_enable_x64")


def _synchronized(call: Call, inputs: Arrays) -> Arrays:
    running = {name: inputs[name] for name in RUNNING if name in inputs}
    others = {name: array for name, array in inputs.items() if name not in running}
    others = with_messages(run, call, others, call.ranks)
    results = run(call.but(results=(Y,)), others)
    if not running:
        return results
    # As a rank with no samples updates them. JAX then knows them to be the same on every rank.
    nothing = {"x": jnp.zeros((0, *inputs["x"].shape[1:]), inputs["x"].dtype)}
    if WHERE in inputs:  # the messages then have a count for each channel
        nothing[WHERE] = jnp.ones([1] * inputs["x"].ndim, bool)
    updated = run(call.but(ranks=()), {**nothing, **running, MESSAGES: others[MESSAGES]})
    return {**updated, Y: results[Y]}
