"""The public functions. Each is documented by its namesake in `pynorm`."""

from collections.abc import Hashable
from typing import Any

from jax import Array
from jax.typing import ArrayLike

from pynorm import _core
from pynorm._binding._results import Activation, Axis, DType, EpsMode, GateActivation
from pynorm.jax._call import SCALE, TOTAL, Y
from pynorm.jax._forward import as_array, forward


def layer_norm(
    x: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    axis: Axis = -1,
    eps: float = 1e-5,
    weight_offset: float = 0.0,
    activation: Activation = None,
    negative_slope: float = 0.01,
    dtype: DType = None,
) -> Array:
    """y = (x - mean) * rstd * weight + bias, over `axis`. See `pynorm.layer_norm`.

    >>> pynorm.jax.layer_norm([1.0, 3.0], eps=0)
    Array([-1.,  1.], dtype=float32)
    """
    norm = _core.norm(
        "layer",
        eps,
        axis=axis,
        weight_offset=weight_offset,
        dtype=dtype,
        activation=activation,
        negative_slope=negative_slope,
    )
    return forward(norm, (Y,), x, weight=weight, bias=bias)[Y]


def rms_norm(
    x: ArrayLike,
    weight: ArrayLike | None = None,
    *,
    axis: Axis = -1,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    activation: Activation = None,
    negative_slope: float = 0.01,
    bias: ArrayLike | None = None,
    dtype: DType = None,
) -> Array:
    """y = x * rstd * (weight + weight_offset) + bias, over `axis`. See `pynorm.rms_norm`.

    >>> pynorm.jax.rms_norm([2.0, -2.0], [1.0, 3.0], eps=0)
    Array([ 1., -3.], dtype=float32)
    """
    norm = _core.norm(
        "rms",
        eps,
        axis=axis,
        weight_offset=weight_offset,
        dtype=dtype,
        activation=activation,
        negative_slope=negative_slope,
    )
    return forward(norm, (Y,), x, weight=weight, bias=bias)[Y]


def l2_normalize(
    x: ArrayLike,
    *,
    axis: Axis = -1,
    eps: float = 1e-10,
    eps_mode: EpsMode = "add",
    dtype: DType = None,
) -> Array:
    """x with unit length over `axis`. See `pynorm.l2_normalize`.

    >>> pynorm.jax.l2_normalize([0.0, 4.0], eps=0)
    Array([0., 1.], dtype=float32)
    """
    norm = _core.norm("l2", eps, axis=axis, eps_mode=eps_mode, dtype=dtype)
    return forward(norm, (Y,), x)[Y]


def add_layer_norm(
    x: ArrayLike,
    residual: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    axis: Axis = -1,
    eps: float = 1e-5,
    weight_offset: float = 0.0,
    activation: Activation = None,
    negative_slope: float = 0.01,
    dtype: DType = None,
    total_dtype: DType = None,
) -> tuple[Array, Array]:
    """The layer norm of total = x + residual, and total. See `pynorm.add_layer_norm`.

    >>> pynorm.jax.add_layer_norm([1.0, 1.0], [0.0, 2.0], eps=0)
    (Array([-1.,  1.], dtype=float32), Array([1., 3.], dtype=float32))
    """
    norm = _core.norm(
        "layer",
        eps,
        axis=axis,
        weight_offset=weight_offset,
        dtype=dtype,
        total_dtype=total_dtype,
        activation=activation,
        negative_slope=negative_slope,
    )
    return _added(norm, x, residual, weight, bias)


def add_rms_norm(
    x: ArrayLike,
    residual: ArrayLike,
    weight: ArrayLike | None = None,
    *,
    axis: Axis = -1,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    activation: Activation = None,
    negative_slope: float = 0.01,
    bias: ArrayLike | None = None,
    dtype: DType = None,
    total_dtype: DType = None,
) -> tuple[Array, Array]:
    """The RMS norm of total = x + residual, and total. See `pynorm.add_rms_norm`.

    >>> pynorm.jax.add_rms_norm([1.0, 0.0], [1.0, 2.0], eps=0)
    (Array([1., 1.], dtype=float32), Array([2., 2.], dtype=float32))
    """
    norm = _core.norm(
        "rms",
        eps,
        axis=axis,
        weight_offset=weight_offset,
        dtype=dtype,
        total_dtype=total_dtype,
        activation=activation,
        negative_slope=negative_slope,
    )
    return _added(norm, x, residual, weight, bias)


def _added(norm: _core.Norm, x: Any, residual: Any, weight: Any, bias: Any) -> tuple[Array, Array]:
    residual = as_array("residual", residual)
    results = forward(norm, (Y, TOTAL), x, weight=weight, bias=bias, residual=residual)
    return results[Y], results[TOTAL]


def gated_rms_norm(
    x: ArrayLike,
    gate: ArrayLike,
    weight: ArrayLike | None = None,
    *,
    axis: Axis = -1,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    activation: GateActivation = "silu",
    gate_first: bool = False,
    dtype: DType = None,
) -> Array:
    """RMS norm, with activation(gate) multiplying y or x. See `pynorm.gated_rms_norm`.

    >>> pynorm.jax.gated_rms_norm([2.0, -2.0], [0.0, 0.0], eps=0, activation="sigmoid")
    Array([ 0.5, -0.5], dtype=float32)
    """
    norm = _core.norm(
        "rms",
        eps,
        axis=axis,
        weight_offset=weight_offset,
        dtype=dtype,
        gate_activation=activation,
        gate_first=gate_first,
    )
    return forward(norm, (Y,), x, weight=weight, gate=as_array("gate", gate))[Y]


