"""As much of CuPy as pynorm and its tests use, on emulated devices."""

import copy
import ctypes
import itertools
import sys
import threading
import types
import weakref

import numpy as np

import emulator
from pynorm._binding import _libraries

capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
CUDA, _TYPE_CODES = 2, {"i": 0, "u": 1, "f": 2, "V": 4, "b": 6}  # bfloat16's kind is V


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
    )


def current_device():
    index = ctypes.c_int()
    emulator.runtime().cudaGetDevice(ctypes.byref(index))
    return index.value


class Device:
    def __init__(self, index):
        self.id = index

    def __enter__(self):
        self.previous = current_device()
        if emulator.runtime().cudaSetDevice(self.id):
            raise RuntimeError("invalid device ordinal")
        return self

    def __exit__(self, *error):
        emulator.runtime().cudaSetDevice(self.previous)


class _CurrentStreams(threading.local):
    def __init__(self):
        self.by_device = {}
        self.graph = None  # that is being captured


_streams = _CurrentStreams()


def queue_work(stream):
    emulator.runtime().emulator_queue_work(ctypes.c_void_p(stream))


def follows(later, earlier):
    """Whether a card would run the next work of one stream after all that the other has had."""
    return bool(emulator.runtime().emulator_follows(*map(ctypes.c_void_p, (later, earlier))))


def has_finished(stream):
    """Whether the host has waited for all of a stream's work."""
    return bool(emulator.runtime().emulator_has_finished(ctypes.c_void_p(stream)))


class Graph:
    """CuPy's pool knows nothing of a capture, and takes back what was freed during or after it."""

    def __init__(self):
        self.blocks = []

    def blocks_handed_on(self):
        """How many that a replay would write may by now belong to other arrays."""
        return sum(block() is None for block in self.blocks)


class Stream:
    """Only a name: emulated work has finished when its launch returns."""

    _handles = itertools.count(1 << 20, 8)

    def __init__(self, null=False, non_blocking=False, ptds=False):
        self.ptr = 0 if null else 2 if ptds else next(self._handles)
        self.device_id = current_device()

    def __enter__(self):
        self.previous = get_current_stream()
        _streams.by_device[self.device_id] = self
        return self

    def __exit__(self, *error):
        _streams.by_device[self.device_id] = self.previous

    def begin_capture(self):
        _streams.graph = Graph()
        emulator.runtime().emulator_set_capturing(True)

    def end_capture(self):
        emulator.runtime().emulator_set_capturing(False)
        graph, _streams.graph = _streams.graph, None
        return graph


def get_current_stream():
    return _streams.by_device.get(current_device()) or Stream(null=True)


class _Memory:
    def __init__(self, size):
        address = ctypes.c_void_p()
        if emulator.runtime().cudaMallocAsync(ctypes.byref(address), size, None):
            raise MemoryError(f"cannot allocate {size} bytes")
        weakref.finalize(self, emulator.runtime().cudaFreeAsync, address, None)
        self.ptr, self.device_id = address.value, current_device()
        if _streams.graph is not None:
            _streams.graph.blocks.append(weakref.ref(self))


class MemoryPointer:
    def __init__(self, mem, offset):
        self.mem, self.ptr = mem, mem.ptr + offset

    def __add__(self, offset):
        return MemoryPointer(self.mem, self.ptr - self.mem.ptr + offset)

    def copy_from_host(self, address, size):
        ctypes.memmove(self.ptr, address, size)

    def copy_to_host(self, address, size):
        ctypes.memmove(address, self.ptr, size)


def alloc(size):
    return MemoryPointer(_Memory(size), 0)


def _is_supported(dtype):
    """Any other dtype can only be a view's."""
    return dtype.char in "?bhilqBHILQefdFD" or dtype.name == "bfloat16"


