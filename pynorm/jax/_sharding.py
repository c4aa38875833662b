"""Arrays that are spread over devices: each device runs the kernels on its own part."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule, custom_partitioning
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from pynorm.jax._call import MESSAGES, SEGMENTS, Arrays, Call
from pynorm.jax._handlers import call_handler
from pynorm.jax._ranks import ranks_along, with_messages

Shape = tuple[int, ...]
MeshAxes = dict[int | None, tuple[str, ...]]  # by the axis of x that they split


def _separable_axes(call: Call, inputs: Arrays, name: str, shape: Shape) -> list[int | None]:
    """For each axis of an operand, the axis of x that it can be split with, if one."""
    x = inputs["x"]
    free: list[int | None] = [*range(call.repeats)]
    if MESSAGES not in (*inputs, *call.results):
        free += range(x.ndim) if call.operator == "batch" else call.statistics_axes(x.ndim)
    if SEGMENTS in inputs:  # a sample may cross any cut between rows
        free.remove(call.repeats)
    return [
        axis if axis is not None and axis in free and length == x.shape[axis] else None
        for axis, length in zip(call.axes_in_x(name, len(shape), x.ndim), shape, strict=True)
    ]


def in_type(call: Call, inputs: Arrays, name: str, shape: Shape) -> NamedSharding:
    """A result's sharding over explicit mesh axes, which is part of its type."""
    if (model := call.rows[name].model or name) in inputs:
        return inputs[model].sharding
    of_x = inputs["x"].sharding
    if call.rows[name].rule == "full":
        return of_x
    axes = _separable_axes(call, inputs, name, shape)
    return of_x.update(spec=PartitionSpec(*(None if a is None else of_x.spec[a] for a in axes)))


def resharded(array: jax.Array, wanted: NamedSharding) -> jax.Array:
    """Over explicit mesh axes."""
    own = jax.typeof(array).sharding
    if own.spec == wanted.spec:
        return array
    return jax.sharding.reshard(
        array, (own if wanted.mesh.empty else wanted).update(spec=wanted.spec)
    )


def replicated(array: jax.Array) -> jax.Array:
    whole = PartitionSpec(*[None] * array.ndim)
    return resharded(array, jax.typeof(array).sharding.update(spec=whole))


def sharded_along(array: jax.Array, x: jax.Array) -> jax.Array:
    """As x is, but for the axes along which it broadcasts."""
    of_x = jax.typeof(x).sharding
    axes = zip(of_x.spec, array.shape, x.shape, strict=True)
    spec = PartitionSpec(*(names if own == whole else None for names, own, whole in axes))
    return resharded(array, of_x.update(spec=spec))


def partitioned(call: Call, names: Sequence[str], arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """The call's results, with what XLA needs to know so as not to gather the arrays."""
    inputs = dict(zip(names, arrays, strict=True))
    operands: list[tuple[str, Any]] = [*inputs.items(), *call.describe(inputs).items()]
    axes = {name: _separable_axes(call, inputs, name, array.shape) for name, array in operands}

    def on_a_device(split: MeshAxes, *arrays: jax.Array) -> list[jax.Array]:
        return _on_a_device(call, dict(zip(names, arrays, strict=True)), axes, split)

    def on_its_part(split: MeshAxes, *arrays: jax.Array) -> list[jax.Array]:
        # As in a shard_map, or JAX would shard the part again along explicit axes.
        mesh = jax.sharding.get_abstract_mesh()
        manual = mesh.update_axis_types(dict.fromkeys(mesh.axis_names, AxisType.Manual))
        with jax.sharding.use_abstract_mesh(manual):
            return on_a_device(split, *arrays)

    def partition(mesh: Any, placed: Any, _: Any) -> Any:
        # Within a shard_map over some of a mesh's axes, JAX gives the others no names.
        split = {} if mesh.empty else _mesh_axes(placed[names.index("x")], axes["x"])
        shardings = {
            name: NamedSharding(mesh, PartitionSpec(*map(split.get, own)))
            for name, own in axes.items()
        }
        return (
            mesh,
            functools.partial(on_its_part, split),
            [shardings[name] for name in call.results],
            tuple(shardings[name] for name in names),
        )

    # Axes with one label are split together.
    labels = [
        ArrayMapping(*(f"own{i}_{j}" if a is None else f"x{a}" for j, a in enumerate(axes[name])))
        for i, (name, _) in enumerate(operands)
    ]
    rule = SdyShardingRule(tuple(labels[: len(names)]), tuple(labels[len(names) :]))
    whole = custom_partitioning(lambda *arrays: on_a_device({}, *arrays))
    whole.def_partition(partition, lambda *given: partition(*given)[2], sharding_rule=rule)
    return whole(*arrays)


def _mesh_axes(x: jax.ShapeDtypeStruct, separable: Sequence[int | None]) -> MeshAxes:
    split: MeshAxes = {}
    for axis, entry in zip(separable, x.sharding.spec, strict=True):
        names = entry if isinstance(entry, tuple) else (entry,)
        if axis is None or entry is None:
            continue
        # XLA pads uneven parts, and the padding would count as data.
        if x.shape[axis] % math.prod(x.sharding.mesh.shape[name] for name in names) == 0:
            split[axis] = names
    return split


def _on_a_device(
    call: Call, inputs: dict[str, jax.Array], axes: dict[str, list[int | None]], split: MeshAxes
) -> list[jax.Array]:
    def mesh_axes_beyond(own: Sequence[int | None]) -> tuple[str, ...]:
        return tuple(name for axis, names in split.items() if axis not in own for name in names)

    # A parameter's gradient is a sum over the devices that share it, and is rounded after that.
    shared = {
        name: (model, inputs[model].dtype, devices)
        for name in call.results
        if call.rows[name].rule == "parameter"
        and (model := call.rows[name].model)
        and (devices := mesh_axes_beyond(axes[name]))
    }
    for model, dtype, _ in shared.values():
        inputs[model] = inputs[model].astype(jnp.promote_types(dtype, jnp.float32))
    if call.uses_batch_statistics:
        apart = [*range(call.repeats), *call.statistics_axes(inputs["x"].ndim)]
        if ranks := ranks_along(mesh_axes_beyond(apart)):
            inputs = with_messages(call_handler, call, inputs, ranks)
    results = call_handler(call, inputs)
    for name, (_, dtype, devices) in shared.items():
        results[name] = jax.lax.psum(results[name], devices).astype(dtype)
    return [*results.values()]
