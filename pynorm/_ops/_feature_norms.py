"""Layer, RMS and L2 norm, whose parameters run along the normalized axes."""

from typing import Any

from pynorm import _core
from pynorm._binding._libraries import missing
from pynorm._binding._results import (
    ALL,
    Accumulate,
    Activation,
    Array,
    Axis,
    DType,
    EpsMode,
    Gradients,
    Needs,
    Outputs,
    Stats,
)


def layer_norm(
    x: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    axis: Axis = -1,
    eps: float = 1e-5,
    weight_offset: float = 0.0,
    activation: Activation = None,
    negative_slope: float = 0.01,
    where: Array | None = None,
    stats: Stats | None = None,
    dtype: DType = None,
    out: Array | None = None,
    return_stats: bool = False,
) -> Any:
    """y = activation((x - mean) * rstd * weight + bias), with rstd = 1 / sqrt(var + eps).

    The mean and the biased variance are taken over `axis`, an int or a tuple. `weight` and `bias`
    have the shape of those axes, or more axes, and then broadcast against x. `weight_offset` is
    added to a weight that is given. `activation` is None, "relu", "leaky_relu" with its
    `negative_slope`, "silu", "gelu" or "gelu_tanh". Returns y, in x's dtype or `dtype`, and in
    `out` if given; with `return_stats`, y and the Stats for `layer_norm_backward`.

    `where` is a boolean array that broadcasts against x. Values where it is false do not count,
    and y is 0 there. `stats`, such as those of `moments`, are used in place of x's own.

    >>> pynorm.layer_norm([[1.0, 3.0]], eps=0)
    array([[-1.,  1.]])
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
    return norm.forward(x, out, return_stats, weight, bias, where, None, stats)


def layer_norm_backward(
    dy: Array,
    x: Array,
    stats: Stats,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    axis: Axis = -1,
    eps: float = 1e-5,
    weight_offset: float = 0.0,
    activation: Activation = None,
    negative_slope: float = 0.01,
    where: Array | None = None,
    frozen: bool = False,
    dtype: DType = None,
    needs: Needs = ALL,
    out: Outputs = None,
    accumulate: Accumulate = False,
) -> Gradients:
    """The gradients of `layer_norm`, from its arguments and statistics.

    With x̂ = (x - mean) * rstd and g = dy * weight: dx = rstd * (g - mean(g) - x̂ * mean(g * x̂)),
    dweight = Σ dy * x̂ and dbias = Σ dy, once dy is multiplied by any activation's slope. In every
    backward call, a False in `needs` skips that gradient, `out` is (dx, dweight, dbias) with any of
    them None, and `accumulate` (one bool or three) adds into `out`. Pass `frozen=True` if the
    forward call was given its `stats`, which are then constants.

    >>> x, weight = [[1.0, 3.0]], [1.0, 1.0]
    >>> y, stats = pynorm.layer_norm(x, weight, eps=0, return_stats=True)
    >>> pynorm.layer_norm_backward([[2.0, 5.0]], x, stats, weight, eps=0).dweight
    array([-2.,  5.])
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
    return norm.backward(dy, x, stats, needs, out, accumulate, weight, bias, where, None, frozen)


def rms_norm(
    x: Array,
    weight: Array | None = None,
    *,
    axis: Axis = -1,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    activation: Activation = None,
    negative_slope: float = 0.01,
    bias: Array | None = None,
    where: Array | None = None,
    stats: Stats | None = None,
    dtype: DType = None,
    out: Array | None = None,
    return_stats: bool = False,
) -> Any:
    """y = x * rstd * (weight + weight_offset), with rstd = 1 / sqrt(mean(x²) + eps) over `axis`.

    Without a weight the scale is 1, whatever the offset. A `bias` is added next, and an
    `activation` comes last. Otherwise as `layer_norm`.

    >>> pynorm.rms_norm([1.0, 7.0], [0.0, 1.0], eps=0, weight_offset=1)
    array([0.2, 2.8])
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
    return norm.forward(x, out, return_stats, weight, bias, where, None, stats)


def rms_norm_backward(
    dy: Array,
    x: Array,
    stats: Stats,
    weight: Array | None = None,
    *,
    axis: Axis = -1,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    activation: Activation = None,
    negative_slope: float = 0.01,
    bias: Array | None = None,
    where: Array | None = None,
    frozen: bool = False,
    dtype: DType = None,
    needs: Needs = ALL,
    out: Outputs = None,
    accumulate: Accumulate = False,
) -> Gradients:
    """The gradients of `rms_norm`; see `layer_norm_backward` for the keywords.

    With x̂ = x * rstd and g = dy * (weight + weight_offset): dx = rstd * (g - x̂ * mean(g * x̂)) and
    dweight = Σ dy * x̂.

    >>> y, stats = pynorm.rms_norm([2.0, 2.0], eps=0, return_stats=True)
    >>> pynorm.rms_norm_backward([1.0, 0.0], [2.0, 2.0], stats, eps=0).dx
    array([ 0.25, -0.25])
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
    return norm.backward(dy, x, stats, needs, out, accumulate, weight, bias, where, None, frozen)


