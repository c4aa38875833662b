"""A timer for each device. Each also measures memory there."""

import itertools
import math
import statistics
import time
from collections.abc import Sequence

import torch

from benchmarks.contest import Call, Figures


def _seconds(call: Call) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


class CpuTimer:
    def __init__(self, turn_seconds: float) -> None:
        self.turn_seconds = turn_seconds

    def begin_case(self, nbytes: int) -> int:
        """How many sets of inputs to take in turn."""
        return 1

    def schedule(self, rounds: int) -> list[int]:
        """How many times each of a contender's turns gives."""
        return [1] * rounds

    def turn(self, calls: Sequence[Call], count: int) -> Figures:
        """`calls` has one for each set of inputs."""
        self._let_threads_idle()
        deadline = time.perf_counter() + self.turn_seconds
        times = [_seconds(calls[0])]
        while time.perf_counter() < deadline:
            times.append(_seconds(calls[0]))
        # The first call wakes threads and caches, which is lost in one that takes the whole turn.
        return Figures(seconds=[statistics.median(times[1:] or times)])

    def _let_threads_idle(self) -> None:
        """Waits until the last contender's thread pool no longer spins on a core."""
        pause = self.turn_seconds / 2
        for _ in range(100):
            before = time.process_time()
            time.sleep(pause)
            if time.process_time() - before <= pause / 10:
                return

    def memory(self, call: Call) -> tuple[int, int]:
        """The bytes that a call has from PyTorch's allocator: at most, and at its end."""
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            result = call()
        del result
        events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
        changes = [event.nbytes() for event in events if event.name() == "[memory]"]
        return max(itertools.accumulate(changes, initial=0)), sum(changes)


class CudaTimer(CpuTimer):
    """The wall's time for calls in a row, which includes the host's."""

    def turn(self, calls: Sequence[Call], count: int) -> Figures:
        def in_a_row(number: int) -> float:
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(number):
                calls[0]()
            torch.cuda.synchronize()
            return (time.perf_counter() - start) / number

        return Figures(seconds=[in_a_row(max(2, round(self.turn_seconds / in_a_row(1))))])

    def memory(self, call: Call) -> tuple[int, int]:
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        result = call()
        peak, held = torch.cuda.max_memory_allocated(), torch.cuda.memory_allocated()
        del result
        return peak - before, held - before


class CudaGraphTimer(CudaTimer):
    """The device's time alone, from replays of a CUDA graph, and the host's time apart."""

    # Each graph takes over the memory of the one before, so captures seldom allocate.
    _graph: torch.cuda.CUDAGraph | None = None

    def begin_case(self, nbytes: int) -> int:
        # Freeing is slow, so it waits until a third of the card is cached.
        if torch.cuda.memory_reserved() > torch.cuda.mem_get_info()[1] / 3:
            self._graph = None
            torch.cuda.empty_cache()
        return min(max(math.ceil(2**27 / nbytes), 3), 24)  # so that a large one has left the L2

    def schedule(self, rounds: int) -> list[int]:
        return [rounds]  # a capture takes far longer than its replays

    def turn(self, calls: Sequence[Call], count: int) -> Figures:
        host = statistics.median(map(_seconds, calls))
        torch.cuda.synchronize()
        # Not torch.cuda.graph, which empties the allocator's cache every time.
        graph = torch.cuda.CUDAGraph()
        pool = None if self._graph is None else self._graph.pool()
        graph.capture_begin(pool=pool, capture_error_mode="relaxed")
        try:
            outputs = [call() for call in calls]  # kept, so that they rotate too
        finally:
            graph.capture_end()
            self._graph = graph

        marks = [torch.cuda.Event(enable_timing=True) for _ in range(count + 2)]
        torch.cuda._sleep(500_000)  # lets the host get ahead of the shortest graphs
        for mark in marks:
            graph.replay()
            mark.record()
        torch.cuda.synchronize()
        del outputs
        milliseconds = [start.elapsed_time(end) for start, end in itertools.pairwise(marks[1:])]
        return Figures(seconds=[ms / 1e3 / len(calls) for ms in milliseconds], host_seconds=host)
