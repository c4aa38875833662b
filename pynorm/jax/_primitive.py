"""The one JAX primitive behind every call, forward or backward.

Its rules for derivatives, vmap and several devices have a file each.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax._src.dispatch import prim_requires_devices_during_lowering
from jax.extend.core import Primitive
from jax.interpreters import mlir, xla

from pynorm.jax import _handlers, _sharding
from pynorm.jax._call import Arrays, Call

norm_p = Primitive("pynorm")
norm_p.multiple_results = True


def run(call: Call, inputs: Arrays) -> dict[str, jax.Array]:
    results = norm_p.bind(*varying_alike(inputs).values(), call=call, names=tuple(inputs))
    return dict(zip(call.results, results, strict=True))


def varying_alike(arrays: Arrays) -> dict[str, jax.Array]:
    """Under shard_map, lets all vary where one does. That sums a shared parameter's gradient."""
    own = {name: jax.typeof(array).manual_axis_type.varying for name, array in arrays.items()}
    everyone = frozenset().union(*own.values())
    return {
        name: jax.lax.pcast(array, tuple(everyone - own[name]), to="varying")
        if own[name] != everyone
        else array
        for name, array in arrays.items()
    }


def _result_types(*types: Any, call: Call, names: tuple[str, ...]) -> list[Any]:
    inputs = dict(zip(names, types, strict=True))
    return [
        inputs["x"].update(
            shape=result.shape,
            dtype=result.dtype,
            weak_type=False,
            sharding=_sharding.in_type(call, inputs, name, result.shape),
        )
        for name, result in call.describe(inputs).items()
    ]


def _lower(context: Any, *values: Any, platform: str, call: Call, names: tuple[str, ...]) -> Any:
    def results(*arrays: jax.Array) -> Sequence[jax.Array]:
        return _sharding.partitioned(call, names, arrays)

    _handlers.register(platform)
    return mlir.lower_fun(results, multiple_results=True)(context, *values)


def may_be_partitioned(primitive: Primitive) -> None:
    """For one that lowers to custom_partitioning. JAX has no public name for this."""
    prim_requires_devices_during_lowering.add(primitive)


norm_p.def_impl(functools.partial(xla.apply_primitive, norm_p))
norm_p.def_abstract_eval(_result_types)
mlir.register_lowering(norm_p, functools.partial(_lower, platform="cpu"), "cpu")
mlir.register_lowering(norm_p, functools.partial(_lower, platform="CUDA"), "cuda")
may_be_partitioned(norm_p)
