"""MXNet's four operators and their backward calls."""

import logging
import numbers
from typing import Any

from pynorm import _core
from pynorm._binding._results import Array, Gradients, Outputs, Stats
from pynorm._ops import _channel_norms, _feature_norms
from pynorm.distributed._communicator import Communicator, Link
from pynorm.mxnet._conventions import (
    Requests,
    Shape,
    checked_axis,
    collapsed,
    expect_shape,
    float64,
    gradient_keywords,
    indexable,
    reciprocal,
    rstd_from,
    shape_with_axes,
    temporary,
    without,
)

_LOG = logging.getLogger("pynorm.mxnet")


def LayerNorm(
    data: Array,
    gamma: Array,
    beta: Array,
    axis: int = -1,
    eps: float = 1e-5,
    output_mean_var: bool = False,
) -> Any:
    """out = (data - mean) / std * gamma + beta along `axis`, with std = sqrt(var + eps).

    Returns out; with `output_mean_var`, also mean and std, in which `axis` has length 1.

    >>> pynorm.mxnet.LayerNorm([[1.0, 5.0]], [1.0, 1.0], [0.0, 0.0], eps=0, output_mean_var=True)
    (array([[-1.,  1.]]), array([[3.]]), array([[2.]]))
    """
    shape = _core.shape_of("data", data)
    axis = checked_axis(axis, shape)
    expect_shape((shape[axis],), gamma=gamma, beta=beta)
    if not output_mean_var:
        return _feature_norms.layer_norm(data, gamma, beta, axis=axis, eps=eps)
    out, stats = _feature_norms.layer_norm(data, gamma, beta, axis=axis, eps=eps, return_stats=True)
    kept = collapsed([axis], shape)
    return out, stats.mean.reshape(kept), reciprocal("std", stats.rstd.reshape(kept), kept)


def LayerNorm_backward(
    out_grad: Array,
    data: Array,
    gamma: Array,
    mean: Array,
    std: Array,
    axis: int = -1,
    *,
    out: Outputs = None,
    req: Requests = "write",
) -> Gradients:
    """The gradients of data, gamma and beta, by the formulas of `pynorm.layer_norm_backward`.

    `req`, for all or for each, is "write", "add" (into that array of `out`) or "null" (skip it).

    >>> data, gamma, mean, std = [[1.0, 5.0]], [1.0, 1.0], [[3.0]], [[2.0]]
    >>> pynorm.mxnet.LayerNorm_backward([[2.0, 7.0]], data, gamma, mean, std).dweight
    array([-2.,  7.])
    """
    shape = _core.shape_of("data", data)
    axis = checked_axis(axis, shape)
    expect_shape(shape, out_grad=out_grad)
    expect_shape((shape[axis],), gamma=gamma)
    expect_shape(collapsed([axis], shape), mean=mean, std=std)
    rows = without([axis], shape)
    stats = Stats(float64("mean", mean).reshape(rows), reciprocal("std", std, rows))
    # Beta's gradient does not depend on beta, so gamma stands in for it.
    return _feature_norms.layer_norm_backward(
        out_grad, data, stats, gamma, gamma, axis=axis, **gradient_keywords(req, out)
    )


def GroupNorm(
    data: Array,
    gamma: Array,
    beta: Array,
    num_groups: int = 1,
    eps: float = 1e-5,
    output_mean_var: bool = False,
) -> Any:
    """out = (data - mean) / std * gamma + beta over each sample's group of channels.

    gamma and beta have one value per group. Returns out; with `output_mean_var`, also mean and
    std = sqrt(var + eps), of shape (N, num_groups).

    >>> pynorm.mxnet.GroupNorm([[[1.0], [5.0]]], [3.0], [0.0], eps=0).ravel()
    array([-3.,  3.])
    """
    norm = _core.norm("group", eps, num_groups=num_groups)
    shape = shape_with_axes("data", data, 3, "GroupNorm")
    expect_shape((num_groups,), gamma=gamma, beta=beta)
    if not output_mean_var:
        return norm.forward(data, None, False, weight=gamma, bias=beta)
    out, stats = norm.forward(data, None, True, weight=gamma, bias=beta)
    return out, stats.mean, reciprocal("std", stats.rstd, (shape[0], num_groups))


