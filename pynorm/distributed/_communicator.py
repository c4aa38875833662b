"""The protocol that every communicator follows, and how a call of the core reaches one."""

import abc
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np

from pynorm._binding._device import cuda_module
from pynorm.distributed._errors import CommunicatorError, checked_int
from pynorm.distributed._frames import Bytes, Framing, Layer, Values

_Self = TypeVar("_Self", bound="Communicator")


class DeviceMessage(NamedTuple):
    """An exchange that the core asks for on a GPU. Its addresses are valid during that call."""

    mine: int
    everyone: int
    values: int  # per rank
    context: int  # the C++ Context
    device: int
    stream: int

    def through_host(self, layer: Layer, exchange: Callable[[Layer, Values], Values]) -> None:
        """Copies the message through the host for `exchange`, which waits for the stream."""
        cuda, mine = cuda_module(), np.empty(self.values)
        cuda.download(self, mine)
        cuda.upload(self, exchange(layer, mine).ravel())


class Communicator(abc.ABC):
    """One rank's link to the others. For a transport of your own, subclass it with `all_gather`.

    >>> class Alone(pynorm.distributed.Communicator):
    ...     def all_gather(self, message):
    ...         return message[np.newaxis]
    >>> with Alone(rank=0, size=1) as comm:
    ...     pynorm.sync_batch_norm([[1.0], [3.0]], comm=comm, training=True, eps=0).T
    array([[-1.,  1.]])
    """

    def __init__(self, rank: int, size: int) -> None:
        self._size = checked_int("size", size, 1)
        self._rank = checked_int("rank", rank, 0, size - 1)
        self._framing = Framing(self._rank)
        self._closed = False

    @property
    def rank(self) -> int:
        """This rank's number, from 0."""
        return self._rank

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self._size

    @abc.abstractmethod
    def all_gather(self, message: Bytes) -> Bytes:
        """Every rank's `message` in rank order, as a uint8 array of shape (size, len(message)).

        `message` is a one-dimensional uint8 array that has the same length on every rank. Raise,
        rather than wait for ever, if a rank does not come.
        """

    def close(self) -> None:
        """Releases what the communicator holds. Closing it again does nothing."""
        self._closed = True

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<{type(self).__name__}, rank {self.rank} of {self.size}>"

    def _expect_open(self) -> None:
        if self._closed:
            raise CommunicatorError(f"the communicator of rank {self.rank} is closed")

    def _checked_all_gather(self, message: Bytes) -> Bytes:
        gathered, shape = np.asarray(self.all_gather(message)), (self.size, message.size)
        if gathered.shape != shape or gathered.dtype != np.uint8:
            raise CommunicatorError(
                f"all_gather must return a uint8 array of shape {shape}, "
                f"got {gathered.dtype} of shape {gathered.shape}"
            )
        return gathered

    def _exchange(self, layer: Layer, mine: Values) -> Values:
        return self._framing.exchange(layer, mine, self._checked_all_gather)

    def _exchange_on_device(self, layer: Layer, message: DeviceMessage) -> None:
        message.through_host(layer, self._exchange)


class Link:
    """What the core calls, once, in one direction of one layer."""

    def __init__(
        self, comm: Communicator, key: str, backward: bool, is_masked: bool = False
    ) -> None:
        if not isinstance(comm, Communicator):
            raise TypeError(
                "comm must be a communicator of pynorm.distributed, such as "
                f"TorchCommunicator(group) or MPICommunicator(comm), got {type(comm).__name__}"
            )
        if not isinstance(key, str):
            raise TypeError(f"key must be a str that names the layer, got {key!r}")
        self.comm, self.key, self.backward, self.is_masked = comm, key, backward, is_masked

    def on_host(self, mine: Values) -> Values:
        self.comm._expect_open()
        return self.comm._exchange(self._layer(mine.size), mine)

    def on_device(self, *fields: int) -> None:
        self.comm._expect_open()
        message = DeviceMessage(*fields)
        self.comm._exchange_on_device(self._layer(message.values), message)

    def _layer(self, values: int) -> Layer:
        if self.is_masked:  # a count and two more for each channel
            return Layer(self.key, values // 3, self.backward, True)
        return Layer(self.key, values // 2, self.backward)  # a count, then two for each channel
