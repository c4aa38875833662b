"""vmap: the mapped axis becomes one of x's where it can, and otherwise the handler loops."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive, unmapped_aval
from jax.interpreters import batching

from pynorm.jax._call import SEGMENTS, WHERE, Arrays, Call
from pynorm.jax._primitive import norm_p, run

_PER_SAMPLE = ("group", "instance")


def _batched(
    axis: Any, arrays: Sequence[jax.Array], dims: Sequence[int | None], *, call: Call, names: Any
) -> tuple[list[jax.Array], list[int | None]]:
    inputs = dict(zip(names, arrays, strict=True))
    mapped = {name: dim for name, dim in zip(names, dims, strict=True) if dim is not None}
    unmapped = [name for name in call.results if mapped.keys() <= call.ignored_by(name)]
    results = _of_each(axis, call, inputs, mapped) if len(unmapped) < len(call.results) else {}
    if unmapped:  # one more call, since there may be no examples to take them from
        blank = {n: jnp.zeros_like(inputs[n].sum(d, inputs[n].dtype)) for n, d in mapped.items()}
        once = run(call.alike_along(axis.name), inputs | blank)
        results |= {name: once[name] for name in unmapped}
    return [results[n] for n in call.results], [None if n in unmapped else 0 for n in call.results]


def _of_each(axis: Any, call: Call, inputs: Arrays, mapped: dict[str, int]) -> dict[str, jax.Array]:
    def stacked(name: str) -> jax.Array:
        dim = mapped.get(name)
        return batching.bdim_at_front(inputs[name], dim, axis.size, axis.explicit_mesh_axis)

    # A parameter or mask stays shared unless the examples differ in it, or in its gradient.
    own = {*mapped, *(call.rows[name].model for name in call.results)}
    shared = {
        name: array
        for name, array in inputs.items()
        if call.rows[name].rule in ("parameter", "one_scale", "mask") and name not in own
    }
    each = {name: stacked(name) for name in inputs if name not in shared}
    if _can_join(call, each):
        return _joined(call, each, shared)
    everything = {name: each[name] if name in each else stacked(name) for name in inputs}
    return run(call.mapped_over(axis.name), everything)


def _can_join(call: Call, each: Arrays) -> bool:
    if call.repeats or call.operator == "batch" or each.keys() & {"fixed_scale", SEGMENTS}:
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
    if WHERE in shared and not replaced:
        shared = {**shared, WHERE: shared[WHERE][None]}
    return {
        name: jnp.expand_dims(result, replaced).squeeze(absent_axes(call.rows[name].model or name))
        for name, result in run(call, {**inputs, **shared}).items()
    }


def by_repeating(
    primitive: Primitive, axis: Any, arrays: Any, dims: Any, *, call: Call, types: Any, **rest: Any
) -> tuple[list[jax.Array], list[int | None]]:
    """The rule of the derivatives' primitives, which map the axis again when they are used."""
    if all(dim is None for dim in dims):
        results = primitive.bind(*arrays, call=call.alike_along(axis.name), types=types, **rest)
        return results, [None] * len(types)
    size, mesh_axis = axis.size, axis.explicit_mesh_axis
    arrays = [
        batching.bdim_at_front(*each, size, mesh_axis) for each in zip(arrays, dims, strict=True)
    ]
    types = tuple(unmapped_aval(size, 0, kind, mesh_axis) for kind in types)
    results = primitive.bind(*arrays, call=call.mapped_over(axis.name), types=types, **rest)
    return results, [0] * len(types)


def for_each_repeat(call: Call, function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` takes the call without its leading axes, and then arrays."""
    function = functools.partial(function, call.but(repeated_axes=()))
    for name in reversed(call.repeated_axes):
        function = jax.vmap(function, axis_name=name)
    return function


batching.fancy_primitive_batchers[norm_p] = _batched
