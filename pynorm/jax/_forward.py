"""From a public function's arguments to its results."""

from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp

from pynorm._binding._libraries import DTYPES, missing, refuse_lookalikes, unsupported_dtype
from pynorm.jax._call import MESSAGES, RUNNING, TOTAL, Arrays, Call, Y
from pynorm.jax._norm import Norm
from pynorm.jax._primitive import run
from pynorm.jax._ranks import ranks_along, with_messages
from pynorm.jax._sharding import sharded_along


def as_array(name: str, value: Any) -> jax.Array:
    if value is None:
        raise missing(name)
    if not isinstance(value, jax.Array):
        refuse_lookalikes(name, value)
    array = jnp.asarray(value)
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
    inputs |= {name: as_array(name, value) for name, value in optional.items() if value is not None}
    for name in inputs.keys() & {*RUNNING, "fixed_scale"}:
        inputs[name] = jax.lax.stop_gradient(inputs[name])
    options, stages = norm.for_axes(inputs["x"].ndim)
    call = Call(options, results, stages=stages)
    if call.uses_batch_statistics and (ranks := ranks_along(axis_name)):
        is_alone = all(size == 1 for _, size in ranks)
        _check(call, inputs if is_alone else {**inputs, MESSAGES: None})
        return _synchronized(call.but(ranks=ranks), inputs)
    _check(call, inputs)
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
    nothing = jnp.zeros((0, *inputs["x"].shape[1:]), inputs["x"].dtype)
    updated = run(call.but(ranks=()), {"x": nothing, **running, MESSAGES: others[MESSAGES]})
    return {**updated, Y: results[Y]}
