"""Orders a call on a GPU with the other libraries whose arrays it uses."""

import contextlib
from collections.abc import Iterator, Set

from pynorm._binding._device import cuda_module
from pynorm._binding._libraries import FOREIGN, Library


@contextlib.contextmanager
def ordered_with(guests: Set[Library], device: int, stream: int) -> Iterator[None]:
    """Orders the block's work on `stream` after the guests' past work, and before their next.

    The second ordering lets them read what was written, and reuse the memory of an array that is
    freed as the call returns. DLPack provides only the first, and does not name its producer's
    stream. So for a library that is unknown here, the host waits.
    """
    cuda = cuda_module()
    others = {guest.stream(device) for guest in guests - {FOREIGN}} - {stream}
    for other in others:
        cuda.order_streams(device, other, stream)
    try:
        yield
    finally:
        for other in others:
            cuda.order_streams(device, stream, other)
        if FOREIGN in guests and not cuda.is_capturing(device, stream):
            cuda.wait_for_stream(device, stream)
