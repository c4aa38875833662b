"""How pynorm compares with itself on the CPU: memory, growth, threads and the fused residual."""

import argparse
import functools
import json
import multiprocessing
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import contenders
import floor
import numpy as np
import report
import timing
from workloads import Workload, aligned

import pynorm

Result = tuple[str, float]

# 64 MiB each, in the shapes that need the most working memory as well as the usual ones.
LARGE = [
    Workload("layer_norm", (4096, 4096)),
    Workload("layer_norm", (8, 2**22), "bfloat16"),
    Workload("add_rms_norm", (2**18, 128), "bfloat16"),
    Workload("layer_norm", (2**18, 64), axis=0),
    Workload("group_norm", (1, 512, 512, 128), "float16", groups=32),
    Workload("group_norm", (512, 2048, 4, 4), axis=1, groups=32),
    Workload("batch_norm", (2**14, 1024), axis=1),
    Workload("batch_norm", (32, 2**19), axis=1),
]
# Also 64 MiB, where a few values per channel are more than x.
WIDE = [
    Workload("group_norm", (2, 2**23), axis=1, groups=1),
    Workload("group_norm", (16, 2**21), "bfloat16", axis=1, groups=32),
]
# 256 KiB each, which is work for a thread or two.
SMALL = [
    Workload("layer_norm", (64, 1024)),
    Workload("group_norm", (1, 32, 32, 64), groups=32),
    Workload("batch_norm", (16, 16, 16, 16), axis=1),
]
# 1 MiB each, where the cost of a call shows, and then 4 MiB.
IN_CACHE = [
    Workload("layer_norm", (256, 1024)),
    Workload("layer_norm", (1, 2**18)),
    Workload("group_norm", (1, 64, 64, 64), axis=1, groups=1),
    Workload("group_norm", (1, 64, 64, 64), groups=32),
    Workload("batch_norm", (16, 4, 64, 64), axis=1),
    Workload("layer_norm", (1024, 1024)),
    Workload("layer_norm", (1, 2**20)),
    Workload("group_norm", (1, 64, 128, 128), axis=1, groups=1),
    Workload("group_norm", (1, 128, 128, 64), groups=32),
    Workload("batch_norm", (64, 4, 64, 64), axis=1),
]


def _kib(field: str) -> int:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def _extra_memory(work: Workload) -> float:
    """The peak beyond inputs and outputs, in percent of x. Runs in a process of its own."""
    pynorm.layer_norm(np.ones((512, 512)))  # starts the threads
    arrays, dy = work.arrays()
    outputs = {name: aligned(array) for name, array in arrays.items()}
    out = (aligned(dy), outputs["residual"]) if work.has_residual else aligned(dy)
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before = _kib("VmHWM")
    operator = getattr(pynorm, work.operator)
    results, pullback = pynorm.vjp(operator, **arrays, **work.options(), out=out, return_stats=True)
    pullback(dy, out=[outputs.get(name) for name in ("x", "weight", "bias")])
    statistics = sum(array.nbytes for array in results[-1] if array is not None)
    return 100 * max(1024 * (_kib("VmHWM") - before) - statistics, 0) / work.nbytes


def _in_new_processes(works: list[Workload]) -> Iterator[Result]:
    # They give freed memory back, or it would hide what they take later.
    returning = {"MALLOC_MMAP_MAX_": "65536", "MALLOC_TRIM_THRESHOLD_": "0"}
    with (
        mock.patch.dict(os.environ, returning),
        multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool,
    ):
        yield from zip(map(str, works), pool.map(_extra_memory, works, 1), strict=True)


def memory() -> Iterator[Result]:
    """Working memory of a step on 64 MiB, beyond inputs and outputs, in percent of x"""
    return _in_new_processes(LARGE)


def wide_memory() -> Iterator[Result]:
    """Working memory of a step of group norm with millions of channels, in percent of x"""
    return _in_new_processes(WIDE)


def _ratio(slower: Callable[[], Any], faster: Callable[[], Any], rounds: int = 9) -> float:
    seconds = timing.medians({"slower": slower, "faster": faster}, rounds)
    return seconds["slower"] / seconds["faster"]


def growth() -> Iterator[Result]:
    """Time of a step on 640 MiB, over the time on 64 MiB"""
    for work in LARGE[0], LARGE[6]:
        arrays, dy = work.arrays()
        tenfold = arrays | {"x": aligned(np.tile(arrays["x"], (10, 1)))}
        more = contenders.ours(work, tenfold, aligned(np.tile(dy, (10, 1))))["step"]
        yield str(work), _ratio(more, contenders.ours(work, arrays, dy)["step"], 5)


def _on_threads(works: list[Workload], first: int, second: int) -> Iterator[Result]:
    """The time of a step on the first number of threads, over that on the second."""

    for work in works:
        step = contenders.ours(work, *work.arrays())["step"]
        calls = {str(count): step for count in (first, second)}
        seconds = timing.medians(calls, 9, before_turn=lambda n: pynorm.set_num_threads(int(n)))
        pynorm.set_num_threads(None)
        yield str(work), seconds[str(first)] / seconds[str(second)]


def threads() -> Iterator[Result]:
    """Speed-up of a step on two threads over one, on 1 and 4 MiB"""
    return _on_threads(IN_CACHE, 1, 2)


def too_many_threads() -> Iterator[Result]:
    """Time of a step on 256 KiB with 64 threads allowed, over the time with one"""
    return _on_threads(SMALL, 64, 1)


def fusion() -> Iterator[Result]:
    """Speed-up of the fused residual over an add and then the plain norm, on 128 MiB"""

    import torch

    def speedups(work: Workload) -> Iterator[Result]:
        arrays, _ = work.arrays()
        x, residual = arrays.pop("x"), arrays.pop("residual")
        fused = functools.partial(getattr(pynorm, work.operator), x, residual, **arrays)
        total = fused()[1]
        plain = functools.partial(
            getattr(pynorm, work.operator.removeprefix("add_")), total, **arrays
        )
        a, b, out = (
            torch.from_numpy(each.view("u1")).view(getattr(torch, work.dtype))
            for each in (x, residual, total)
        )
        adds = {
            "torch.add": lambda: torch.add(a, b, out=out),
            "the floor's": floor.traffic([x, residual], [aligned(x)], streaming=True),
        }
        for name, add in adds.items():
            yield f"{work}, {name}", _ratio(lambda add=add: (add(), plain()), fused)

    yield from speedups(Workload("add_layer_norm", (32768, 1024)))
    yield from speedups(Workload("add_rms_norm", (16384, 4096), "bfloat16"))


PARTS = {
    part.__name__: part for part in (memory, wide_memory, growth, threads, too_many_threads, fusion)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(PARTS), default=list(PARTS))
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the results")
    arguments = parser.parse_args()
    timing.restart_with_memory_kept()
    results: dict[str, Any] = {"machine": timing.machine()}
    ranges = []
    for name in arguments.only:
        print(PARTS[name].__doc__)
        for case, value in PARTS[name]():
            print(f"  {case:50}{value:6.2f}", flush=True)
            results.setdefault(name, {})[case] = value
        values = results[name].values()
        ranges.append([PARTS[name].__doc__, f"{min(values):.1f}", f"{max(values):.1f}"])
    print("", report.markdown(["", "From", "To"], ranges), sep="\n")
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
