"""What synchronizing costs a batch norm layer, on the CPU, with 2 ranks of one thread each.

python benchmarks/sync_batch_norm.py threads
mpiexec -n 2 python benchmarks/sync_batch_norm.py mpi
torchrun --standalone --nproc-per-node 2 benchmarks/sync_batch_norm.py gloo

Both ranks run at once, so plain batch norm shares the memory bus just as the synchronized one does.
The two take turns in bursts, and a burst lasts until its slower rank is done.
"""

import argparse
import functools
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

import pynorm
from pynorm.distributed import (
    Communicator,
    MPICommunicator,
    TorchCommunicator,
    thread_communicators,
)

# The shape on each rank and the channel axis, narrowest first, since messages never shrink.
LAYERS = [
    ((2, 64, 4, 4), 1),
    ((32, 64, 56, 56), 1),
    ((32, 56, 56, 64), 3),
    ((32, 512, 7, 7), 1),
]
BURST = 5


def slowest(comm: Communicator, seconds: float) -> float:
    return comm.all_gather(np.array([seconds]).view(np.uint8)).view(np.float64).max()


def burst(comm: Communicator, call: Callable[[], object]) -> float:
    slowest(comm, 0)  # so that the ranks start together
    start = time.perf_counter()
    for _ in range(BURST):
        call()
    return slowest(comm, time.perf_counter() - start) / BURST


def calls(operator: str, arrays: list[np.ndarray], **options: Any) -> dict[str, Callable[[], Any]]:
    """Results go to arrays that exist already, so that page faults hide none of the difference."""
    x, dy, y, weight, bias = arrays
    forward = functools.partial(
        getattr(pynorm, operator), x, weight, bias, **options, out=y, return_stats=True
    )
    backward = getattr(pynorm, f"{operator}_backward")

    def step() -> Any:
        return backward(dy, x, forward()[1], weight, bias, **options, out=(y, None, None))

    return {"forward": forward, "step": step}


def measure(comm: Communicator, rounds: int) -> None:
    rng = np.random.default_rng(comm.rank)
    lines = ["| Shape per rank | Pass | Plain, µs | Synchronized, µs | Cost |", "|---" * 5 + "|"]
    for shape, axis in LAYERS:
        arrays = [rng.standard_normal(s, np.float32) for s in [shape] * 3 + [shape[axis]] * 2]
        options = {"training": True, "channel_axis": axis}
        plain = calls("batch_norm", arrays, **options)
        synchronized = calls("sync_batch_norm", arrays, **options, comm=comm)

        means = comm.all_gather(plain["forward"]()[1].mean.view(np.uint8)).view(np.float64)
        np.testing.assert_allclose(synchronized["forward"]()[1].mean, means.mean(0), atol=1e-6)

        for name in plain:
            pairs = [[burst(comm, c[name]) for c in (plain, synchronized)] for _ in range(rounds)]
            alone, together = (statistics.median(times) * 1e6 for times in zip(*pairs, strict=True))
            layer = " × ".join(map(str, shape)) + (", channels last" if axis != 1 else "")
            cost = f"{together / alone - 1:+.0%}"
            lines.append(f"| {layer} | {name} | {alone:.0f} | {together:.0f} | {cost} |")
    if comm.rank == 0:
        print("\n".join(lines))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("transport", choices=["threads", "mpi", "gloo"])
    parser.add_argument("--rounds", type=int, default=21, help="bursts to take the median of")
    arguments = parser.parse_args()
    run = functools.partial(measure, rounds=arguments.rounds)
    pynorm.set_num_threads(1)
    if arguments.transport == "threads":
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(run, thread_communicators(2)))
    elif arguments.transport == "mpi":
        with MPICommunicator() as comm:
            run(comm)
    else:
        import torch.distributed

        torch.distributed.init_process_group("gloo")
        run(TorchCommunicator())
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
