"""Stands in for XLA on a GPU: builds the CUDA handler's call frames, on emulated devices."""

import ctypes
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_size_t, c_void_p

import jax.numpy as jnp
import numpy as np
from emulator import cupy_double
from support.backends import EmulatedBackend

from pynorm import _core
from pynorm._binding._device import cuda_backend
from pynorm.jax._handlers import attributes

TYPES = {"int8": 2, "int64": 5, "uint32": 8, "float16": 10, "float32": 11, "float64": 12}
TYPES |= {"bfloat16": 16, "float8_e4m3fn": 20, "bool": 1, "int32": 4}
FAILED = 1  # any address serves as an error


def struct(**fields):
    """As in native/xla/ffi.h, with the header's two words first."""
    return type(
        "Struct", (ctypes.Structure,), {"_fields_": [("header", c_size_t * 2), *fields.items()]}
    )


def function(**arguments):
    return ctypes.CFUNCTYPE(c_void_p, POINTER(struct(**arguments)))


Buffer = struct(type=c_int32, data=c_void_p, ndim=c_int64, shape=POINTER(c_int64))
Buffers = struct(count=c_int64, kinds=c_void_p, items=POINTER(POINTER(Buffer)))
Words = POINTER(POINTER(c_size_t))
Attributes = struct(count=c_int64, kinds=POINTER(c_int32), names=Words, items=Words)
Api = struct(
    version_and_internal=c_void_p * 4,
    create_error=function(message=c_char_p, code=c_int32),
    get_error_message=c_void_p,
    destroy_error=function(error=c_void_p),
    register_handler=c_void_p,
    get_stream=function(context=c_void_p, stream=c_void_p),
    types_and_state=c_void_p * 4,
    allocate=function(context=c_void_p, bytes=c_size_t, alignment=c_size_t, data=c_void_p),
    free=function(context=c_void_p, bytes=c_size_t, data=c_void_p),
    threads_futures_and_run_id=c_void_p * 6,
    get_device=function(context=c_void_p, device=c_int32),
)
CallFrame = struct(
    api=POINTER(Api),
    context=c_void_p,
    stage=c_int32,
    inputs=Buffers,
    results=Buffers,
    attributes=Attributes,
)


def c_array(kind, values):
    return (kind * len(values))(*values)


def buffers(arrays):
    each = [
        Buffer(
            type=TYPES[a.dtype.name],
            data=a.data.ptr,
            ndim=len(a.shape),
            shape=c_array(c_int64, a.shape),
        )
        for a in arrays
    ]
    return Buffers(count=len(each), items=c_array(POINTER(Buffer), [*map(ctypes.pointer, each)]))


def words(rows):
    return c_array(POINTER(c_size_t), [c_array(c_size_t, row) for row in rows])


class Runtime:
    def __init__(self, device):
        self.device, self.backend = device, EmulatedBackend(device)
        with cupy_double.Device(device):
            self.stream = cupy_double.Stream().ptr
        self.blocks, self.allocations, self.has_memory = {}, 0, True
        self.error, self.undestroyed = None, 0
        served = [field for field in Api._fields_ if hasattr(self, field[0])]
        self.api = Api(**{name: kind(getattr(self, name)) for name, kind in served})

    def create_error(self, asked):
        self.error = asked[0].code, asked[0].message.decode()
        return FAILED

    def destroy_error(self, asked):
        self.undestroyed -= 1

    def get_stream(self, asked):
        asked[0].stream = self.stream

    def get_device(self, asked):
        asked[0].device = self.device

    def allocate(self, asked):
        if not self.has_memory or asked[0].alignment > 16:
            self.undestroyed += 1
            return FAILED
        with cupy_double.Device(self.device):
            block = cupy_double.alloc(asked[0].bytes)
        self.blocks[block.ptr, asked[0].bytes], asked[0].data = block, block.ptr
        self.allocations += 1
        return None

    def free(self, asked):
        del self.blocks[asked[0].data, asked[0].bytes]

    def run(self, *arrays, call, names):
        """What the primitive does when it is not traced."""
        inputs = {
            n: self.backend.upload(np.array(a, order="C"))
            for n, a in zip(names, arrays, strict=True)
        }
        results = [
            inputs[name]
            if name in inputs
            else self.backend.upload(np.zeros(kind.shape, kind.dtype))
            for name, kind in call.describe(dict(zip(names, arrays, strict=True))).items()
        ]
        self.execute(call, inputs, results)
        return [jnp.asarray(self.backend.download(result)) for result in results]

    def execute(self, call, inputs, results):
        """Calls the handler on arrays of the device."""
        options = attributes(call, inputs)
        labels = [np.frombuffer(name.encode(), np.uint8) for name in options]
        frame = CallFrame(
            api=ctypes.pointer(self.api),
            inputs=buffers(inputs.values()),
            results=buffers(results),
            attributes=Attributes(
                count=len(options),
                kinds=c_array(c_int32, [1] * len(options)),
                names=words([(label.ctypes.data, label.size) for label in labels]),
                items=words([(TYPES["int64"], a.size, a.ctypes.data) for a in options.values()]),
            ),
        )
        capsule = _core.xla_handler(call.backward, cuda_backend())
        handler = ctypes.CFUNCTYPE(c_void_p, c_void_p)(cupy_double.capsule_pointer(capsule, None))
        if handler(ctypes.byref(frame)):
            raise RuntimeError(*self.error)
