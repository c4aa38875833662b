"""What differs between array libraries. None is imported until one of its arrays is met."""

import contextlib
import functools
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from pynorm._binding._device import cuda_module
from pynorm._binding._results import Array

# A dtype's number is the core's.
DTYPES = ("float32", "float64", "float16", "bfloat16", "int8", "float8_e4m3fn")
ALL_DTYPES = (*DTYPES, "bool", "int32", "int64")  # with those of a mask and of offsets
HOST = -1  # in place of a CUDA device's index


def unsupported_dtype(name: str, dtype: object) -> TypeError:
    return TypeError(f"{name} has dtype {dtype}, but must be float32, float64, float16 or bfloat16")


def not_a_selector(name: str, dtype: object, is_mask: bool) -> TypeError:
    wanted = "boolean" if is_mask else "int32 or int64"
    return TypeError(f"{name} has dtype {dtype}, but must be {wanted}")


def missing(name: str) -> TypeError:
    return TypeError(f"{name} must be an array, got None")


def read_only(name: str) -> ValueError:
    return ValueError(f"{name} is read-only, but is written in place; pass a writeable array")


def numpy_dtype(name: str) -> np.dtype[Any]:
    """The NumPy dtype for one of the names in DTYPES."""
    if hasattr(np, name):
        return np.dtype(name)
    try:
        import ml_dtypes
    except ImportError as error:
        raise TypeError(f"{name} NumPy arrays need the ml_dtypes package") from error
    return np.dtype(getattr(ml_dtypes, name))


def dtype_name(dtype: Any) -> str | None:
    """The name in DTYPES that a string or any library's dtype stands for, or None."""
    name = str(dtype).removeprefix("torch.")
    if name not in DTYPES and dtype is not None:
        with contextlib.suppress(TypeError, ValueError, SyntaxError):
            name = np.dtype(dtype).name
    return name if name in DTYPES else None


def _jax_tracer() -> Any:
    return getattr(sys.modules.get("jax.core"), "Tracer", ())


def refuse_lookalikes(name: str, value: object) -> None:
    """Raises a helpful TypeError for a JAX tracer or a sparse array: neither is strided memory."""
    if isinstance(value, _jax_tracer()):
        raise TypeError(
            f"{name} is a JAX tracer, but this function needs an array's memory; "
            "under jit, grad and vmap use its namesake in pynorm.jax"
        )
    is_sparse = any("sparse" in kind.__module__.split(".") for kind in type(value).__mro__)
    if is_sparse or "sparse" in str(getattr(value, "layout", "")):
        raise TypeError(
            f"{name} must be a plain strided CPU or CUDA array, got a sparse "
            f"{type(value).__name__}; convert it with .toarray() or .to_dense()"
        )


def as_numpy(name: str, value: object) -> np.ndarray[Any, Any]:
    masked = sys.modules.get("numpy.ma")
    if masked is not None and isinstance(value, masked.MaskedArray):
        advice = "pass x.data with where=~np.ma.getmaskarray(x)"
        advice = advice if name == "x" else "fill it with .filled(), or pass its .data"
        raise TypeError(f"{name} is a masked array; {advice}")
    if value is None:
        raise missing(name)
    if not isinstance(value, (np.ndarray, list, tuple)):
        refuse_lookalikes(name, value)
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} is not a rectangular array: {error}") from None
    is_list = isinstance(value, (list, tuple)) and array.dtype.kind == "f"
    return array.astype(np.float64, copy=False) if is_list else array


def overlaps_itself(array: np.ndarray[Any, Any]) -> bool:
    while array.ndim and array.size:
        if np.shares_memory(array[:1], array[1:]):
            return True
        array = array[0, ...]
    return False


