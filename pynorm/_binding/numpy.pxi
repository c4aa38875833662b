# NumPy arrays, through its C API: that costs tens of nanoseconds an array where the buffer
# protocol costs hundreds, and it takes bfloat16 and any number of axes. Needs memory.pxi.

cimport numpy as cnp
from cpython.object cimport PyTypeObject
from cpython.ref cimport Py_INCREF

from pynorm._binding cimport native

import numpy as np

from pynorm._binding._libraries import DTYPES, not_a_selector, numpy_dtype, unsupported_dtype


cdef extern from "numpy/arrayobject.h":
    cnp.ndarray PyArray_NewFromDescr(
        PyTypeObject* subtype, cnp.dtype descr, int ndim, const cnp.npy_intp* shape,
        const cnp.npy_intp* strides, void* data, int flags, void* parent
    )
    object PyDataMem_SetHandler(object handler)

cdef enum:
    LARGE_RESULT = 32768  # results of this many bytes or more use _result_policy

cdef int _bfloat16_number = -1  # known once an array of it has been seen
cdef list _numpy_dtypes = [None] * len(DTYPES)  # each filled in on first use


cdef inline int _log_size(native.DType dtype) noexcept:
    """log2 of the dtype's size, since a division for each stride would slow a small call."""
    cdef int size = native.size_of(dtype)
    return (size >> 1) - (size >> 3)


cdef bint _find_dtype(cnp.ndarray array, native.DType* dtype, bint or_8_bit=False) except -1:
    global _bfloat16_number
    cdef int number = cnp.PyArray_TYPE(array)
    if number == cnp.NPY_FLOAT32:
        dtype[0] = native.DType.float32
    elif number == cnp.NPY_FLOAT64:
        dtype[0] = native.DType.float64
    elif number == cnp.NPY_FLOAT16:
        dtype[0] = native.DType.float16
    elif or_8_bit and number == cnp.NPY_INT8:
        dtype[0] = native.DType.int8
    elif number == _bfloat16_number or array.dtype.name == "bfloat16":
        _bfloat16_number = number
        dtype[0] = native.DType.bfloat16
    elif or_8_bit and array.dtype.name == "float8_e4m3fn":
        dtype[0] = native.DType.float8_e4m3fn
    else:
        return False
    return True


cdef bint _view_numpy(cnp.ndarray array, native.Array* view, bint or_8_bit=False) except -1:
    """Fills the view and returns True if the core can use the array without a copy."""
    if not (_find_dtype(array, &view.dtype, or_8_bit) and cnp.PyArray_ISBEHAVED_RO(array)):
        return False
    _view_layout(array, view)
    return True


cdef void _view_layout(cnp.ndarray array, native.Array* view) noexcept:
    cdef int axis, shift = _log_size(view.dtype)
    view.data = cnp.PyArray_DATA(array)
    view.ndim = cnp.PyArray_NDIM(array)
    for axis in range(view.ndim):
        view.shape[axis] = cnp.PyArray_DIM(array, axis)
        view.strides[axis] = cnp.PyArray_STRIDE(array, axis) >> shift


cdef cnp.ndarray _view_selector(str name, cnp.ndarray array, native.Array* view, bint is_mask):
    """Views a mask or offsets, and returns them or the copy that they needed."""
    if array.dtype.kind not in ("b" if is_mask else "iu"):
        raise not_a_selector(name, array.dtype, is_mask)
    if not is_mask:
        array = np.require(array, np.int64, "A")
    view.dtype = native.DType.boolean if is_mask else native.DType.int64
    _view_layout(array, view)
    return array


cdef cnp.ndarray _usable_copy(str name, cnp.ndarray array):
    """An aligned copy in this machine's byte order; float64 for integers and booleans."""
    cdef native.DType dtype
    if _find_dtype(array, &dtype):
        return np.array(array, dtype=array.dtype.newbyteorder("="), order="K")
    if array.dtype.kind in "biu":
        return np.array(array, dtype=np.float64, order="K")
    raise unsupported_dtype(name, array.dtype)


cdef cnp.ndarray _numpy_over(const native.Array* view):
    """A host view's memory as unsigned integers. It does not keep that memory alive."""
    cdef cnp.npy_intp strides[64]
    for axis in range(view.ndim):
        strides[axis] = view.strides[axis] * native.size_of(view.dtype)
    cdef cnp.dtype descr = np.dtype(f"u{native.size_of(view.dtype)}")
    Py_INCREF(descr)
    return PyArray_NewFromDescr(
        <PyTypeObject*>cnp.ndarray, descr, view.ndim, <const cnp.npy_intp*>view.shape, strides,
        view.data, cnp.NPY_ARRAY_WRITEABLE, NULL
    )


cdef cnp.ndarray _copy_for(cnp.ndarray memory, native.Array* view):
    """Points the view at an aligned copy of its `memory`."""
    cdef cnp.ndarray copy = np.array(memory, order="K")
    view.data = cnp.PyArray_DATA(copy)
    for axis in range(view.ndim):
        view.strides[axis] = cnp.PyArray_STRIDE(copy, axis) // cnp.PyArray_ITEMSIZE(copy)
    return copy


cdef cnp.ndarray _new_numpy(native.Array* view):
    """Allocates the array that a dense view describes, and points the view at it."""
    cdef cnp.npy_intp shape[64]
    cdef cnp.npy_intp strides[64]
    cdef cnp.npy_intp size = native.size_of(view.dtype)
    cdef int axis
    for axis in range(view.ndim):
        shape[axis] = view.shape[axis]
        strides[axis] = view.strides[axis] * size
    if _numpy_dtypes[<int>view.dtype] is None:
        _numpy_dtypes[<int>view.dtype] = numpy_dtype(DTYPES[<int>view.dtype])
    cdef cnp.dtype descr = _numpy_dtypes[<int>view.dtype]

    cdef cnp.ndarray result
    is_large = native.element_count(view[0]) * size >= LARGE_RESULT
    usual_policy = PyDataMem_SetHandler(_result_policy) if is_large else None
    try:
        Py_INCREF(descr)
        result = PyArray_NewFromDescr(
            <PyTypeObject*>cnp.ndarray, descr, view.ndim, shape, strides, NULL, 0, NULL
        )
    finally:
        if is_large:
            PyDataMem_SetHandler(usual_policy)
    view.data = cnp.PyArray_DATA(result)
    return result
