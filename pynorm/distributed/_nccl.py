"""Ranks that each have a GPU, linked by NCCL."""

import contextlib
import importlib
import os
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from pynorm._binding._device import cuda_backend, cuda_module
from pynorm.distributed._communicator import Communicator, DeviceMessage
from pynorm.distributed._errors import (
    DEFAULT_TIMEOUT,
    CommunicatorError,
    checked_int,
    checked_timeout,
)
from pynorm.distributed._frames import Bytes, Layer
from pynorm.distributed._stream import exchange_on_stream

if TYPE_CHECKING:
    from pynorm._cuda import NcclLibrary, NcclRank

_UNIQUE_ID_BYTES = 128


def _library_path() -> str:
    """Where to load NCCL from. A copy that is loaded already, such as PyTorch's, comes first."""
    with contextlib.suppress(ImportError):
        pathfinder = importlib.import_module("cuda.pathfinder")
        with contextlib.suppress(pathfinder.DynamicLibNotFoundError):
            return pathfinder.load_nvidia_dynamic_lib("nccl").abs_path
    return "libnccl.so.2"


def _cuda_with_a_device() -> ModuleType:
    try:
        cuda_backend()
    except RuntimeError as error:
        raise CommunicatorError(f"NCCL needs a CUDA device: {error}") from None
    return cuda_module()


def library() -> "NcclLibrary":
    return _cuda_with_a_device().NcclLibrary(os.fsencode(_library_path()))


def checked_device(name: str, device: int | None) -> int:
    if device is None:
        return _cuda_with_a_device().current_device()
    checked_int(name, device, 0)  # a wrong type is reported even where there is no device
    return checked_int(name, device, 0, _cuda_with_a_device().device_count() - 1)


def expect_device(comm: Communicator, device: int, message: DeviceMessage) -> None:
    if message.device != device:
        raise ValueError(
            f"x is on CUDA device {message.device}, but rank {comm.rank} of comm is on device "
            f"{device}"
        )


class NCCLCommunicator(Communicator):
    """One of `size` ranks with a GPU each: `device`, or else the current one.

    Returns once every rank has made one with the same `unique_id`. Exchanges are queued on the
    arrays' stream, so a failure gives NaN at first, and `CommunicatorError` with the next use or
    `close`. A collective that is unfinished after `timeout` seconds counts as failed.

    >>> from pynorm.distributed import MPICommunicator, NCCLCommunicator
    >>> with NCCLCommunicator.from_communicator(MPICommunicator()) as comm:  # doctest: +SKIP
    ...     y = pynorm.sync_batch_norm(x, comm=comm, key="stem", training=True)
    """

    def __init__(
        self,
        unique_id: bytes,
        rank: int,
        size: int,
        *,
        device: int | None = None,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> None:
        super().__init__(rank, size)
        if not isinstance(unique_id, bytes):
            raise TypeError(
                "unique_id must be the bytes that NCCLCommunicator.unique_id() gave one rank, "
                f"got {type(unique_id).__name__}"
            )
        if len(unique_id) != _UNIQUE_ID_BYTES:
            raise ValueError(f"unique_id must have {_UNIQUE_ID_BYTES} bytes, got {len(unique_id)}")
        timeout, self._device = checked_timeout(timeout), checked_device("device", device)
        self._nccl: NcclRank = cuda_module().NcclRank(
            library(), unique_id, rank, size, self._device, timeout
        )
        self._framing.alarm = self._nccl.alarm

    @staticmethod
    def unique_id() -> bytes:
        """A new name for a communicator. One rank makes it, and must live until all have joined."""
        return library().unique_id()

    @classmethod
    def from_communicator(
        cls, other: Communicator, *, device: int | None = None, timeout: float = DEFAULT_TIMEOUT
    ) -> "NCCLCommunicator":
        """The ranks of `other`, which shares the unique id and is left open. All must call it."""
        if not isinstance(other, Communicator):
            raise TypeError(
                f"other must be a communicator of pynorm.distributed, got {type(other).__name__}"
            )
        # A rank that cannot start still sends, so that the others need not wait for it.
        is_ready, unique_id = False, bytes(_UNIQUE_ID_BYTES)
        try:
            timeout, device = checked_timeout(timeout), checked_device("device", device)
            nccl = library()
            is_ready, unique_id = True, nccl.unique_id() if other.rank == 0 else unique_id
        finally:
            message = np.array([is_ready, *unique_id], np.uint8)
            offers = other._checked_all_gather(message)
        if unready := np.flatnonzero(offers[:, 0] == 0).tolist():
            raise CommunicatorError(f"ranks {unready} cannot use NCCL; their own errors say why")
        return cls(offers[0, 1:].tobytes(), other.rank, other.size, device=device, timeout=timeout)

    def all_gather(self, message: Bytes) -> Bytes:
        self._expect_open()
        gathered = np.empty((self.size, message.size), np.uint8)
        if message.size:
            self._nccl.all_gather_on_host(np.ascontiguousarray(message), gathered)
        return gathered

    def close(self) -> None:
        """Waits for what is queued, replays too, and raises a failure that has not been raised yet.

        A graph that has captured an exchange gives NaN if it is replayed after this.
        """
        if self._closed:
            return
        super().close()
        try:
            if self._framing.failure is None:
                self._nccl.drain()
                self._framing.report_late_disagreement()
                self._nccl.close()
        finally:
            self._nccl.abort("the communicator is closed")  # does nothing after a clean close

    def _exchange_on_device(self, layer: Layer, message: DeviceMessage) -> None:
        expect_device(self, self._device, message)
        exchange_on_stream(self._framing, layer, message, self.all_gather, self._nccl.exchange)
