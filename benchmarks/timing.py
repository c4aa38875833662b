"""How the CPU benchmarks time things."""

import os
import platform
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import pynorm

# With these, glibc keeps freed memory, so nobody is timed on page faults.
_KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}


def restart_with_memory_kept() -> None:
    if not _KEEP_MEMORY.items() <= os.environ.items():
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | _KEEP_MEMORY)


def _let_threads_idle() -> None:
    """Waits, for a second at most, until no thread pool spins on a core."""
    for _ in range(50):
        before = time.process_time()
        time.sleep(0.02)
        if time.process_time() - before < 0.002:
            return


def medians(
    calls: Mapping[str, Callable[[], Any]],
    rounds: int,
    before_turn: Callable[[str], Any] = lambda name: None,
) -> dict[str, float]:
    """Seconds per call. The calls take turns, each once the last one's threads are idle."""

    def once(call: Callable[[], Any]) -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            _let_threads_idle()
            before_turn(name)
            turn: list[float] = []
            deadline = time.perf_counter() + 0.02
            while len(turn) < 3 or time.perf_counter() < deadline:
                turn.append(once(call))
            samples[name].append(statistics.median(turn[1:]))  # the first wakes threads and caches
    return {name: statistics.median(times) for name, times in samples.items()}


def machine() -> dict[str, Any]:
    described = Path("/proc/cpuinfo")
    lines = described.read_text().splitlines() if described.exists() else []
    names = [line.partition(": ")[2] for line in lines if line.startswith("model name")]
    return {"cpu": names[0] if names else platform.machine(), **pynorm.info()}
