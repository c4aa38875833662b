"""Ranks that are threads of this process."""

import numpy as np

from pynorm.distributed._communicator import Communicator
from pynorm.distributed._errors import DEFAULT_TIMEOUT, checked_int, checked_timeout
from pynorm.distributed._frames import Bytes, Layer, Values, expect_one_layer
from pynorm.distributed._rendezvous import Rendezvous


def thread_communicators(size: int, *, timeout: float = DEFAULT_TIMEOUT) -> list[Communicator]:
    """`size` ranks inside this process, each to be driven by a thread of its own, or by several.

    Calls are matched by key, so layers may arrive in any order. One that some rank has not reached
    within `timeout` seconds raises `CommunicatorError`.

    >>> [comm.rank for comm in pynorm.distributed.thread_communicators(3)]
    [0, 1, 2]
    """
    size, timeout = checked_int("size", size, 1), checked_timeout(timeout)
    rendezvous = Rendezvous(size, timeout)
    return [ThreadCommunicator(rank, size, rendezvous) for rank in range(size)]


class ThreadCommunicator(Communicator):
    def __init__(self, rank: int, size: int, rendezvous: Rendezvous) -> None:
        super().__init__(rank, size)
        self._rendezvous = rendezvous

    def all_gather(self, message: Bytes) -> Bytes:
        self._expect_open()
        messages, _ = self._rendezvous.meet(self.rank, None, message.copy(), "all_gather")
        return np.array(messages)

    def close(self) -> None:
        self._rendezvous.leave(self.rank)
        super().close()

    def _exchange(self, layer: Layer, mine: Values) -> Values:
        offers, _ = self._rendezvous.meet(self.rank, layer.key, (layer, mine), layer)
        expect_one_layer([theirs for theirs, _ in offers])
        return np.array([values for _, values in offers])