class Library:
    """Any DLPack producer: its arrays can be used, but none made. Subclasses can make them."""

    exchange_api: object = None  # DLPack's C table, which gives views, the stream and scratch
    is_pytorch = False

    def export(self, array: Array, stream: int | None) -> object:
        """A DLPack capsule. A producer whose stream is not known here makes `stream` wait."""
        on_gpu = stream is not None and array.__dlpack_device__()[0] not in (1, 3)
        options = {"stream": stream or 1} if on_gpu else {}  # DLPack calls the null stream 1
        try:
            return array.__dlpack__(max_version=(1, 3), **options)
        except TypeError:  # a producer from before DLPack 1
            return array.__dlpack__(**options)

    def exports_float8_as_bytes(self, array: Array) -> bool:
        return False

    def is_immutable(self, array: Array) -> bool:
        """Tries several protocols, since not every producer sets DLPack's read-only flag."""
        if isinstance(array, getattr(sys.modules.get("jax"), "Array", ())):
            return True
        with contextlib.suppress(TypeError, ValueError, BufferError):
            return memoryview(array).readonly
        for name in "__cuda_array_interface__", "__array_interface__":
            with contextlib.suppress(AttributeError, TypeError, RuntimeError):
                return bool(getattr(array, name)["data"][1])
        return False

    def stream(self, device: int) -> int:
        return 0

    def to_float64(self, name: str, array: Array) -> Array:
        if array.__dlpack_device__()[0] != 1:
            raise unsupported_dtype(name, "integer or boolean")
        return np.from_dlpack(array).astype(np.float64)

    def empty_like(self, model: Array) -> Array:
        return self.empty((), 0, 0)

    def empty_as(self, model: Array, dtype: int, memory_format: object) -> Array:
        """`empty_like` in another dtype."""
        return self.empty((), 0, 0)

    def scalar(self, value: float, device: int) -> Array:
        """A float32 on a GPU, set without waiting for it."""
        raise TypeError("scale is a number, but must be an array on x's GPU")

    def empty(self, shape: Sequence[int], dtype: int, device: int) -> Array:
        raise ValueError(
            "x is on a GPU and is neither a PyTorch tensor nor a CuPy array, so pynorm cannot make "
            "results of its kind; pass out=, from PyTorch or CuPy if statistics are wanted too"
        )

    def lends_scratch(self, device: int, stream: int) -> bool:
        """Whether the library supplies scratch memory. If not, the back end allocates its own."""
        return False

    def scratch(self, size: int, device: int) -> tuple[object, int]:
        """Device memory ordered on the current stream: its owner and its address."""
        raise NotImplementedError

    def temporary(self, array: Array) -> Array:
        """Notes that queued work uses an array which the caller will never hold, and returns it."""
        return array

    def mark_written(self, array: Array) -> None:
        """Tells the library that the array has changed."""

    def raise_if_out_of_memory(self, error: Exception) -> None:
        """Re-raises an out-of-memory error as the library's own exception type, if it has one."""