def quantized_rms_norm(
    x: ArrayLike,
    weight: ArrayLike | None = None,
    *,
    bias: ArrayLike | None = None,
    dtype: DType,
    residual: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    block: int | None = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    activation: Activation = None,
    negative_slope: float = 0.01,
    total_dtype: DType = None,
) -> tuple[Array, ...]:
    """An 8-bit RMS norm, its scale, and any total. See `pynorm.quantized_rms_norm`.

    >>> pynorm.jax.quantized_rms_norm([2.0, 2.0], [5.0, 127.0], dtype="int8", eps=0)
    (Array([  5, 127], dtype=int8), Array([1.], dtype=float32))
    """
    norm = _core.norm(
        "rms",
        eps,
        weight_offset=weight_offset,
        total_dtype=total_dtype,
        activation=activation,
        negative_slope=negative_slope,
        dtype=dtype,
        quantizes=True,
        block=block,
    )
    return _quantized(norm, x, weight, bias, residual, scale)


def quantized_layer_norm(
    x: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    dtype: DType,
    residual: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    block: int | None = None,
    eps: float = 1e-5,
    weight_offset: float = 0.0,
    activation: Activation = None,
    negative_slope: float = 0.01,
    total_dtype: DType = None,
) -> tuple[Array, ...]:
    """An 8-bit layer norm, its scale, and any total. See `pynorm.quantized_layer_norm`.

    >>> pynorm.jax.quantized_layer_norm([1.0, 3.0], dtype="int8", scale=0.125, eps=0)[0]
    Array([-8,  8], dtype=int8)
    """
    norm = _core.norm(
        "layer",
        eps,
        weight_offset=weight_offset,
        total_dtype=total_dtype,
        activation=activation,
        negative_slope=negative_slope,
        dtype=dtype,
        quantizes=True,
        block=block,
    )
    return _quantized(norm, x, weight, bias, residual, scale)


def _quantized(
    norm: _core.Norm, x: Any, weight: Any, bias: Any, residual: Any, scale: Any
) -> tuple[Array, ...]:
    given = {} if scale is None else {SCALE: as_array("scale", scale)}
    returned = (Y, SCALE) if residual is None else (Y, SCALE, TOTAL)
    written = tuple(name for name in returned if name not in given)
    results = forward(
        norm, written, x, weight=weight, bias=bias, residual=residual, fixed_scale=given.get(SCALE)
    )
    return tuple({**results, **given}[name] for name in returned)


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
    dtype: DType = None,
) -> Array:
    """Normalizes each sample's groups of adjacent channels. See `pynorm.group_norm`.

    >>> pynorm.jax.group_norm([[1.0, 3.0, 9.0, 5.0]], 2, eps=0, activation="relu")
    Array([[0., 1., 1., 0.]], dtype=float32)
    """
    norm = _core.norm(
        "group",
        eps,
        num_groups=num_groups,
        channel_axis=channel_axis,
        activation=activation,
        weight_offset=weight_offset,
        dtype=dtype,
        negative_slope=negative_slope,
    )
    return forward(norm, (Y,), x, weight=weight, bias=bias, skip=skip)[Y]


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
    dtype: DType = None,
) -> Array:
    """Normalizes each sample's channels. See `pynorm.instance_norm`.

    >>> pynorm.jax.instance_norm([[[1.0, 3.0]]], eps=0)
    Array([[[-1.,  1.]]], dtype=float32)
    """
    norm = _core.norm(
        "instance",
        eps,
        channel_axis=channel_axis,
        activation=activation,
        weight_offset=weight_offset,
        dtype=dtype,
        negative_slope=negative_slope,
    )
    return forward(norm, (Y,), x, weight=weight, bias=bias, skip=skip)[Y]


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
    dtype: DType = None,
) -> Any:
    """Normalizes each channel over the batch. See `pynorm.batch_norm`.

    Returns y; or, in training with running statistics, y and the new running_mean and running_var.
    Those are state: no gradient flows into or out of them.

    >>> pynorm.jax.batch_norm([[1.0], [3.0]], training=True, running_mean=[0.0])[1]
    Array([0.2], dtype=float32)
    """
    norm = _core.norm(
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
    return _batch_norm(norm, x, training, running, weight=weight, bias=bias, skip=skip)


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
    norm = _core.norm(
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
    others = {"weight": weight, "bias": bias, "skip": skip, "axis_name": axis_name}
    return _batch_norm(norm, x, training, running, **others)


def _batch_norm(
    norm: _core.Norm, x: Any, training: bool, running: dict[str, Any], **others: Any
) -> Any:
    updated = [name for name, array in running.items() if training and array is not None]
    results = forward(norm, (Y, *updated), x, **running, **others)
    return (results[Y], *map(results.get, running)) if updated else results[Y]
