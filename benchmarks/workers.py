"""Runs cases in other processes, which start with the threads asked for and may fail alone."""

import contextlib
import multiprocessing
import os
import traceback
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import torch

import pynorm
from benchmarks.contest import Case, Row, new_row

Measure = Callable[[Any, Row], None]

_SPAWN = multiprocessing.get_context("spawn")
_SECONDS_UNTIL_A_CARD_HANGS = 300
_EXPLAINED: set[str] = set()  # whose failure has had its traceback


class _CardLost(Exception):
    """This process can do no more on the card."""


@contextlib.contextmanager
def attempt(row: Row, who: str) -> Iterator[None]:
    """Notes a failure in the row and goes on, unless it has spoilt the process."""
    try:
        yield
    except _CardLost:
        raise
    except Exception as error:
        if who not in _EXPLAINED:
            _EXPLAINED.add(who)
            traceback.print_exc(limit=-4)
        row["failures"][who] = f"{type(error).__name__}: {error}".splitlines()[0][:200]
        if not _card_works():
            raise _CardLost from error


def _card_works() -> bool:
    try:
        if torch.cuda.is_initialized():
            torch.randn(1, device="cuda")  # fails after a broken capture
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
    except RuntimeError:
        return False
    return True


def _serve(
    measure: Measure, cases: Sequence[Case], device: str, threads: int, pipe: Connection
) -> None:
    # XLA sizes its pool by the cores that the process may use.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-threads:])
    pynorm.set_num_threads(threads)
    torch.set_num_threads(threads)
    if device == "cuda":
        torch.cuda.set_stream(torch.cuda.Stream())  # the default stream cannot be captured
    for case in cases:
        row = new_row(case, threads)
        try:
            with attempt(row, "case"):
                measure(case, row)
        except _CardLost:
            pipe.send((row, False))
            return
        pipe.send((row, True))


def rows(measure: Measure, cases: Sequence[Case], device: str, threads: int) -> Iterator[Row]:
    """Each case's row, as `measure` filled it in. One process serves as long as it can."""
    remaining = list(cases)
    while remaining:
        receiver, sender = _SPAWN.Pipe(duplex=False)
        process = _SPAWN.Process(target=_serve, args=(measure, remaining, device, threads, sender))
        process.start()
        sender.close()
        try:
            serving = True
            while remaining and serving:
                row, serving = new_row(remaining.pop(0), threads), False
                row["failures"]["case"] = "its process hung or died"
                with contextlib.suppress(EOFError):
                    if receiver.poll(_SECONDS_UNTIL_A_CARD_HANGS if device == "cuda" else None):
                        row, serving = receiver.recv()
                yield row
        finally:
            process.kill()
            process.join()


def _try(function: Callable[[Any], None], task: Any) -> None:
    with contextlib.suppress(Exception):  # the timed run meets it again, and reports it
        function(task)
        torch.cuda.empty_cache()


def side_by_side(function: Callable[[Any], None], tasks: Sequence[Any], jobs: int) -> None:
    if tasks and jobs > 0:
        with _SPAWN.Pool(min(jobs, len(tasks))) as pool:
            running = pool.map_async(partial(_try, function), tasks, chunksize=1)
            running.wait(_SECONDS_UNTIL_A_CARD_HANGS)