def GroupNorm_backward(
    out_grad: Array,
    data: Array,
    gamma: Array,
    mean: Array,
    std: Array,
    num_groups: int = 1,
    *,
    out: Outputs = None,
    req: Requests = "write",
) -> Gradients:
    """As `LayerNorm_backward`, by the formulas of `pynorm.group_norm_backward`.

    >>> data, gamma, mean, std = [[[1.0], [5.0]]], [3.0], [[3.0]], [[2.0]]
    >>> pynorm.mxnet.GroupNorm_backward([[[2.0], [7.0]]], data, gamma, mean, std).dbias
    array([9.])
    """
    shape = shape_with_axes("data", data, 3, "GroupNorm")
    expect_shape(shape, out_grad=out_grad)
    expect_shape((num_groups,), gamma=gamma)
    expect_shape((shape[0], num_groups), mean=mean, std=std)
    stats = Stats(mean, reciprocal("std", std, _core.shape_of("std", std)))
    return _channel_norms.group_norm_backward(
        out_grad, data, stats, num_groups, gamma, gamma, **gradient_keywords(req, out)
    )


def _l2_geometry(name: str, data: Array, mode: str) -> tuple[Shape, Shape, Shape]:
    """The shape of data, the axes of `mode`, and the shape of the norm."""
    if mode not in ("instance", "channel", "spatial"):
        raise ValueError(f"mode must be 'instance', 'channel' or 'spatial', got {mode!r}")
    shape = shape_with_axes(name, data, 1 if mode == "instance" else 3, f"mode {mode!r}")
    if mode == "channel":
        return shape, (1,), collapsed([1], shape)
    first = 1 if mode == "instance" else 2
    return shape, tuple(range(first, len(shape))), shape[:first]


def _column(name: str, array: Array | None) -> Array | None:
    return None if array is None else indexable(name, array)[:, None]


def L2Normalization(
    data: Array, eps: float = 1e-10, mode: str = "instance", output_norm: bool = False
) -> Any:
    """out = data / norm, with norm = sqrt(sum(data²) + eps).

    The sum is over all axes but 0 for "instance", axis 1 for "channel", and axes 2 and up for
    "spatial". Returns out; with `output_norm`, also norm, of shape (N,), (N, 1, ...) or (N, C).

    >>> pynorm.mxnet.L2Normalization([[3.0, 4.0]], eps=0, output_norm=True)
    (array([[0.6, 0.8]]), array([5.]))
    """
    _, axes, norm_shape = _l2_geometry("data", data, mode)
    if not axes:  # each value is an instance
        out, norm = L2Normalization(_column("data", data), eps, output_norm=True)
        return (out[:, 0], norm) if output_norm else out[:, 0]
    if not output_norm:
        return _feature_norms.l2_normalize(data, axis=axes, eps=eps)
    out, stats = _feature_norms.l2_normalize(data, axis=axes, eps=eps, return_stats=True)
    return out, reciprocal("norm", stats.rstd, norm_shape)


def L2Normalization_backward(
    out_grad: Array,
    output: Array,
    norm: Array,
    mode: str = "instance",
    *,
    out: Outputs = None,
    req: Requests = "write",
) -> Gradients:
    """dx = (out_grad - output * sum(out_grad * output)) / norm, from the forward call's results.

    `out` and `req` are as in `LayerNorm_backward`.

    >>> pynorm.mxnet.L2Normalization_backward([[1.0, 0.0]], [[0.6, 0.8]], [5.0]).dx
    array([[ 0.128, -0.096]])
    """
    shape, axes, norm_shape = _l2_geometry("output", output, mode)
    expect_shape(shape, out_grad=out_grad)
    expect_shape(norm_shape, norm=norm)
    keywords = gradient_keywords(req, out, gradients=1)
    if not axes:
        given = keywords["out"][0]
        if given is not None:
            expect_shape(shape, out=given)
        columns = _column("out_grad", out_grad), _column("output", output)
        dx = L2Normalization_backward(
            *columns, norm, out=(_column("out", given), None, None), req=req
        ).dx
        return Gradients(dx if dx is None else dx[:, 0] if given is None else given, None, None)
    stats = Stats(None, reciprocal("norm", norm, without(axes, shape)))
    return _feature_norms.l2_normalize_backward(
        out_grad, output, stats, axis=axes, from_output=True, **keywords
    )


