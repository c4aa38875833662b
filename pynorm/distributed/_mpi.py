"""Ranks that are the processes of an MPI communicator."""

import atexit
import importlib
import os
import signal
import sys
import threading
import time
from typing import Any

import numpy as np

from pynorm.distributed._communicator import Communicator
from pynorm.distributed._errors import DEFAULT_TIMEOUT, CommunicatorError, checked_timeout
from pynorm.distributed._frames import Bytes

_SPIN_SECONDS, _SLEEP_SECONDS = 0.05, 0.0005

# MPI cannot cancel a collective, so one that was given up on may write its buffers at any time.
_ABANDONED: list[object] = []

# Beyond the timeout, for this process to wind down and MPI to finalize.
_EXIT_SECONDS = 15.0

# Below MPI_THREAD_MULTIPLE, no two threads may be inside MPI at once.
_ONE_CALL = threading.Lock()


def _limit_exit(mpi: Any, timeout: float) -> None:
    """Bounds the wait at exit, where MPI_Finalize would wait for ever for a missing rank."""
    if mpi.Is_finalized():
        return
    if hasattr(sys, "last_value"):  # an exception is ending the program
        importlib.import_module("mpi4py.run").set_abort_status(1)
    else:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_REAL, min(timeout + _EXIT_SECONDS, 1e8))


class MPICommunicator(Communicator):
    """The ranks of an mpi4py communicator, `COMM_WORLD` unless given. Every rank must make one.

    It works on a duplicate, so its messages never meet the program's own. A rank waits `timeout`
    seconds for the others. After a timeout the process cannot wait for ever at exit: an uncaught
    exception aborts the job, and otherwise the other ranks have `timeout` + 15 seconds to finish.

    >>> with pynorm.distributed.MPICommunicator(timeout=60) as comm:  # doctest: +SKIP
    ...     y = pynorm.sync_batch_norm(x, comm=comm, key="stem", training=True)
    """

    def __init__(self, comm: Any = None, *, timeout: float = DEFAULT_TIMEOUT) -> None:
        self._timeout = checked_timeout(timeout)
        try:
            self._mpi = importlib.import_module("mpi4py.MPI")
        except ImportError as error:
            raise ImportError(
                "MPICommunicator needs mpi4py and an MPI library: pip install mpi4py mpich"
            ) from error
        comm = self._mpi.COMM_WORLD if comm is None else comm
        if not isinstance(comm, self._mpi.Intracomm):
            raise TypeError(f"comm must be an mpi4py Intracomm or None, got {type(comm).__name__}")
        if comm == self._mpi.COMM_NULL:
            raise ValueError("comm is null: it has been freed, or does not include this process")
        self._expect_callable()
        self._pending = False
        with _ONE_CALL:
            super().__init__(comm.Get_rank(), comm.Get_size())
            self._comm, request = comm.Idup()
        self._wait(request, self._comm)
        with _ONE_CALL:
            self._comm.Set_errhandler(self._mpi.ERRORS_RETURN)

    def all_gather(self, message: Bytes) -> Bytes:
        self._expect_open()
        self._expect_callable()
        if self._pending:
            raise CommunicatorError("an earlier collective of this communicator never completed")
        gathered = np.empty((self.size, message.size), np.uint8)
        with _ONE_CALL:
            request = self._comm.Iallgather(message, gathered)
        self._wait(request, message, gathered)
        return gathered

    def close(self) -> None:
        if not (self._closed or self._pending or self._mpi.Is_finalized()):
            self._expect_callable()
            with _ONE_CALL:
                self._comm.Free()
        super().close()

    def _expect_callable(self) -> None:
        if not self._mpi.Is_initialized() or self._mpi.Is_finalized():  # MPI would end the process
            raise CommunicatorError("MPI is not running: it is not initialised, or is finalized")
        if (
            self._mpi.Query_thread() < self._mpi.THREAD_SERIALIZED
            and not self._mpi.Is_thread_main()
        ):
            raise CommunicatorError(
                "MPI was initialised for its main thread alone, and this is thread "
                f"{threading.current_thread().name!r}. Ask for MPI_THREAD_SERIALIZED or more: "
                "leave mpi4py.rc.thread_level at its default"
            )

    def _has_finished(self, request: Any) -> bool:
        with _ONE_CALL:
            return request.Test()

    def _wait(self, request: Any, *buffers: object) -> None:
        """MPI has no timeout, so this polls."""
        start = time.monotonic()
        self._pending = True
        try:
            while not self._has_finished(request):
                waited = time.monotonic() - start
                if waited > self._timeout:
                    raise CommunicatorError(
                        f"rank {self.rank} timed out after {self._timeout:g} s: "
                        "another rank has died or has not come"
                    )
                if waited < _SPIN_SECONDS:
                    os.sched_yield()
                else:
                    time.sleep(_SLEEP_SECONDS)
            self._pending = False
        except self._mpi.Exception as error:
            raise CommunicatorError(f"MPI failed on rank {self.rank}: {error}") from error
        finally:
            if self._pending:
                _ABANDONED.append((request, buffers))
                atexit.register(_limit_exit, self._mpi, self._timeout)
