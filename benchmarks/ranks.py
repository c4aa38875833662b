"""What synchronizing costs a batch norm on the CPU, with 2 ranks of one thread each.

python -m benchmarks ranks threads
mpiexec -n 2 python -m benchmarks ranks mpi
torchrun --standalone --nproc-per-node 2 -m benchmarks ranks gloo

Both ranks run at once, so plain batch norm shares the memory bus just as the synchronized one does.
The two take turns in bursts, and a burst lasts until its slower rank is done.
"""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch.distributed

import pynorm
from benchmarks import report
from benchmarks.contest import Call, Figures, Results, Row, new_row
from benchmarks.norms import contenders
from benchmarks.norms.cases import Norm, as_numpy
from pynorm import distributed
from pynorm.distributed import Communicator

# On each rank. The narrowest come first, since messages never shrink.
CASES = [
    Norm("batch_norm", (2, 64, 4, 4), axis=1),
    Norm("batch_norm", (32, 64, 56, 56), axis=1),
    Norm("batch_norm", (32, 56, 56, 64)),
    Norm("batch_norm", (32, 512, 7, 7), axis=1),
]
_BURST = 5


def _gathered(comm: Communicator, values: np.ndarray) -> np.ndarray:
    return comm.all_gather(values.view(np.uint8)).view(np.float64)


def _burst(comm: Communicator, call: Call) -> float:
    _gathered(comm, np.zeros(1))  # so that the ranks start together
    start = time.perf_counter()
    for _ in range(_BURST):
        call()
    return _gathered(comm, np.array([time.perf_counter() - start])).max() / _BURST


def _measure(comm: Communicator, case: Norm, rounds: int) -> Row:
    arrays = {name: as_numpy(each) for name, each in case.tensors("cpu", comm.rank).items()}
    entries = {
        "plain": contenders.functions(pynorm, case, arrays),
        "synchronized": contenders.functions(pynorm, case, arrays, "sync_batch_norm", comm=comm),
    }
    own, shared = (each.forward(return_stats=True)[1].mean for each in entries.values())
    np.testing.assert_allclose(shared, _gathered(comm, own).mean(0), atol=1e-6)
    row = new_row(case, threads=1)
    for mode in "forward", "backward":
        calls = {name: each.call(mode) for name, each in entries.items()}
        turns = [{name: _burst(comm, call) for name, call in calls.items()} for _ in range(rounds)]
        row["figures"][mode] = {n: Figures(seconds=[turn[n] for turn in turns]) for n in calls}
    return row


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks ranks", None, __doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("transport", choices=["threads", "mpi", "gloo"])
    parser.add_argument("--rounds", type=int, default=21, help="bursts to take the median of")
    parser.add_argument("--tiny", action="store_true", help="only try out the benchmark")
    options = parser.parse_args(arguments)

    def run(comm: Communicator) -> None:
        rows = [_measure(comm, c.tiny() if options.tiny else c, options.rounds) for c in CASES]
        if comm.rank == 0:
            conditions = f"{report.conditions('cpu')}, over {options.transport}"
            results = Results(command="", conditions=conditions, ours=["synchronized"], rows=rows)
            print(report.text(results))

    pynorm.set_num_threads(1)
    if options.transport == "threads":
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(run, distributed.thread_communicators(2)))
    elif options.transport == "mpi":
        with distributed.MPICommunicator() as comm:
            run(comm)
    else:
        torch.distributed.init_process_group("gloo")
        run(distributed.TorchCommunicator())
        torch.distributed.destroy_process_group()
