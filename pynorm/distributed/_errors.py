"""What can go wrong: between ranks, and in a communicator's arguments."""

import numbers
import threading

DEFAULT_TIMEOUT = 300.0


class CommunicatorError(RuntimeError):
    """The ranks disagree about a layer, or one of them has died or has not come in time."""

    __module__ = "pynorm.distributed"


def checked_timeout(timeout: float) -> float:
    if isinstance(timeout, bool) or not isinstance(timeout, numbers.Real):
        raise TypeError(f"timeout must be a number of seconds, got {timeout!r}")
    if not float(timeout) > 0:
        raise ValueError(f"timeout must be more than 0 seconds, got {timeout}")
    return min(float(timeout), threading.TIMEOUT_MAX)


def checked_int(name: str, value: int, least: int, most: int = 2**31 - 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an int, got {value!r}")
    if not least <= int(value) <= most:
        raise ValueError(f"{name} must be from {least} to {most}, got {value}")
    return int(value)