class _Torch(Library):
    is_pytorch = True

    def __init__(self, torch: Any, is_wrapper: bool = False) -> None:
        self.torch = torch
        # Fake, distributed and other wrapper tensors have no memory of their own, so their data
        # pointer is not valid.
        self.is_wrapper = is_wrapper
        self.exchange_api = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
        self.dtypes = [getattr(torch, name) for name in DTYPES]
        # The binding uses these on every call, so it calls them directly, with no Python frame.
        self.float64, self.is_grad_enabled = torch.float64, torch.is_grad_enabled
        self.empty_like = torch.empty_like  # type: ignore[method-assign]

    def export(self, array: Array, stream: int | None) -> object:
        return self.torch.utils.dlpack.to_dlpack(array)

    def stream(self, device: int) -> int:
        # The public way builds a Stream object, which costs as much as a launch.
        return self.torch._C._cuda_getCurrentRawStream(device)

    def to_float64(self, name: str, array: Array) -> Array:
        return array.double()

    def empty_as(self, model: Array, dtype: int, memory_format: object) -> Array:
        layout = memory_format or self.torch.preserve_format
        return self.torch.empty_like(model, dtype=self.dtypes[dtype], memory_format=layout)

    def scalar(self, value: float, device: int) -> Array:
        return self.empty((), DTYPES.index("float32"), device).fill_(value)

    def empty(self, shape: Sequence[int], dtype: int, device: int) -> Array:
        place = "cpu" if device == HOST else f"cuda:{device}"
        return self.torch.empty(shape, dtype=self.dtypes[dtype], device=place)

    def lends_scratch(self, device: int, stream: int) -> bool:
        return True

    def scratch(self, size: int, device: int) -> tuple[object, int]:
        memory = self.empty([(size + 3) // 4], DTYPES.index("float32"), device)
        return memory, memory.data_ptr()

    def mark_written(self, array: Array) -> None:
        self.torch.autograd.graph.increment_version(array)

    def raise_if_out_of_memory(self, error: Exception) -> None:
        kinds = self.torch.OutOfMemoryError, MemoryError
        if isinstance(error, kinds) or "DefaultCPUAllocator" in str(error):
            raise _both(*kinds)(str(error)) from None


@functools.cache
def _both(theirs: type[Exception], ours: type[Exception]) -> type[Exception]:
    """An error that batch-size finders, which catch PyTorch's, also catch. It pickles as theirs."""
    return type(theirs.__name__, (theirs, ours), {"__reduce__": lambda error: (theirs, error.args)})


class _CuPy(Library):
    """CuPy's memory pool is unaware of CUDA graphs, and may reuse memory that a replay writes."""

    def __init__(self, cupy: Any) -> None:
        self.cupy = cupy
        self._captured: list[Array] = []  # kept for ever: nothing signals a graph's end

    def export(self, array: Array, stream: int | None) -> object:
        exported = array.view("int8") if self.exports_float8_as_bytes(array) else array
        return exported.__dlpack__(stream=-1)

    def exports_float8_as_bytes(self, array: Array) -> bool:
        return array.dtype.itemsize == 1 and array.dtype.name == "float8_e4m3fn"

    def stream(self, device: int) -> int:
        with self.cupy.cuda.Device(device):
            return self.cupy.cuda.get_current_stream().ptr

    def to_float64(self, name: str, array: Array) -> Array:
        with array.device:
            return self.temporary(array.astype("float64"))

    def empty_like(self, model: Array) -> Array:
        with model.device:
            return self.cupy.empty_like(model, dtype=model.dtype)

    def empty_as(self, model: Array, dtype: int, memory_format: object) -> Array:
        with model.device:
            return self.cupy.empty_like(model, dtype=numpy_dtype(DTYPES[dtype]))

    def scalar(self, value: float, device: int) -> Array:
        with self.cupy.cuda.Device(device):
            return self.temporary(self.cupy.full((), value, "float32"))

    def empty(self, shape: Sequence[int], dtype: int, device: int) -> Array:
        wanted = numpy_dtype(DTYPES[dtype])
        with self.cupy.cuda.Device(device):
            if wanted.name == "float8_e4m3fn":  # which CuPy has only as a view
                return self.cupy.empty(tuple(shape), "int8").view(wanted)
            return self.cupy.empty(tuple(shape), wanted)

    def lends_scratch(self, device: int, stream: int) -> bool:
        return not cuda_module().is_capturing(device, stream)

    def scratch(self, size: int, device: int) -> tuple[object, int]:
        with self.cupy.cuda.Device(device):
            memory = self.cupy.cuda.alloc(size)
        return memory, memory.ptr

    def temporary(self, array: Array) -> Array:
        device = array.device.id
        if cuda_module().is_capturing(device, self.stream(device)):
            self._captured.append(array)
        return array


FOREIGN = Library()
KNOWN_TYPES: dict[type, Library | None] = {}


def library_of(array: object) -> Library | None:
    """The library of an array, or None for what NumPy should take."""
    kind = type(array)
    if kind not in KNOWN_TYPES:
        KNOWN_TYPES[kind] = _find_library(kind)
    return KNOWN_TYPES[kind]


def _find_library(kind: type) -> Library | None:
    for module_name, type_name, adapter in ("torch", "Tensor", _Torch), ("cupy", "ndarray", _CuPy):
        module = sys.modules.get(module_name)
        if module is not None and issubclass(kind, base := getattr(module, type_name)):
            if adapter is _Torch and kind.__torch_dispatch__ is not base.__torch_dispatch__:  # type: ignore[attr-defined]
                return _Torch(module, is_wrapper=True)
            return KNOWN_TYPES.setdefault(base, adapter(module))
    if issubclass(kind, _jax_tracer()):
        return None
    speaks_dlpack = hasattr(kind, "__dlpack__") and not issubclass(kind, (np.ndarray, np.generic))
    return FOREIGN if speaks_dlpack else None
