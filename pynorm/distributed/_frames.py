"""How ranks agree on a layer without ever issuing collectives of unequal size.

Those abort gloo and are undefined in MPI and NCCL. So every message travels in a frame: a header
that names the layer, then `capacity` values, whatever the layer needs. The capacity grows only
after a round in which every rank has seen that all are in the same, larger layer.
"""

import contextlib
import struct
import threading
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from pynorm.distributed._errors import CommunicatorError

if TYPE_CHECKING:
    from pynorm._cuda import Alarm

Bytes: TypeAlias = NDArray[np.uint8]
Values: TypeAlias = NDArray[np.float64]
AllGather: TypeAlias = Callable[[Bytes], Bytes]

_KEY_BYTES = 51  # of the key's end, for error messages; the checksum covers all of it
_HEADER = struct.Struct(f"<qIB{_KEY_BYTES}s")
HEADER_BYTES = _HEADER.size


class Layer(NamedTuple):
    """What the ranks of one exchange must have in common."""

    key: str
    channels: int
    backward: bool
    is_masked: bool = False

    def header(self) -> bytes:
        key = self.key.encode(errors="backslashreplace")
        flags = self.backward + 2 * self.is_masked
        return _HEADER.pack(self.channels, zlib.crc32(key), flags, key[-_KEY_BYTES:])

    @classmethod
    def from_header(cls, header: bytes) -> "Layer":
        channels, checksum, flags, padded = _HEADER.unpack(header)
        end = padded.rstrip(b"\0")
        start = "" if zlib.crc32(end) == checksum else f"[{checksum:08x}]..."
        return cls(start + end.decode(errors="replace"), channels, bool(flags & 1), bool(flags & 2))

    def __str__(self) -> str:
        direction = "backward" if self.backward else "forward"
        mask = " and a `where`" if self.is_masked else ""
        return f"the {direction} pass of key {self.key!r} with {self.channels} channels{mask}"


def disagreement(rank: int, layer: Layer, other_rank: int, other: Layer) -> CommunicatorError:
    return CommunicatorError(
        f"the ranks disagree: rank {rank} is in {layer}, but rank {other_rank} is in {other}. "
        "Every rank must call the same layers, with the same keys, in the same order"
        + ", and all or none with `where`"
        * (layer.is_masked != other.is_masked)
    )


def expect_one_layer(layers: Sequence[Layer]) -> None:
    for rank, layer in enumerate(layers):
        if layer != layers[0]:
            raise disagreement(0, layers[0], rank, layer)


class Framing:
    """The state that the ranks of one ordered sequence of collectives keep in step."""

    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.capacity = 0
        self.alarm: Alarm | None = None  # where kernels report the frames that they have checked
        self.failure: str | None = None
        self.lock = threading.RLock()

    def exchange(self, layer: Layer, mine: Values, all_gather: AllGather) -> Values:
        """Every rank's values, a row each."""
        with self.lock:
            if mine.size > self.capacity:
                self._round(layer, mine[:0], all_gather)
                self.capacity = mine.size
            return self._round(layer, mine, all_gather)

    @contextlib.contextmanager
    def collective(self, layer: Layer) -> Iterator[None]:
        """Makes a failure in the block permanent, since the ranks would then be out of step."""
        try:
            yield
        except BaseException as error:
            self.failure = f"the exchange for {layer} failed: {str(error) or type(error).__name__}"
            if isinstance(error, Exception):
                raise CommunicatorError(self.failure) from error
            raise

    def expect_usable(self) -> None:
        self.report_late_disagreement()
        if self.failure is not None:
            raise CommunicatorError(f"the communicator cannot be used after this: {self.failure}")

    def report_late_disagreement(self) -> None:
        """Raises if a kernel saw ranks disagree. It is final: each rank finds out separately."""
        if self.failure is None and self.alarm and (found := self.alarm.disagreement()):
            mine, other_rank, theirs = found
            cause = disagreement(
                self.rank, Layer.from_header(mine), other_rank, Layer.from_header(theirs)
            )
            self.failure = f"an earlier call gave NaN because {cause}"
            raise CommunicatorError(self.failure)

    def _round(self, layer: Layer, mine: Values, all_gather: AllGather) -> Values:
        self.expect_usable()
        end = HEADER_BYTES + mine.nbytes
        frame = np.zeros(HEADER_BYTES + mine.itemsize * self.capacity, np.uint8)
        frame.data[:end] = layer.header() + mine.tobytes()
        with self.collective(layer):
            frames = all_gather(frame)
        headers = frames[:, :HEADER_BYTES]
        if headers.tobytes() != layer.header() * len(frames):
            expect_one_layer([Layer.from_header(header.tobytes()) for header in headers])
            raise CommunicatorError(f"all_gather did not return this rank's message for {layer}")
        return np.ascontiguousarray(frames[:, HEADER_BYTES:end]).view(np.float64)
