"""The contenders under `jax.jit`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import pynorm.jax
from benchmarks.contest import Call, Passes
from benchmarks.norms.cases import EPS, INCOMING, LEARNED, Arrays, Norm, as_numpy
from pynorm._verify._stages import QUANTIZED_LIMITS


def _jitted(case: Norm, function: Callable[[Arrays], Any]) -> Callable[[Arrays], Passes]:
    if case.dtype == "float64":
        jax.config.update("jax_enable_x64", True)
    forward, pull = jax.jit(function), jax.jit(lambda pullback, incoming: pullback(incoming)[0])

    @jax.jit
    def vjp(arrays: Arrays) -> Any:
        learned = {name: array for name, array in arrays.items() if name in LEARNED}
        return jax.vjp(lambda varied: function({**arrays, **varied}), learned)

    @jax.jit
    def both(arrays: Arrays, incoming: Any) -> Any:
        results, pullback = vjp(arrays)
        return results, pullback(incoming)

    @jax.jit
    def penalty(arrays: Arrays, dy: Any) -> Arrays:
        def slope(learned: Arrays) -> Any:
            y, pullback = vjp({**arrays, **learned})
            return pullback(dy * y)[0]["x"]

        found, pullback = jax.vjp(slope, {n: each for n, each in arrays.items() if n in LEARNED})
        return {f"d{name}": each for name, each in pullback(found)[0].items()}

    def bind(tensors: Arrays) -> Passes:
        device = jax.devices(tensors["x"].device.type)[0]
        arrays = {name: jax.device_put(as_numpy(each), device) for name, each in tensors.items()}
        dy, dtotal = (arrays.pop(name, None) for name in INCOMING)
        incoming, ready = (dy, dtotal) if case.has_residual else dy, jax.block_until_ready

        def record(repeated: bool) -> Call:
            _, pullback = ready(vjp(arrays))
            return lambda: {f"d{n}": each for n, each in ready(pull(pullback, incoming)).items()}

        def planned_bytes(mode: str) -> int:
            if mode == "forward":
                program = forward.lower(arrays)
            elif mode == "backward":
                program = pull.lower(vjp(arrays)[1], incoming)
            else:
                program = {"step": both, "penalty": penalty}[mode].lower(arrays, incoming)
            plan = program.compile().memory_analysis()
            return plan.temp_size_in_bytes + plan.output_size_in_bytes

        return Passes(
            lambda: ready(forward(arrays)),
            None if case.quantized else record,
            lambda: ready(both(arrays, incoming)),
            None if case.quantized or case.has_residual else lambda: ready(penalty(arrays, dy)),
            planned_bytes,
        )

    return bind


def ours(case: Norm) -> Callable[[Arrays], Passes]:
    operator = getattr(pynorm.jax, case.operator)
    return _jitted(case, lambda arrays: operator(**case.arguments(arrays)))


def formulas(case: Norm) -> Callable[[Arrays], Passes]:
    """The case as a model would write it in `jax.numpy`."""
    axis = case.axis % len(case.shape)
    wide = jnp.float64 if case.dtype == "float64" else jnp.float32
    shape, axes = case.shape, (axis,)
    if case.operator == "batch_norm":
        axes = tuple(a for a in range(len(shape)) if a != axis)
    elif case.per_channel:
        shape = (*shape[:axis], case.groups or shape[axis], -1, *shape[axis + 1 :])
        axes = tuple(a for a in range(1, len(shape)) if a != axis)

    def forward(arrays: Arrays) -> Any:
        along = [-1 if a == axis else 1 for a in range(len(case.shape))]
        given = {
            name: (array.reshape(along) if array.ndim == 1 else array).astype(wide)
            for name, array in arrays.items()
        }
        total = arrays["x"] + arrays["residual"] if case.has_residual else arrays["x"]
        x = total.astype(wide).reshape(shape)
        if not case.training:
            x, square = x - given["running_mean"], given["running_var"] + EPS
        elif case.operator == "l2_normalize":
            square = jnp.maximum(jnp.sum(x * x, axes, keepdims=True), EPS**2)
        else:
            x = x if "rms" in case.operator else x - jnp.mean(x, axes, keepdims=True)
            square = jnp.mean(x * x, axes, keepdims=True) + EPS
        y = (x * jax.lax.rsqrt(square)).reshape(case.shape)
        if "weight" in given:
            y = y * (1 + given["weight"] if case.modulated else given["weight"])
        y = y + given["bias"] if "bias" in given else y
        y = y + given["skip"] if case.skip else y
        y = y * jax.nn.silu(given["gate"]) if case.gated else y
        y = getattr(jax.nn, case.activation)(y) if case.activation else y
        if case.quantized:
            return quantize(y, QUANTIZED_LIMITS[case.quantized])
        return (y.astype(case.dtype), total) if case.has_residual else y.astype(case.dtype)

    def quantize(y: Any, limit: int) -> Any:
        scale = jnp.maximum(jnp.abs(y).max(-1, keepdims=True) / limit, jnp.finfo(jnp.float32).tiny)
        q = jnp.clip(y / scale, -limit, limit)
        return (q.round() if case.quantized == "int8" else q).astype(case.quantized), scale

    return _jitted(case, forward)
