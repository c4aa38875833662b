"""Trains a batch norm layer on a batch that is spread unevenly over processes.

mpiexec -n 2 python examples/sync_batch_norm.py
torchrun --standalone --nproc-per-node 2 examples/sync_batch_norm.py
"""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import pynorm
from pynorm.distributed import Communicator, MPICommunicator, TorchCommunicator

SAMPLES, CHANNELS, STEPS = 16, 4, 50


@contextlib.contextmanager
def communicator() -> Iterator[Communicator]:
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        with MPICommunicator() as comm:
            yield comm
        return
    import torch.distributed

    torch.distributed.init_process_group("gloo")
    with TorchCommunicator() as comm:
        yield comm
    torch.distributed.destroy_process_group()


def sum_over_ranks(comm: Communicator, share: np.ndarray) -> np.ndarray:
    return comm.all_gather(share.view(np.uint8)).view(share.dtype).sum(0)


def train(
    forward: Callable[..., Any],
    total: Callable[[np.ndarray], np.ndarray],
    x: np.ndarray,
    target: np.ndarray,
) -> np.ndarray:
    """Gradient descent on the squared error. Returns what the layer has learnt."""
    weight, bias = np.ones(CHANNELS), np.zeros(CHANNELS)
    running = {"running_mean": np.zeros(CHANNELS), "running_var": np.ones(CHANNELS)}
    for _ in range(STEPS):
        y, pullback = forward(x, weight, bias, training=True, **running)
        _, dweight, dbias = pullback((y - target) / (SAMPLES * 8 * 8))
        weight -= 0.5 * total(dweight)  # each rank has its share of a parameter's gradient
        bias -= 0.5 * total(dbias)
    return np.array([weight, bias, *running.values()])


def main() -> None:
    x = np.random.default_rng(0).normal(5, 2, (SAMPLES, CHANNELS, 8, 8))
    target = x - 4  # so the weight should approach 2, and the bias 1

    with communicator() as comm:
        borders = [SAMPLES * rank**2 // comm.size**2 for rank in (comm.rank, comm.rank + 1)]
        mine = slice(*borders)
        forward = functools.partial(pynorm.vjp, pynorm.sync_batch_norm, comm=comm, key="bn1")
        learnt = train(forward, functools.partial(sum_over_ranks, comm), x[mine], target[mine])

    alone = train(functools.partial(pynorm.vjp, pynorm.batch_norm), np.asarray, x, target)
    np.testing.assert_allclose(learnt, alone, rtol=1e-10)
    if comm.rank == 0:
        print(f"weight {learnt[0].round(2)}, bias {learnt[1].round(2)}")
        print(f"{comm.size} ranks match one process with the whole batch")


if __name__ == "__main__":
    main()