class ndarray:
    def __init__(self, shape, dtype, memptr, strides=None):
        self.shape, self.dtype, self.data = tuple(shape), np.dtype(dtype), memptr
        if not _is_supported(self.dtype):
            raise ValueError(f"Unsupported dtype {self.dtype}")
        # NumPy exports no bfloat16, so the view is of integers.
        self.__array_interface__ = {
            "version": 3,
            "shape": self.shape,
            "strides": strides,
            "typestr": np.dtype(f"u{self.dtype.itemsize}").str,
            "data": (memptr.ptr, False),
        }
        self.strides = np.asarray(self).strides

    @property
    def device(self):
        return Device(self.data.mem.device_id)

    @property
    def host(self):
        """The same memory as a NumPy array, which real CuPy cannot give."""
        return np.asarray(self).view(self.dtype)

    def astype(self, dtype):
        return array(self.host.astype(dtype))

    def reshape(self, shape):
        return self._view(self.host.reshape(shape))

    def view(self, dtype):
        assert np.dtype(dtype).itemsize == self.dtype.itemsize
        view = copy.copy(self)
        view.dtype = np.dtype(dtype)
        return view

    def __getitem__(self, index):
        return self._view(self.host[index])

    def __add__(self, number):
        return self._computed(self.host + number)

    def __pow__(self, number):
        return self._computed(self.host**number)

    def __rtruediv__(self, number):
        return self._computed(number / self.host)

    def _view(self, host):
        offset = host.ctypes.data - self.data.ptr
        assert host.size == 0 or np.shares_memory(host, self.host)
        bits = ndarray(host.shape, f"u{host.itemsize}", self.data + offset, host.strides)
        return bits.view(self.dtype)

    def _computed(self, values):
        if current_device() != self.device.id:
            raise ValueError("the array is not on the current device")
        return array(values)

    def __dlpack_device__(self):
        return CUDA, self.device.id

    def __dlpack__(self, *, stream=None):
        if stream == 0:
            raise ValueError("DLPack has no stream 0")
        if not _is_supported(self.dtype):
            raise BufferError(f"Unknown dtype {self.dtype}")
        self.consumer_stream = stream
        capsule = np.asarray(self).__dlpack__()
        head = Tensor.from_address(capsule_pointer(capsule, b"dltensor"))
        head.device_type, head.device_id = self.__dlpack_device__()
        head.code = _TYPE_CODES[self.dtype.kind]
        for axis, stride in enumerate(self.strides if head.strides else ()):
            head.strides[axis] = exported_stride(stride, self.dtype.itemsize)
        return capsule


def exported_stride(stride, itemsize):
    """CuPy divides as if there were no sign."""
    return stride % 2**64 // itemsize


class Foreign:
    """An array of a library that pynorm does not know."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, *, stream=None):
        return self.array.__dlpack__(stream=stream)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


def empty(shape, dtype):
    return ndarray(shape, dtype, alloc(int(np.prod(shape)) * np.dtype(dtype).itemsize))


def full(shape, value, dtype):
    return array(np.full(shape, value, dtype))


def empty_like(model, dtype):
    like = np.empty_like(getattr(model, "host", model), dtype)
    return ndarray(like.shape, dtype, alloc(like.nbytes), like.strides)


def array(values, order="K"):
    assert order == "K"
    result = empty_like(values, values.dtype)
    result.host[...] = values
    return result


def over(values):
    """A device array in the memory of a NumPy array, which real CuPy cannot give."""
    memory = types.SimpleNamespace(ptr=values.ctypes.data, device_id=0, owner=values)
    return ndarray(values.shape, values.dtype, MemoryPointer(memory, 0), values.strides)


def asnumpy(values):
    return values.host.copy()


cuda = types.SimpleNamespace(
    Device=Device, Stream=Stream, alloc=alloc, get_current_stream=get_current_stream
)

# pynorm would find the real library by its name.
_libraries.KNOWN_TYPES[ndarray] = _libraries._CuPy(sys.modules[__name__])