def l2_normalize(
    x: Array,
    *,
    axis: Axis = -1,
    eps: float = 1e-10,
    eps_mode: EpsMode = "add",
    where: Array | None = None,
    stats: Stats | None = None,
    dtype: DType = None,
    out: Array | None = None,
    return_stats: bool = False,
) -> Any:
    """y = x * rstd, which has unit length over `axis`.

    rstd is 1 / sqrt(sum(x²) + eps) for `eps_mode="add"` and 1 / max(sqrt(sum(x²)), eps) for "max".
    Otherwise as `layer_norm`.

    >>> pynorm.l2_normalize([3.0, 4.0])
    array([0.6, 0.8])
    """
    norm = _core.norm("l2", eps, axis=axis, eps_mode=eps_mode, dtype=dtype)
    return norm.forward(x, out, return_stats, where=where, stats=stats)


def l2_normalize_backward(
    dy: Array,
    x: Array,
    stats: Stats,
    *,
    axis: Axis = -1,
    eps: float = 1e-10,
    eps_mode: EpsMode = "add",
    from_output: bool = False,
    where: Array | None = None,
    frozen: bool = False,
    dtype: DType = None,
    needs: Needs = ALL,
    out: Outputs = None,
    accumulate: Accumulate = False,
) -> Gradients:
    """The gradient of `l2_normalize`: dx = rstd * (dy - y * sum(dy * y)).

    A norm that "max" clamped is a constant, so there dx = rstd * dy. With `from_output`, pass y in
    place of x. See `layer_norm_backward` for the other keywords.

    >>> y, stats = pynorm.l2_normalize([3.0, 4.0], return_stats=True)
    >>> pynorm.l2_normalize_backward([5.0, 0.0], y, stats, from_output=True).dx
    array([ 0.64, -0.48])
    """
    norm = _core.norm("l2", eps, axis=axis, eps_mode=eps_mode, dtype=dtype)
    return norm.backward(
        dy, x, stats, needs, out, accumulate, where=where, frozen=frozen, from_output=from_output
    )


def add_layer_norm(
    x: Array,
    residual: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    axis: Axis = -1,
    eps: float = 1e-5,
    weight_offset: float = 0.0,
    activation: Activation = None,
    negative_slope: float = 0.01,
    dtype: DType = None,
    total_dtype: DType = None,
    out: Outputs = None,
    return_stats: bool = False,
) -> Any:
    """total = x + residual, and y = layer_norm(total), in one pass.

    total is rounded to x's dtype, or to `total_dtype`, and y is the norm of that. Returns y and
    total, then the Stats with `return_stats`. `out` is the pair (y, total).

    >>> pynorm.add_layer_norm([1.0, 1.0], [0.0, 2.0], eps=0)
    (array([-1.,  1.]), array([1., 3.]))
    """
    if residual is None:
        raise missing("residual")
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
    return norm.forward(x, out, return_stats, weight, bias, residual=residual)


def add_layer_norm_backward(
    dy: Array,
    total: Array,
    stats: Stats,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    dtotal: Array | None = None,
    axis: Axis = -1,
    eps: float = 1e-5,
    weight_offset: float = 0.0,
    activation: Activation = None,
    negative_slope: float = 0.01,
    dtype: DType = None,
    total_dtype: DType = None,
    needs: Needs = ALL,
    out: Outputs = None,
    accumulate: Accumulate = False,
) -> Gradients:
    """`layer_norm_backward` at `total`, with `dtotal` added into dx.

    dx is the gradient of both x and residual, and has total's dtype.

    >>> y, total, stats = pynorm.add_layer_norm([1.0, 1.0], [0.0, 2.0], return_stats=True)
    >>> pynorm.add_layer_norm_backward([1.0, 1.0], total, stats, dtotal=[4.0, 5.0]).dx
    array([4., 5.])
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
    return norm.backward(dy, total, stats, needs, out, accumulate, weight, bias, dtotal=dtotal)


def add_rms_norm(
    x: Array,
    residual: Array,
    weight: Array | None = None,
    *,
    axis: Axis = -1,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    activation: Activation = None,
    negative_slope: float = 0.01,
    bias: Array | None = None,
    dtype: DType = None,
    total_dtype: DType = None,
    out: Outputs = None,
    return_stats: bool = False,
) -> Any:
    """total = x + residual, and y = rms_norm(total), in one pass.

    Rounds and returns as `add_layer_norm` does.

    >>> pynorm.add_rms_norm([1.0, 3.0], [0.0, 4.0], eps=0)
    (array([0.2, 1.4]), array([1., 7.]))
    """
    if residual is None:
        raise missing("residual")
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
    return norm.forward(x, out, return_stats, weight, bias, residual=residual)


def add_rms_norm_backward(
    dy: Array,
    total: Array,
    stats: Stats,
    weight: Array | None = None,
    *,
    dtotal: Array | None = None,
    axis: Axis = -1,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    activation: Activation = None,
    negative_slope: float = 0.01,
    bias: Array | None = None,
    dtype: DType = None,
    total_dtype: DType = None,
    needs: Needs = ALL,
    out: Outputs = None,
    accumulate: Accumulate = False,
) -> Gradients:
    """`rms_norm_backward` at `total`, with `dtotal` added into dx.

    dx is the gradient of both x and residual, and has total's dtype.

    >>> y, total, stats = pynorm.add_rms_norm([1.0, 1.0], [1.0, 1.0], return_stats=True)
    >>> pynorm.add_rms_norm_backward([1.0, -1.0], total, stats, dtotal=[1.0, 1.0]).dx.round(3)
    array([1.5, 0.5])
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
    return norm.backward(dy, total, stats, needs, out, accumulate, weight, bias, dtotal=dtotal)
