"""Layer, RMS and L2 norm. Each is documented by its namesake in `pynorm`."""

from typing import Any

from jax import Array
from jax.typing import ArrayLike

from pynorm._binding._results import Activation, Axis, DType, EpsMode, GateActivation
from pynorm.jax._call import TOTAL, Y
from pynorm.jax._forward import as_array, forward
from pynorm.jax._norm import Norm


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
    where: ArrayLike | None = None,
    dtype: DType = None,
) -> Array:
    """y = (x - mean) * rstd * weight + bias, over `axis`. See `pynorm.layer_norm`.

    >>> pynorm.jax.layer_norm([1.0, 3.0], eps=0)
    Array([-1.,  1.], dtype=float32)
    """
    norm = Norm(
        "layer",
        eps,
        axis=axis,
        weight_offset=weight_offset,
        dtype=dtype,
        activation=activation,
        negative_slope=negative_slope,
    )
    return forward(norm, (Y,), x, weight=weight, bias=bias, where=where)[Y]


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
    where: ArrayLike | None = None,
    dtype: DType = None,
) -> Array:
    """y = x * rstd * (weight + weight_offset) + bias, over `axis`. See `pynorm.rms_norm`.

    >>> pynorm.jax.rms_norm([2.0, -2.0], [1.0, 3.0], eps=0)
    Array([ 1., -3.], dtype=float32)
    """
    norm = Norm(
        "rms",
        eps,
        axis=axis,
        weight_offset=weight_offset,
        dtype=dtype,
        activation=activation,
        negative_slope=negative_slope,
    )
    return forward(norm, (Y,), x, weight=weight, bias=bias, where=where)[Y]


def l2_normalize(
    x: ArrayLike,
    *,
    axis: Axis = -1,
    eps: float = 1e-10,
    eps_mode: EpsMode = "add",
    where: ArrayLike | None = None,
    dtype: DType = None,
) -> Array:
    """x with unit length over `axis`. See `pynorm.l2_normalize`.

    >>> pynorm.jax.l2_normalize([0.0, 4.0], eps=0)
    Array([0., 1.], dtype=float32)
    """
    norm = Norm("l2", eps, axis=axis, eps_mode=eps_mode, dtype=dtype)
    return forward(norm, (Y,), x, where=where)[Y]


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
    norm = Norm(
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
    norm = Norm(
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


def _added(norm: Norm, x: Any, residual: Any, weight: Any, bias: Any) -> tuple[Array, Array]:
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
    norm = Norm(
        "rms",
        eps,
        axis=axis,
        weight_offset=weight_offset,
        dtype=dtype,
        gate_activation=activation,
        gate_first=gate_first,
    )
    return forward(norm, (Y,), x, weight=weight, gate=as_array("gate", gate))[Y]
