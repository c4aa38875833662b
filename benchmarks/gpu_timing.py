"""How the GPU benchmarks time things: the device by graph replays, and the host apart."""

import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from gpu_cases import Tensors
from gpu_contenders import Contender

Call = Callable[[Tensors], Any]


class Timer:
    """All figures are medians, in microseconds a call."""

    def __init__(self, device: str, rounds: int) -> None:
        self.on_card, self.rounds = device == "cuda", rounds
        # Each graph takes over the memory of the one before, so captures seldom allocate.
        self._graph: torch.cuda.CUDAGraph | None = None

    def device(self, contender: Contender, sets: list[Tensors]) -> dict[str, float]:
        """Backward is a step less a forward call."""
        timed = self._replays if self.on_card else self._calls
        forward = timed(contender.forward, sets)
        step = forward if contender.step is contender.forward else timed(contender.step, sets)
        return {"fwd": forward, "bwd": step - forward}

    def host(self, contender: Contender, sets: list[Tensors]) -> dict[str, float]:
        """The time to queue the work, which the device may do much later."""
        forward, step = (self._calls(call, sets) for call in contender)
        return {"fwd": forward, "step": step}

    def _calls(self, call: Call, sets: list[Tensors]) -> float:
        times = []
        for tensors in itertools.islice(itertools.cycle(sets), 3 * self.rounds):
            start = time.perf_counter()
            call(tensors)
            times.append(time.perf_counter() - start)
        if self.on_card:
            torch.cuda.synchronize()
        return statistics.median(times) * 1e6

    def _replays(self, call: Call, sets: list[Tensors]) -> float:
        call(sets[0])  # compiles, tunes and loads kernels, which a capture cannot
        torch.cuda.synchronize()
        # Not torch.cuda.graph, which empties the allocator's cache every time.
        graph = torch.cuda.CUDAGraph()
        pool = None if self._graph is None else self._graph.pool()
        graph.capture_begin(pool=pool, capture_error_mode="relaxed")
        try:
            outputs = [call(tensors) for tensors in sets]  # kept, so that they rotate too
        finally:
            graph.capture_end()
            self._graph = graph

        marks = [torch.cuda.Event(enable_timing=True) for _ in range(self.rounds + 2)]
        torch.cuda._sleep(500_000)  # lets the host get ahead of the shortest graphs
        for mark in marks:
            graph.replay()
            mark.record()
        torch.cuda.synchronize()
        del outputs
        times = [start.elapsed_time(end) for start, end in itertools.pairwise(marks[1:])]
        return statistics.median(times) * 1e3 / len(sets)

    def make_room(self) -> None:
        """Between cases. Freeing is slow, so it waits until a third of the card is cached."""
        if self.on_card and torch.cuda.memory_reserved() > torch.cuda.mem_get_info()[1] / 3:
            self._graph = None
            torch.cuda.empty_cache()
