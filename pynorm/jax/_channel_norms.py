"""Group, instance and batch norm. Each is documented by its namesake in `pynorm`."""

from collections.abc import Hashable
from typing import Any

from jax import Array
from jax.typing import ArrayLike

from pynorm._binding._results import Activation, DType
from pynorm.jax._call import Y
from pynorm.jax._forward import forward
from pynorm.jax._norm import Norm


def group_norm(
    x: ArrayLike,
    num_groups: int,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    channel_axis: int = 1,
    eps: float = 1e-5,
    activation: Activation = None,
    negative_slope: float = 0.01,
    weight_offset: float = 0.0,
    skip: ArrayLike | None = None,
    where: ArrayLike | None = None,
    segments: ArrayLike | None = None,
    dtype: DType = None,
) -> Array:
    """Normalizes each sample's groups of adjacent channels. See `pynorm.group_norm`.

    >>> pynorm.jax.group_norm([[1.0, 3.0, 9.0, 5.0]], 2, eps=0, activation="relu")
    Array([[0., 1., 1., 0.]], dtype=float32)
    """
    norm = Norm(
        "group",
        eps,
        num_groups=num_groups,
        channel_axis=channel_axis,
        activation=activation,
        weight_offset=weight_offset,
        dtype=dtype,
        negative_slope=negative_slope,
    )
    others: dict[str, Any] = {"weight": weight, "bias": bias, "skip": skip}
    return forward(norm, (Y,), x, **others, where=where, segments=segments)[Y]


def instance_norm(
    x: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    channel_axis: int = 1,
    eps: float = 1e-5,
    activation: Activation = None,
    negative_slope: float = 0.01,
    weight_offset: float = 0.0,
    skip: ArrayLike | None = None,
    where: ArrayLike | None = None,
    segments: ArrayLike | None = None,
    dtype: DType = None,
) -> Array:
    """Normalizes each sample's channels. See `pynorm.instance_norm`.

    >>> pynorm.jax.instance_norm([[[1.0, 3.0]]], eps=0)
    Array([[[-1.,  1.]]], dtype=float32)
    """
    norm = Norm(
        "instance",
        eps,
        channel_axis=channel_axis,
        activation=activation,
        weight_offset=weight_offset,
        dtype=dtype,
        negative_slope=negative_slope,
    )
    others: dict[str, Any] = {"weight": weight, "bias": bias, "skip": skip}
    return forward(norm, (Y,), x, **others, where=where, segments=segments)[Y]


def batch_norm(
    x: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    training: bool,
    running_mean: ArrayLike | None = None,
    running_var: ArrayLike | None = None,
    momentum: float = 0.1,
    unbiased: bool = True,
    channel_axis: int = 1,
    eps: float = 1e-5,
    activation: Activation = None,
    negative_slope: float = 0.01,
    skip: ArrayLike | None = None,
    where: ArrayLike | None = None,
    dtype: DType = None,
) -> Any:
    """Normalizes each channel over the batch. See `pynorm.batch_norm`.

    Returns y; or, in training with running statistics, y and the new running_mean and running_var.
    Running statistics are state: no gradient flows into or out of them, in either mode.

    >>> pynorm.jax.batch_norm([[1.0], [3.0]], training=True, running_mean=[0.0])[1]
    Array([0.2], dtype=float32)
    """
    norm = Norm(
        "batch",
        eps,
        training=training,
        channel_axis=channel_axis,
        activation=activation,
        momentum=momentum,
        unbiased=unbiased,
        dtype=dtype,
        negative_slope=negative_slope,
    )
    running = {"running_mean": running_mean, "running_var": running_var}
    return _batch_norm(norm, x, training, running, weight=weight, bias=bias, skip=skip, where=where)


def sync_batch_norm(
    x: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    axis_name: Hashable,
    training: bool,
    running_mean: ArrayLike | None = None,
    running_var: ArrayLike | None = None,
    momentum: float = 0.1,
    unbiased: bool = True,
    channel_axis: int = 1,
    eps: float = 1e-5,
    activation: Activation = None,
    negative_slope: float = 0.01,
    skip: ArrayLike | None = None,
    where: ArrayLike | None = None,
    dtype: DType = None,
) -> Any:
    """This rank's part of what `batch_norm` gives on the samples of all ranks along `axis_name`.

    That is an axis of shard_map, pmap or vmap, or a tuple of them.

    >>> import jax
    >>> def rank(x):
    ...     return pynorm.jax.sync_batch_norm(x, axis_name="ranks", training=True, eps=0)
    >>> jax.vmap(rank, axis_name="ranks")(np.array([[[1.0]], [[3.0]]])).ravel()
    Array([-1.,  1.], dtype=float32)
    """
    if axis_name is None:
        raise TypeError("axis_name must name an axis of shard_map, pmap or vmap, got None")
    norm = Norm(
        "batch",
        eps,
        training=training,
        channel_axis=channel_axis,
        activation=activation,
        momentum=momentum,
        unbiased=unbiased,
        dtype=dtype,
        negative_slope=negative_slope,
    )
    running = {"running_mean": running_mean, "running_var": running_var}
    others = {"weight": weight, "bias": bias, "skip": skip, "where": where, "axis_name": axis_name}
    return _batch_norm(norm, x, training, running, **others)


def _batch_norm(norm: Norm, x: Any, training: bool, running: dict[str, Any], **others: Any) -> Any:
    updated = [name for name, array in running.items() if training and array is not None]
    results = forward(norm, (Y, *updated), x, **running, **others)
    return (results[Y], *map(results.get, running)) if updated else results[Y]
