"""Batch norm over the samples of several ranks."""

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
from pynorm.distributed._communicator import Communicator, Link


def sync_batch_norm(
    x: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    comm: Communicator,
    key: str = "",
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
    """This rank's part of what `batch_norm` gives on the samples of all the ranks of `comm`.

    y = activation((x - mean) * rstd * weight + bias + skip), with bit-identical statistics on every
    rank. Ranks may hold any number of samples, or none. In training, each must make the call with
    the same `key`, which names the layer; otherwise it raises `CommunicatorError` and leaves the
    running statistics as they were. With `training=False` nothing is communicated. Either every
    rank passes a `where` or none does.

    >>> from concurrent.futures import ThreadPoolExecutor
    >>> def forward(comm, x):
    ...     return pynorm.sync_batch_norm(x, comm=comm, training=True, eps=0)
    >>> with ThreadPoolExecutor(2) as pool:
    ...     list(pool.map(forward, pynorm.distributed.thread_communicators(2), [[[1.0]], [[3.0]]]))
    [array([[-1.]]), array([[1.]])]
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
    norm.synchronize(Link(comm, key, backward=False, is_masked=where is not None), comm.size)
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


def sync_batch_norm_backward(
    dy: Array,
    x: Array,
    stats: Stats,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    comm: Communicator,
    key: str = "",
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
    """The gradients of `sync_batch_norm`: as `batch_norm_backward`, with means over all ranks.

    dweight = sum(dy * x̂) and dbias = sum(dy) are over this rank's samples alone, so the ranks'
    shares add up to the gradient of the whole batch. In training the ranks communicate regardless
    of `needs`.

    >>> (comm,), x = pynorm.distributed.thread_communicators(1), [[1.0], [3.0]]
    >>> layer = {"weight": [1.0], "comm": comm, "training": True, "eps": 0}
    >>> y, stats = pynorm.sync_batch_norm(x, **layer, return_stats=True)
    >>> pynorm.sync_batch_norm_backward([[2.0], [5.0]], x, stats, **layer).dweight
    array([3.])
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
    norm.synchronize(Link(comm, key, backward=True, is_masked=where is not None), comm.size)
    return norm.backward(
        dy, x, stats, needs, out, accumulate, weight, bias, where, None, frozen, skip=skip
    )
