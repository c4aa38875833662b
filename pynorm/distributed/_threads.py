"""Ranks that are threads of this process."""

import threading
from collections.abc import Iterable, Sequence
from concurrent import futures
from typing import TYPE_CHECKING

import numpy as np

from pynorm._binding._device import cuda_module
from pynorm.distributed import _nccl
from pynorm.distributed._communicator import Communicator, DeviceMessage
from pynorm.distributed._errors import (
    DEFAULT_TIMEOUT,
    CommunicatorError,
    checked_int,
    checked_timeout,
)
from pynorm.distributed._frames import Bytes, Layer, Values, expect_one_layer
from pynorm.distributed._rendezvous import Rendezvous

if TYPE_CHECKING:
    from pynorm._cuda import NcclRank


def thread_communicators(
    size: int, *, devices: Iterable[int] | None = None, timeout: float = DEFAULT_TIMEOUT
) -> list[Communicator]:
    """`size` ranks inside this process, each to be driven by a thread of its own, or by several.

    Calls are matched by key, so layers may arrive in any order. One that some rank has not reached
    within `timeout` seconds raises `CommunicatorError`. With `devices`, a CUDA device for each
    rank, arrays on them are exchanged over NCCL.

    >>> [comm.rank for comm in pynorm.distributed.thread_communicators(3)]
    [0, 1, 2]
    """
    size, timeout = checked_int("size", size, 1), checked_timeout(timeout)
    rendezvous = Rendezvous(size, timeout)
    if devices is None:
        return [ThreadCommunicator(rank, size, rendezvous) for rank in range(size)]
    if not isinstance(devices, Iterable):
        raise TypeError(f"devices must be a list of CUDA device indices, got {devices!r}")
    devices = list(devices)
    if len(devices) != size:
        raise ValueError(f"devices must name a device for each of {size} ranks, got {devices}")
    clique = _Clique([_nccl.checked_device("each of devices", each) for each in devices], timeout)
    return [GpuThreadCommunicator(rank, size, rendezvous, clique) for rank in range(size)]


class ThreadCommunicator(Communicator):
    def __init__(self, rank: int, size: int, rendezvous: Rendezvous) -> None:
        super().__init__(rank, size)
        self._rendezvous = rendezvous

    def all_gather(self, message: Bytes) -> Bytes:
        self._expect_open()
        with self._rendezvous.meet(self.rank, None, message.copy(), "all_gather") as messages:
            return np.array(messages)

    def close(self) -> None:
        self._rendezvous.leave(self.rank)
        super().close()

    def _exchange(self, layer: Layer, mine: Values) -> Values:
        with self._rendezvous.meet(self.rank, layer.key, (layer, mine), layer) as offers:
            _expect_agreement(offers)
            return np.array([values for _, values in offers])


def _expect_agreement(offers: Sequence[tuple[Layer, Values | None]]) -> None:
    """Raises unless the ranks agree on the layer and on CPU or GPU. GPU offers have no values."""
    expect_one_layer([layer for layer, _ in offers])
    on_host = [rank for rank, (_, values) in enumerate(offers) if values is not None]
    if 0 < len(on_host) < len(offers):
        raise CommunicatorError(
            f"in {offers[0][0]}, ranks {on_host} have their arrays on the CPU and the rest on GPUs"
        )


class _Clique:
    """The NCCL ranks of one process. They wait for each other to join and to close."""

    def __init__(self, devices: list[int], timeout: float) -> None:
        library, size = _nccl.library(), len(devices)
        unique_id = library.unique_id()

        def join(rank: int) -> "NcclRank":
            return cuda_module().NcclRank(library, unique_id, rank, size, devices[rank], timeout)

        with futures.ThreadPoolExecutor(size) as pool:
            self.ranks = list(pool.map(join, range(size)))
        self.devices = devices
        self._open, self._lock = size, threading.Lock()

    def leave(self, rank: int) -> None:
        """The last to leave closes them all, so that one thread may close the ranks in turn."""
        with self._lock:
            self._open -= 1
            is_last = self._open == 0
        self.ranks[rank].drain()
        if is_last:
            with futures.ThreadPoolExecutor(len(self.ranks)) as pool:
                list(pool.map(lambda each: each.close(), self.ranks))


class GpuThreadCommunicator(ThreadCommunicator):
    def __init__(self, rank: int, size: int, rendezvous: Rendezvous, clique: _Clique) -> None:
        super().__init__(rank, size, rendezvous)
        self._clique = clique

    def close(self) -> None:
        if not self._closed:
            super().close()
            self._clique.leave(self.rank)

    def _exchange_on_device(self, layer: Layer, message: DeviceMessage) -> None:
        _nccl.expect_device(self, self._clique.devices[self.rank], message)
        nccl = self._clique.ranks[self.rank]
        # The ranks agree here on the host, so frames need no more room than the layer does.
        frames = cuda_module().Frames(message, layer.header(), message.values, nccl.alarm)
        with self._rendezvous.meet(self.rank, layer.key, (layer, None), layer) as offers:
            _expect_agreement(offers)
            try:
                nccl.exchange(frames)
            except BaseException as error:
                # The other ranks have queued their collective, which must not pair with this rank's
                # next one.
                nccl.abort(f"rank {self.rank} failed in {layer}: {error!r}")
                self._rendezvous.leave(self.rank)
                raise
