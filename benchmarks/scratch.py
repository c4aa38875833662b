"""The working memory of a step on the CPU, beyond its inputs and outputs."""

import argparse
import multiprocessing
import re
from pathlib import Path

import numpy as np

import pynorm
from benchmarks import report
from benchmarks.norms.cases import Norm, as_numpy

# 64 MiB each, in the shapes that need the most working memory as well as the usual ones.
CASES = [
    Norm("layer_norm", (4096, 4096)),
    Norm("layer_norm", (8, 2**22), "bfloat16"),
    Norm("add_rms_norm", (2**18, 128), "bfloat16"),
    Norm("layer_norm", (2**18, 64), axis=0),
    Norm("group_norm", (1, 512, 512, 128), "float16", groups=32),
    Norm("group_norm", (512, 2048, 4, 4), axis=1, groups=32),
    Norm("group_norm", (2, 2**23), axis=1, groups=1),
    Norm("group_norm", (16, 2**21), "bfloat16", axis=1, groups=32),
    Norm("batch_norm", (2**14, 1024), axis=1),
    Norm("batch_norm", (32, 2**19), axis=1),
]


def _peak_bytes() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def _working_bytes(case: Norm) -> int:
    pynorm.layer_norm(np.ones((512, 512)))  # starts the threads
    arrays = {name: as_numpy(each) for name, each in case.tensors("cpu").items()}
    outputs = {name: array.copy() for name, array in arrays.items()}
    out = (outputs["dy"], outputs["residual"]) if case.has_residual else outputs["dy"]
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before = _peak_bytes()
    operator = getattr(pynorm, case.operator)
    results, pullback = pynorm.vjp(operator, **case.arguments(arrays), out=out, return_stats=True)
    pullback(arrays["dy"], out=[outputs.get(name) for name in ("x", "weight", "bias")])
    statistics = sum(array.nbytes for array in results[-1] if array is not None)
    return max(_peak_bytes() - before - statistics, 0)


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks scratch", description=__doc__)
    parser.add_argument("--filter", default="", metavar="REGEX", help="run the cases that match")
    pattern = parser.parse_args(arguments).filter
    if not (cases := [case for case in CASES if re.search(pattern, str(case))]):
        parser.error(f"no case matches {pattern!r}")
    # A new process for each, or memory that was freed earlier would hide what a case takes.
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        sizes = pool.map(_working_bytes, cases, 1)
    shares = {str(case): size / case.nbytes for case, size in zip(cases, sizes, strict=True)}
    print(report.markdown([{"Case": c, "Of x": f"{share:.1%}"} for c, share in shares.items()]))
