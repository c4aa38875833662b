"""Between MXNet's conventions and pynorm's: std for rstd, its shapes, and req for accumulate."""

import contextlib
import numbers
from collections.abc import Iterator, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from pynorm._binding._libraries import FOREIGN, as_numpy, library_of
from pynorm._binding._results import Array, Outputs
from pynorm._core import shape_of

Shape: TypeAlias = tuple[int, ...]
Request: TypeAlias = Literal["write", "add", "null"]
Requests: TypeAlias = Request | Sequence[Request]


def shape_with_axes(name: str, data: Array, least: int, operator: str) -> Shape:
    shape = shape_of(name, data)
    if len(shape) < least:
        raise ValueError(f"{name} has shape {shape}, but {operator} needs {least} axes or more")
    return shape


def expect_shape(shape: Shape, **arrays: Array) -> None:
    for name, array in arrays.items():
        if (found := shape_of(name, array)) != shape:
            raise ValueError(f"{name} has shape {found}, but must have shape {shape}")


def checked_axis(axis: int, shape: Shape) -> int:
    if isinstance(axis, bool) or not isinstance(axis, numbers.Integral):
        raise TypeError(f"axis must be an int, got {axis!r}")
    if not -len(shape) <= axis < len(shape):
        raise ValueError(f"axis {axis} is out of range for data of shape {shape}")
    return axis % len(shape)


def without(axes: Sequence[int], shape: Shape) -> Shape:
    return tuple(length for axis, length in enumerate(shape) if axis not in axes)


def collapsed(axes: Sequence[int], shape: Shape) -> Shape:
    return tuple(1 if axis in axes else length for axis, length in enumerate(shape))


def indexable(name: str, array: Array) -> Array:
    """The same memory as an array of NumPy, PyTorch or CuPy."""
    library = library_of(array)
    if library is None:
        return as_numpy(name, array)
    return np.from_dlpack(array) if library is FOREIGN else array


def float64(name: str, array: Array) -> Array:
    array = indexable(name, array)
    library = library_of(array)
    return array.astype(float, copy=False) if library is None else library.to_float64(name, array)


def temporary(array: Array) -> Array:
    library = library_of(array)
    return array if library is None else library.temporary(array)


@contextlib.contextmanager
def _arithmetic_on(array: Array) -> Iterator[None]:
    """Silences NumPy's warnings, as in the kernels, and selects the array's device for CuPy."""
    is_cupy = hasattr(getattr(array, "device", None), "id")
    with np.errstate(all="ignore"), array.device if is_cupy else contextlib.nullcontext():
        yield


def reciprocal(name: str, array: Array, shape: Shape) -> Array:
    array = float64(name, temporary(array))
    with _arithmetic_on(array):
        return temporary(1 / array).reshape(shape)


def rstd_from(var: Array, eps: float) -> Array:
    var = float64("var", var)
    with _arithmetic_on(var):
        return temporary(1 / temporary(temporary(var + float(eps)) ** 0.5))


def gradient_keywords(req: Requests, out: Outputs, gradients: int = 3) -> dict[str, Any]:
    """The `needs`, `out` and `accumulate` keywords, for an operator with that many `gradients`."""
    requests: Sequence[str] = [req] * gradients if isinstance(req, str) else req
    is_list = isinstance(requests, (list, tuple)) and len(requests) in (gradients, 3)
    if not is_list or any(each not in ("write", "add", "null") for each in requests):
        raise ValueError(f"req must be 'write', 'add' or 'null', or one per gradient, got {req!r}")
    if out is not None and not (isinstance(out, (list, tuple)) and len(out) == 3):
        raise TypeError("out must be a triple (dx, dweight, dbias), in which any may be None")
    requests = [*requests[:gradients], *["null"] * (3 - gradients)]
    outputs = (None, None, None) if out is None else tuple(out)
    for name, request, array in zip(("dx", "dweight", "dbias"), requests, outputs, strict=True):
        if request == "add" and array is None:
            raise ValueError(f"req 'add' needs an array to add into, but out has none for {name}")
    return {
        "needs": [each != "null" for each in requests],
        "out": outputs,
        "accumulate": [each == "add" for each in requests],
    }
