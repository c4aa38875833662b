"""The memory floor: a case's full-size arrays each read or written once, with no other work."""

import ctypes
import functools
import os
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import pynorm
from benchmarks.contest import Call, Passes
from benchmarks.norms.cases import Arrays, Norm


@functools.cache
def _library() -> Any:
    with tempfile.TemporaryDirectory() as folder:
        source, built = Path(__file__).parents[1] / "cpp/floor.cpp", Path(folder, "floor.so")
        flags = ["-std=c++17", "-O3", "-march=native", "-fopenmp", "-shared", "-fPIC"]
        subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", built], check=True)
        return ctypes.CDLL(str(built))


def _combine(terms: Sequence[Tensor], out: Tensor, streaming: bool) -> Call:
    if out.is_cuda:  # always a kernel, since a graph might give a copy to a slower copy engine
        return functools.partial(
            (torch.neg, torch.add, torch.addcmul)[len(terms) - 1], *terms, out=out
        )
    addresses = (ctypes.c_void_p * len(terms))(*(term.data_ptr() for term in terms))
    addresses.tensors = *terms, out  # keeps them alive
    target = ctypes.c_void_p(out.data_ptr()), ctypes.c_int64(out.nbytes)
    options = ctypes.c_bool(streaming), pynorm.get_num_threads()
    return functools.partial(_library().floor_sum, addresses, len(terms), *target, *options)


def _traffic(inputs: Sequence[Tensor], outputs: Sequence[Tensor], streaming: bool) -> Call:
    """A function that reads the inputs, and writes new arrays like the outputs.

    Wider dtypes are cut into pieces the size of the smallest array. Each piece of output then
    combines its share of the input.
    """
    smallest = min(each.nbytes for each in (*inputs, *outputs))
    size = smallest // 64 * 64

    def pieces(tensors: Sequence[Tensor]) -> list[Tensor]:
        return [
            each.contiguous().view(-1).view(torch.uint8)[index * size :][:size].view(torch.float32)
            for each in tensors
            for index in range(each.nbytes // smallest)
        ]

    read, written = pieces(inputs), pieces([torch.empty_like(each) for each in outputs])
    calls = [_combine(read[i :: len(written)], out, streaming) for i, out in enumerate(written)]
    return lambda: [call() for call in calls]


def passes(case: Norm, tensors: Arrays, streaming: bool) -> Passes | None:
    x, dy = tensors["x"], tensors["dy"]
    if streaming and x.is_cuda:
        return None
    if case.quantized:
        return Passes(_traffic([x], [torch.empty_like(x, dtype=torch.int8)], streaming))
    if case.has_residual:
        total = tensors["residual"]
        forward = _traffic([x, total], [x, total], streaming)
        # Where their dtypes are the same, one array is the gradient of both x and the residual.
        gradients = [x, total] if case.total_dtype else [x]
        backward = _traffic([dy, total, tensors["dtotal"]], gradients, streaming)
    else:
        beside = [tensors[name] for name in ("gate", "skip") if name in tensors]
        forward = _traffic([x, *beside], [x], streaming)
        backward = _traffic([dy, x, *beside], [x, *beside], streaming)
    return Passes(forward, lambda repeated: backward, lambda: (forward(), backward()))
