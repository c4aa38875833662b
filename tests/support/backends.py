"""The places where the tables of cases run."""

import contextlib
import ctypes

import emulator
import numpy as np
import pytest
from emulator import cupy_double

import pynorm
from pynorm import _core


class Backend:
    """The CPU with one instruction set. Others keep an array's strides as they move it."""

    def __init__(self, name):
        self.name = name

    @contextlib.contextmanager
    def active(self):
        before = _core.isa()
        _core.set_isa(self.name)
        try:
            yield self
        finally:
            _core.set_isa(before)

    def upload(self, array):
        return array

    def download(self, array):
        return array


def _extent(address, shape, strides, itemsize):
    """The lowest address of an array, rounded down to a pack, and the bytes from there on."""
    steps = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
    start = address + sum(step for step in steps if step < 0)
    end = address + sum(step for step in steps if step > 0) + itemsize
    return start - start % 16, end - start + start % 16


class CuPyBackend:
    """A GPU through CuPy. An array keeps its strides and its alignment, and so its gaps."""

    def __init__(self, device=0):
        self.device = device

    @contextlib.contextmanager
    def active(self):
        self.cupy = pytest.importorskip("cupy")
        yield self

    def upload(self, array):
        with self.cupy.cuda.Device(self.device):
            bits = f"u{array.itemsize}"  # CuPy has float8 only as a view
            if array.size == 0:
                return self.cupy.empty(array.shape, bits).view(array.dtype)
            start, size = _extent(array.ctypes.data, array.shape, array.strides, array.itemsize)
            memory = self.cupy.cuda.alloc(size)
            memory.copy_from_host(start, size)
            data = memory + (array.ctypes.data - start)
            return self.cupy.ndarray(array.shape, bits, data, array.strides).view(array.dtype)

    def download(self, array):
        if 0 in array.shape:
            return np.empty(array.shape, array.dtype)
        start, size = _extent(array.data.ptr, array.shape, array.strides, array.dtype.itemsize)
        memory = np.empty(size, np.uint8)
        with array.device:
            (array.data + (start - array.data.ptr)).copy_to_host(memory.ctypes.data, size)
        return np.ndarray(array.shape, array.dtype, memory, array.data.ptr - start, array.strides)


class EmulatedBackend(CuPyBackend):
    """The CUDA kernels on the host, through a double of CuPy."""

    cupy = cupy_double

    @contextlib.contextmanager
    def active(self):
        if emulator.toolkit_headers() is None:
            pytest.skip("the emulator needs the CUDA toolkit's headers")
        with emulator.installed():
            yield self


class TorchBackend:
    """A GPU through PyTorch, which has no negative strides: such arrays are made dense."""

    def __init__(self, device="cuda"):
        self.device = device

    @contextlib.contextmanager
    def active(self):
        self.torch = pytest.importorskip("torch")
        yield self

    def upload(self, array):
        dtype = getattr(self.torch, array.dtype.name)
        if array.size == 0:
            return self.torch.empty(array.shape, dtype=dtype, device=self.device)
        if min(array.strides, default=0) < 0:
            array = array.copy("K")
        start, size = _extent(array.ctypes.data, array.shape, array.strides, array.itemsize)
        memory = self.torch.frombuffer(bytearray(ctypes.string_at(start, size)), dtype=dtype)
        strides = [stride // array.itemsize for stride in array.strides]
        offset = (array.ctypes.data - start) // array.itemsize
        return memory.to(self.device).as_strided(array.shape, strides, offset)

    def download(self, tensor):
        integers = tensor.view(getattr(self.torch, f"int{8 * tensor.itemsize}"))
        return integers.cpu().numpy().view(str(tensor.dtype).removeprefix("torch."))


CPU_BACKENDS = [pytest.param(Backend(isa), id=isa) for isa in pynorm.info()["available_isas"]]
CUDA_BACKENDS = [
    pytest.param(EmulatedBackend(), id="emulated", marks=pytest.mark.emulated),
    pytest.param(CuPyBackend(), id="cupy", marks=pytest.mark.gpu),
    pytest.param(TorchBackend(), id="torch", marks=pytest.mark.gpu),
]
BACKENDS = CPU_BACKENDS + CUDA_BACKENDS
