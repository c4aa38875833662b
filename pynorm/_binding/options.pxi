# Python values as the core's options. The core checks their ranges.

from cpython.number cimport PyIndex_Check, PyNumber_Index
from libc.stdint cimport int64_t

from pynorm._binding cimport native

import sys

import numpy as np

from pynorm._binding._libraries import DTYPES, dtype_name

# In the order of the core's enumerators.
cdef tuple OPERATORS = ("layer", "rms", "l2", "group", "instance", "batch")
cdef tuple EPS_MODES = ("add", "max")
cdef tuple ACTIVATIONS = (None, *_names(native.kActivationNames, native.kActivationCount)[1:])
cdef tuple GATE_ACTIVATIONS = _names(native.kGateActivationNames, native.kGateActivationCount)
cdef dict _dtype_numbers = {}  # a cache, keyed by the value that the caller passed


cdef tuple _names(const char* const* names, int count):
    return tuple([sys.intern(names[index].decode()) for index in range(count)])


cdef bint _is_bool(object value) except -1:
    return isinstance(value, int) or isinstance(value, np.bool_)


cdef bint _flag(str name, object value) except -1:
    if not _is_bool(value):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return value


cdef double _real(str name, object value) except? -1:
    try:
        return value
    except (TypeError, ValueError, OverflowError):
        raise TypeError(f"{name} must be a real number, got {value!r}") from None


cdef int64_t _integer(str name, object value, str wanted="an int") except? -1:
    if type(value) is not int and (isinstance(value, bool) or not PyIndex_Check(value)):
        raise TypeError(f"{name} must be {wanted}, got {value!r}")
    try:
        return PyNumber_Index(value)
    except OverflowError:
        raise ValueError(f"{name} {value} is out of range") from None
    except TypeError:
        raise TypeError(f"{name} must be {wanted}, got {value!r}") from None


cdef int _choice(str name, object value, tuple choices) except -1:
    cdef int number
    for number in range(len(choices)):  # string literals are interned
        if value is choices[number]:
            return number
    for number in range(len(choices) if value is None or isinstance(value, str) else 0):
        if value == choices[number]:
            return number
    raise ValueError(f"{name} must be one of {choices}, got {value!r}")


cdef native.DType _dtype(str name, object value, bint quantized=False) except *:
    """A name, or a dtype of any library: one of 8 bits if `quantized`, and otherwise not."""
    cdef int number
    try:
        number = _dtype_numbers[value]
    except (KeyError, TypeError):
        known = dtype_name(value)
        number = -1 if known is None else _dtype_numbers.setdefault(value, DTYPES.index(known))
    if number >= 0 and native.is_8_bit(<native.DType>number) == quantized:
        return <native.DType>number
    choices = [
        each for number, each in enumerate(DTYPES)
        if native.is_8_bit(<native.DType>number) == quantized
    ]
    hint = "; quantized_rms_norm and quantized_layer_norm give 8 bits" * (
        not quantized and dtype_name(value) is not None
    )
    raise ValueError(f"{name} must be one of {tuple(choices)}, got {value!r}{hint}")


cdef tuple _several(str name, object value, int count, str wanted):
    if not isinstance(value, (tuple, list)):
        raise TypeError(f"{name} must be {wanted}, got {type(value).__name__}")
    if len(value) != count:
        raise ValueError(f"{name} must be {wanted}, got {len(value)} items")
    return <tuple>value if isinstance(value, tuple) else tuple(value)  # Stats needs no copy


cdef int _set_axes(native.Norm* norm, object axis) except -1:
    cdef str wanted = "an int or a tuple of ints"
    norm.axes.clear()
    if not isinstance(axis, (tuple, list)):
        norm.axes.push_back(_integer("axis", axis, wanted))
        return 0
    for each in axis:
        norm.axes.push_back(_integer("axis", each, wanted))
