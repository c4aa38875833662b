"""From a public function's arguments to its results."""

import functools
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp

from pynorm import _core
from pynorm._binding._libraries import DTYPES, missing, refuse_lookalikes, unsupported_dtype
from pynorm.jax._call import MEAN, MESSAGES, RSTD, RUNNING, TOTAL, Arrays, Call, Y
from pynorm.jax._gradients import forward_and_save, gradients
from pynorm.jax._primitive import run, varying_alike
from pynorm.jax._ranks import Ranks, ranks_along, with_messages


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
    norm: _core.Norm,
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
    call = Call(_core.xla_options(norm, inputs["x"].ndim), results)
    if call.uses_batch_statistics and (ranks := ranks_along(axis_name)):
        is_alone = all(size == 1 for _, size in ranks)
        _check(call, inputs if is_alone else {**inputs, MESSAGES: None})
        return _synchronized(call, ranks, inputs)
    _check(call, inputs)
    if "residual" in inputs:  # it shares x's gradient, whose type has the explicit sharding
        inputs["residual"] = _sharded_like(inputs["residual"], inputs["x"])
    return run(call, inputs)


def _check(call: Call, inputs: Arrays) -> None:
    """Before vmap adds an axis, which could make a bad `axis` or shape pass."""
    for name, result in call.describe(inputs).items():
        if result.dtype != jax.dtypes.canonicalize_dtype(result.dtype):
            option = "total_dtype" if name == TOTAL else "dtype"
            raise ValueError(f"{option} is {result.dtype}, which needs jax_enable_x64")


def _sharded_like(array: jax.Array, model: jax.Array) -> jax.Array:
    own, wanted = (jax.typeof(each).sharding for each in (array, model))
    if own.spec == wanted.spec:
        return array
    return jax.sharding.reshard(
        array, (own if wanted.mesh.empty else wanted).update(spec=wanted.spec)
    )


def _synchronized(call: Call, ranks: Ranks, inputs: Arrays) -> Arrays:
    running = {name: inputs[name] for name in RUNNING if name in inputs}
    others = varying_alike({name: array for name, array in inputs.items() if name not in running})
    y, messages = _with_all_ranks(call.but(results=(Y,)), ranks, others)
    if not running:
        return {Y: y}
    # As a rank with no samples updates them. JAX then knows them to be the same on every rank.
    nothing = jnp.zeros((0, *y.shape[1:]), inputs["x"].dtype)
    return {**run(call, {"x": nothing, **running, MESSAGES: messages}), Y: y}


# A custom_vjp, since its backward pass can still name an axis of vmap.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _with_all_ranks(call: Call, ranks: Ranks, inputs: Arrays) -> tuple[jax.Array, jax.Array]:
    inputs = with_messages(run, call, inputs, ranks)
    return run(call, inputs)[Y], inputs[MESSAGES]


def _forward_with_all_ranks(call: Call, ranks: Ranks, inputs: Arrays) -> Any:
    inputs = with_messages(run, call, inputs, ranks)
    results, saved = forward_and_save(call, inputs)
    return (results[Y], saved.pop(MESSAGES)), saved


def _backward_with_all_ranks(call: Call, ranks: Ranks, saved: Arrays, given: Any) -> Any:
    wanted = {name: array.dtype for name, array in saved.items() if name not in (MEAN, RSTD)}
    inputs = with_messages(run, call.but(backward=True), {**saved, "dy": given[0]}, ranks)
    return (gradients(call, inputs, wanted),)


_with_all_ranks.defvjp(_forward_with_all_ranks, _backward_with_all_ranks)
