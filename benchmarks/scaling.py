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
import numpy as np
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
    out = (aligned(dy), outputs["residual"]) if work.fused else aligned(dy)
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before = _kib("VmHWM")
    operator = getattr(pynorm, work.operator)
    results, pullback = pynorm.vjp(operator, **arrays, **work.options(), out=out, return_stats=True)
    pullback(dy, out=[outputs.get(name) for name in ("x", "weight", "bias")])
    statistics = sum(array.nbytes for array in results[-1] if array is not None)
    return 100 * max(1024 * (_kib("VmHWM") - before) - statistics, 0) / work.nbytes


def memory() -> Iterator[Result]:
    """Working memory of a forward and a backward call, in percent of x"""
    # The new processes give freed memory back, or it would hide what they take later.
    returning = {"MALLOC_MMAP_MAX_": "65536", "MALLOC_TRIM_THRESHOLD_": "0"}
    with (
        mock.patch.dict(os.environ, returning),
        multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool,
    ):
        yield from zip(map(str, LARGE), pool.map(_extra_memory, LARGE, 1), strict=True)


def _ratio(slower: Callable[[], Any], faster: Callable[[], Any], rounds: int = 9) -> float:
    seconds = timing.medians({"slower": slower, "faster": faster}, rounds)
    return seconds["slower"] / seconds["faster"]


def growth() -> Iterator[Result]:
    """Time of a step on ten times the samples, over the time on these"""
    for work in LARGE[0], LARGE[6]:
        arrays, dy = work.arrays()
        tenfold = arrays | {"x": aligned(np.tile(arrays["x"], (10, 1)))}
        more = contenders.ours(work, tenfold, aligned(np.tile(dy, (10, 1))))["step"]
        yield str(work), _ratio(more, contenders.ours(work, arrays, dy)["step"], 5)


def threads() -> Iterator[Result]:
    """Speed-up of a step on two threads over one"""

    def on(count: int, step: Callable[[], Any]) -> None:
        pynorm.set_num_threads(count)
        step()
        pynorm.set_num_threads(None)

    for work in IN_CACHE:
        step = contenders.ours(work, *work.arrays())["step"]
        yield str(work), _ratio(functools.partial(on, 1, step), functools.partial(on, 2, step))


def fusion() -> Iterator[Result]:
    """Speed-up of the fused form over an add and then the plain norm"""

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
            "the floor's": contenders.at_the_floor("add", x, residual, aligned(x), streaming=True),
        }
        for name, add in adds.items():
            yield f"{work}, {name}", _ratio(lambda add=add: (add(), plain()), fused)

    yield from speedups(Workload("add_layer_norm", (32768, 1024)))
    yield from speedups(Workload("add_rms_norm", (16384, 4096), "bfloat16"))


def main() -> None:
    parts = {part.__name__: part for part in (memory, growth, threads, fusion)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=list(parts))
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the results")
    arguments = parser.parse_args()
    timing.restart_with_memory_kept()
    results: dict[str, Any] = {"machine": timing.machine()}
    for name in [arguments.only] if arguments.only else parts:
        print(parts[name].__doc__)
        for case, value in parts[name]():
            print(f"  {case:50}{value:6.2f}", flush=True)
            results.setdefault(name, {})[case] = value
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
