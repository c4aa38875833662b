"""Group, instance and batch norm, which have one weight and bias per channel."""

from typing import Any

from pynorm import _core
from pynorm._binding._results import (
    ALL,
    Accumulate,
    Activation,
    Array,
    DType,
    Needs,
    Outputs,
    Stats,
)


def group_norm(
    x: Array,
    num_groups: int,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    channel_axis: int = 1,
    eps: float = 1e-5,
    activation: Activation = None,
    negative_slope: float = 0.01,
    weight_offset: float = 0.0,
    skip: Array | None = None,
    where: Array | None = None,
    segments: Array | None = None,
    stats: Stats | None = None,
    dtype: DType = None,
    out: Array | None = None,
    return_stats: bool = False,
) -> Any:
    """y = activation((x - mean) * rstd * weight + bias + skip), with rstd = 1 / sqrt(var + eps).

    The statistics are over each sample's group of adjacent channels, at all positions. Axis 0 is
    the batch. `weight` and `bias` have a value per channel or per group; or more axes, and then
    broadcast against x along the samples and channels. `weight_offset` is added to a weight that is
    given. `skip` has x's shape, and `activation` is as in `layer_norm`.
    Returns y, in x's dtype or `dtype`, and in `out` if given; with `return_stats`, y and the Stats
    for `group_norm_backward`.

    `where` and `stats` are as in `layer_norm`. With `segments`, x is (total, channels), and those
    S + 1 offsets cut it along axis 0 into S samples of any lengths.

    >>> pynorm.group_norm([[1.0, 3.0, 9.0, 5.0]], 2, eps=0, activation="relu")
    array([[0., 1., 1., 0.]])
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
    return norm.forward(x, out, return_stats, weight, bias, where, segments, stats, skip=skip)


def group_norm_backward(
    dy: Array,
    x: Array,
    stats: Stats,
    num_groups: int,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    channel_axis: int = 1,
    eps: float = 1e-5,
    activation: Activation = None,
    negative_slope: float = 0.01,
    weight_offset: float = 0.0,
    skip: Array | None = None,
    where: Array | None = None,
    segments: Array | None = None,
    frozen: bool = False,
    dtype: DType = None,
    needs: Needs = ALL,
    out: Outputs = None,
    accumulate: Accumulate = False,
) -> Any:
    """The gradients of `group_norm`, from its arguments and statistics.

    dy is multiplied by the activation's slope; the formulas and keywords are then those of
    `layer_norm_backward`, with means over each group. With a `skip` that product is a fourth
    gradient, dskip, and `needs`, `out` and `accumulate` have four entries.

    >>> x, weight = [[1.0, 3.0, 9.0, 5.0]], np.ones(4)
    >>> y, stats = pynorm.group_norm(x, 2, weight, eps=0, return_stats=True)
    >>> pynorm.group_norm_backward(np.ones((1, 4)), x, stats, 2, weight, eps=0).dweight
    array([-1.,  1.,  1., -1.])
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
    return norm.backward(
        dy, x, stats, needs, out, accumulate, weight, bias, where, segments, frozen, skip=skip
    )


def instance_norm(
    x: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    channel_axis: int = 1,
    eps: float = 1e-5,
    activation: Activation = None,
    negative_slope: float = 0.01,
    weight_offset: float = 0.0,
    skip: Array | None = None,
    where: Array | None = None,
    segments: Array | None = None,
    stats: Stats | None = None,
    dtype: DType = None,
    out: Array | None = None,
    return_stats: bool = False,
) -> Any:
    """`group_norm` with one group per channel.

    >>> pynorm.instance_norm([[[1.0, 3.0], [9.0, 5.0]]], eps=0)[0]
    array([[-1.,  1.],
           [ 1., -1.]])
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
    return norm.forward(x, out, return_stats, weight, bias, where, segments, stats, skip=skip)


def instance_norm_backward(
    dy: Array,
    x: Array,
    stats: Stats,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    channel_axis: int = 1,
    eps: float = 1e-5,
    activation: Activation = None,
    negative_slope: float = 0.01,
    weight_offset: float = 0.0,
    skip: Array | None = None,
    where: Array | None = None,
    segments: Array | None = None,
    frozen: bool = False,
    dtype: DType = None,
    needs: Needs = ALL,
    out: Outputs = None,
    accumulate: Accumulate = False,
) -> Any:
    """The gradients of `instance_norm`: `group_norm_backward` with one group per channel.

    >>> x = [[[1.0, 3.0]]]
    >>> y, stats = pynorm.instance_norm(x, bias=[0.0], return_stats=True)
    >>> pynorm.instance_norm_backward([[[2.0, 5.0]]], x, stats, bias=[0.0]).dbias
    array([7.])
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
    return norm.backward(
        dy, x, stats, needs, out, accumulate, weight, bias, where, segments, frozen, skip=skip
    )


def batch_norm(
    x: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    training: bool,
    running_mean: Array | None = None,
    running_var: Array | None = None,
    momentum: float = 0.1,
    unbiased: bool = True,
    channel_axis: int = 1,
    eps: float = 1e-5,
    activation: Activation = None,
    negative_slope: float = 0.01,
    skip: Array | None = None,
    where: Array | None = None,
    stats: Stats | None = None,
    dtype: DType = None,
    out: Array | None = None,
    return_stats: bool = False,
) -> Any:
    """y = activation((x - mean) * rstd * weight + bias + skip), with one statistic per channel.

    Training takes the statistics over all samples and positions, and updates the running ones in
    place where given: running = (1 - momentum) * running + momentum * batch, with the unbiased
    variance unless `unbiased=False`. With `training=False` the running statistics are used.
    `stats` may take their place. Parameters are the same for all samples, and there are no
    segments. Otherwise as `group_norm`.

    >>> mean = np.zeros(1)
    >>> pynorm.batch_norm([[1.0], [3.0]], training=True, running_mean=mean, eps=0).T, mean
    (array([[-1.,  1.]]), array([0.2]))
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
    return norm.forward(
        x,
        out,
        return_stats,
        weight,
        bias,
        where,
        stats=stats,
        running_mean=running_mean,
        running_var=running_var,
        skip=skip,
    )


def batch_norm_backward(
    dy: Array,
    x: Array,
    stats: Stats,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    training: bool,
    channel_axis: int = 1,
    eps: float = 1e-5,
    activation: Activation = None,
    negative_slope: float = 0.01,
    skip: Array | None = None,
    where: Array | None = None,
    frozen: bool = False,
    dtype: DType = None,
    needs: Needs = ALL,
    out: Outputs = None,
    accumulate: Accumulate = False,
) -> Any:
    """The gradients of `batch_norm`: as `group_norm_backward`, with means over each channel.

    With `training=False` the statistics are constants, so dx = dy * weight * rstd.

    >>> x, running = [[1.0], [3.0]], {"running_mean": [0.0], "running_var": [4.0]}
    >>> y, stats = pynorm.batch_norm(x, training=False, eps=0, **running, return_stats=True)
    >>> pynorm.batch_norm_backward([[1.0], [2.0]], x, stats, training=False, eps=0).dx.T
    array([[0.5, 1. ]])
    """
    norm = _core.norm(
        "batch",
        eps,
        training=training,
        channel_axis=channel_axis,
        activation=activation,
        dtype=dtype,
        negative_slope=negative_slope,
    )
    return norm.backward(
        dy, x, stats, needs, out, accumulate, weight, bias, where, None, frozen, skip=skip
    )
