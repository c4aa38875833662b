"""Ranks on emulated GPUs, over a double of NCCL that enforces its rules."""

import contextlib
import time

import emulator
import pytest

from pynorm.distributed import NCCLCommunicator, thread_communicators
from support.backends import EmulatedBackend
from support.ranks import (
    Layer,
    results_of,
)


def wait_until_freed(double):
    """An aborted communicator is freed in the background."""
    deadline = time.monotonic() + 10
    while double.nccl_double_alive() and time.monotonic() < deadline:
        time.sleep(0.01)


def one_process_each(size, timeout=60):
    """Communicators as separate processes would hold them, though here threads drive them."""
    return results_of(
        thread_communicators(size),
        lambda comm: NCCLCommunicator.from_communicator(comm, device=comm.rank, timeout=timeout),
    )


def one_thread_each(size, timeout=60):
    return thread_communicators(size, devices=range(size), timeout=timeout)


both_kinds = pytest.mark.parametrize("group", [one_process_each, one_thread_each])


def transfers(comm):
    place = EmulatedBackend(comm.rank)
    return {"upload": place.upload, "download": place.download}


def layer_of(comm, *arguments):
    return Layer(comm, *arguments, **transfers(comm))


def warmed_up(comms):
    """After this, exchanges of up to 3 channels stay on the stream."""
    for mean in results_of(comms, lambda comm: layer_of(comm).forward()):
        assert mean.tolist() == [(len(comms) - 1) / 2] * 3
    return comms


def close(comms):
    results_of(comms, lambda comm: comm.close())


@contextlib.contextmanager
def capturing():
    emulator.runtime().emulator_set_capturing(True)
    try:
        yield
    finally:
        emulator.runtime().emulator_set_capturing(False)
