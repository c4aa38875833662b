"""The memory floor: a workload's full-size arrays each read or written once, with no other work."""

import ctypes
import functools
import os
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from contenders import Arrays, Modes
from workloads import Workload, aligned

import pynorm


@functools.cache
def _library() -> Any:
    with tempfile.TemporaryDirectory() as folder:
        source, built = Path(__file__).with_name("floor.cpp"), Path(folder, "floor.so")
        flags = ["-std=c++17", "-O3", "-march=native", "-fopenmp", "-shared", "-fPIC"]
        subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", built], check=True)
        return ctypes.CDLL(str(built))


def _sum(terms: Sequence[np.ndarray], out: np.ndarray, streaming: bool) -> Callable[[], None]:
    addresses = (ctypes.c_void_p * len(terms))(*(term.ctypes.data for term in terms))
    addresses.arrays = terms  # keeps them alive
    target = out.ctypes.data_as(ctypes.c_void_p), ctypes.c_int64(out.nbytes)
    options = ctypes.c_bool(streaming), pynorm.get_num_threads()
    return functools.partial(_library().floor_sum, addresses, len(terms), *target, *options)


def traffic(
    inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray], streaming: bool
) -> Callable[[], Any]:
    """A function that reads the inputs and writes the outputs, which are dense and aligned.

    Wider dtypes are cut into pieces the size of the smallest array. Each piece of output is then
    the sum of the bits of its share of the input.
    """
    smallest = min(array.nbytes for array in (*inputs, *outputs))
    size = smallest // 64 * 64

    def pieces(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [
            array.reshape(-1).view(np.uint8)[index * size :][:size]
            for array in arrays
            for index in range(array.nbytes // smallest)
        ]

    read, written = pieces(inputs), pieces(outputs)
    sums = [_sum(read[i :: len(written)], out, streaming) for i, out in enumerate(written)]
    return lambda: [call() for call in sums]


def _floor(work: Workload, arrays: Arrays, dy: np.ndarray, streaming: bool) -> Modes:
    x = arrays["x"]
    if work.quantized:
        return {"fwd": traffic([x], [aligned(np.zeros(x.shape, np.int8))], streaming)}
    y, dx = aligned(x), aligned(x)
    if work.has_residual:
        residual = dtotal = arrays["residual"]
        total = aligned(residual)
        forward = traffic([x, residual], [y, total], streaming)
        # Where their dtypes are the same, one array is the gradient of both x and the residual.
        gradients = [dx, aligned(residual)] if work.total_dtype else [dx]
        backward = traffic([dy, total, dtotal], gradients, streaming)
    else:
        beside = [aligned(arrays[name]) for name in ("gate", "skip") if name in arrays]
        forward = traffic([x, *beside], [y], streaming)
        backward = traffic([dy, x, *beside], [dx, *map(aligned, beside)], streaming)
    return {"fwd": forward, "step": lambda: (forward(), backward())}


FLOORS = {
    "cached floor": functools.partial(_floor, streaming=False),
    "streaming floor": functools.partial(_floor, streaming=True),
}
