"""vmap: the mapped axis becomes one of x's where it can, and otherwise the handler loops."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import batching

from pynorm.jax._call import Arrays, Call
from pynorm.jax._primitive import norm_p, run

_PER_SAMPLE = ("group", "instance")


def _batched(
    axis: Any, arrays: Sequence[jax.Array], dims: Sequence[int | None], *, call: Call, names: Any
) -> tuple[list[jax.Array], list[int | None]]:
    inputs = dict(zip(names, arrays, strict=True))
    mapped = {name: dim for name, dim in zip(names, dims, strict=True) if dim is not None}
    if not mapped:
        return [*run(call, inputs).values()], [None] * len(call.results)

    def stacked(name: str) -> jax.Array:
        dim = mapped.get(name)
        return batching.bdim_at_front(inputs[name], dim, axis.size, axis.explicit_mesh_axis)

    # A parameter stays shared by the examples unless they differ in it, or in its gradient.
    own = {*mapped, *(call.rows[name].model for name in call.results)}
    shared = {
        name: array
        for name, array in inputs.items()
        if call.rows[name].rule in ("parameter", "one_scale") and name not in own
    }
    each = {name: stacked(name) for name in names if name not in shared}
    if _can_join(call, each):
        results = _joined(call, each, shared)
    else:
        everything = {name: each[name] if name in each else stacked(name) for name in names}
        results = run(call.but(repeats=call.repeats + 1), everything)
    return [*results.values()], [0] * len(results)


def _can_join(call: Call, each: Arrays) -> bool:
    if call.repeats or call.operator == "batch" or "fixed_scale" in each:
        return False
    if call.operator not in _PER_SAMPLE:
        return True
    _, samples, *_ = shape = each["x"].shape
    channels = shape[1 + call.parameter_axes(len(shape) - 1)[0]]
    parameters = [array for name, array in each.items() if call.rows[name].rule == "parameter"]
    is_per_group = any(p.ndim == 2 and p.shape[1] != channels for p in parameters)
    return samples == 1 and not is_per_group


def _joined(call: Call, each: Arrays, shared: Arrays) -> dict[str, jax.Array]:
    """One call, with the examples as a feature norm's rows, or in place of a lone sample."""
    ndim = each["x"].ndim - 1
    replaced = (1,) if call.operator in _PER_SAMPLE else ()

    def absent_axes(name: str) -> list[int]:
        """Those that make a parameter broadcast against x."""
        if name not in each or call.rows[name].rule != "parameter":
            return []
        own, plain = each[name].ndim - 1, call.parameter_axes(ndim)
        present = plain if own == len(plain) else range(ndim - own, ndim)
        return [1 + axis for axis in range(ndim) if axis not in present]

    inputs = {n: jnp.expand_dims(a, absent_axes(n)).squeeze(replaced) for n, a in each.items()}
    return {
        name: jnp.expand_dims(result, replaced).squeeze(absent_axes(call.rows[name].model or name))
        for name, result in run(call, {**inputs, **shared}).items()
    }


batching.fancy_primitive_batchers[norm_p] = _batched