def SyncBatchNorm(
    data: Array,
    gamma: Array,
    beta: Array,
    moving_mean: Array,
    moving_var: Array,
    eps: float = 1e-3,
    momentum: float = 0.9,
    fix_gamma: bool = True,
    use_global_stats: bool = False,
    output_mean_var: bool = False,
    key: str = "",
    *,
    comm: Communicator | None = None,
    is_train: bool = False,
    debug: bool = False,
) -> Any:
    """out = (data - mean) / sqrt(var + eps) * gamma + beta, per channel, over the ranks of `comm`.

    Training uses the batch's mean and biased variance, and updates in place
    moving = momentum * moving + (1 - momentum) * batch. Otherwise, or with `use_global_stats`, the
    moving statistics are used. `fix_gamma` takes gamma to be 1. Returns out; with
    `output_mean_var`, also the mean and var that were used, which `debug` logs at level INFO.

    >>> moving_mean, moving_var = np.zeros(1), np.ones(1)
    >>> layer = [1.0], [0.0], moving_mean, moving_var
    >>> pynorm.mxnet.SyncBatchNorm([[1.0], [5.0]], *layer, eps=0, is_train=True).T, moving_var
    (array([[-1.,  1.]]), array([1.3]))
    """
    if not isinstance(momentum, numbers.Real):
        raise TypeError(f"momentum must be a real number, got {momentum!r}")
    if not 0 <= momentum <= 1:
        raise ValueError(f"momentum must be in [0, 1], got {momentum}")
    channels = shape_with_axes("data", data, 2, "SyncBatchNorm")[1:2]
    expect_shape(channels, gamma=gamma, beta=beta, moving_mean=moving_mean, moving_var=moving_var)
    training = bool(is_train) and not use_global_stats
    norm = _core.norm("batch", eps, training=training, momentum=1 - float(momentum), unbiased=False)
    if comm is not None:
        norm.synchronize(Link(comm, key, backward=False), comm.size)
    norm.returns_variance = reports = bool(output_mean_var or debug)
    weight = None if fix_gamma else gamma
    results = norm.forward(
        data, None, reports, weight, beta, running_mean=moving_mean, running_var=moving_var
    )
    if not reports:
        return results
    out, stats, var = results
    temporary(stats.rstd)
    if debug:
        rank = 0 if comm is None else comm.rank
        _LOG.info("SyncBatchNorm %r on rank %d: mean %s, var %s", key, rank, stats.mean, var)
    return (out, stats.mean, var) if output_mean_var else out


def SyncBatchNorm_backward(
    out_grad: Array,
    data: Array,
    gamma: Array,
    mean: Array,
    var: Array,
    eps: float = 1e-3,
    fix_gamma: bool = True,
    use_global_stats: bool = False,
    key: str = "",
    *,
    comm: Communicator | None = None,
    is_train: bool = True,
    out: Outputs = None,
    req: Requests = "write",
) -> Gradients:
    """As `LayerNorm_backward`, by the formulas of `pynorm.sync_batch_norm_backward`.

    The gradients of gamma and beta are this rank's shares, and with `fix_gamma` gamma's is zero.
    Pass `is_train=False` after a forward call that was not training.

    >>> data, gamma, mean, var = [[1.0], [5.0]], [1.0], [3.0], [4.0]
    >>> pynorm.mxnet.SyncBatchNorm_backward([[2.0], [7.0]], data, gamma, mean, var)[1:]
    (array([0.]), array([9.]))
    """
    shape = shape_with_axes("data", data, 2, "SyncBatchNorm")
    expect_shape(shape, out_grad=out_grad)
    expect_shape(shape[1:2], gamma=gamma, mean=mean, var=var)
    norm = _core.norm("batch", eps, training=bool(is_train) and (not use_global_stats))
    if comm is not None:
        norm.synchronize(Link(comm, key, backward=True), comm.size)
    stats, keywords = Stats(mean, rstd_from(var, eps)), gradient_keywords(req, out)
    if not fix_gamma:
        return norm.backward(out_grad, data, stats, weight=gamma, bias=gamma, **keywords)

    needs, (dx, dgamma, dbeta), accumulate = keywords.values()
    if dgamma is not None:  # adding zero validates dgamma before anything is written
        _zero_gradient(gamma, stats, needs[1], dgamma, accumulate=True)
    others = (needs[0], False, needs[2]), (dx, None, dbeta), accumulate
    gradients = norm.backward(out_grad, data, stats, *others, bias=gamma)
    return gradients._replace(dweight=_zero_gradient(gamma, stats, needs[1], dgamma, accumulate[1]))


def _zero_gradient(
    gamma: Array, stats: Stats, needed: bool, out: Array | None, accumulate: bool
) -> Array | None:
    """Gamma's gradient over no samples: zero, with any other gradient's dtype, device and rules."""
    nothing = stats.rstd[None, :][:0]
    return _channel_norms.batch_norm_backward(
        nothing,
        nothing,
        stats,
        gamma,
        training=False,
        needs=(False, needed, False),
        out=(None, out, None),
        accumulate=accumulate,
    ).dweight
