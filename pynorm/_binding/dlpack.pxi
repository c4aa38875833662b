# Tensors and device arrays, through DLPack. Needs numpy.pxi.

from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid
from libc.stdint cimport int64_t, uint64_t

from pynorm._binding cimport native

from pynorm._binding._libraries import unsupported_dtype

cdef enum:
    HOST = -1  # in place of a CUDA device's index

cdef enum Accepts:
    FLOATS, OR_8_BIT, MASK, OFFSETS_ONLY


cdef uint64_t _open_capsule(str name, object capsule, native.Tensor* tensor) except? 0:
    """Returns the flags. The capsule stays unconsumed, so it owns the memory while it lives."""
    cdef native.VersionedTensor* versioned
    if not PyCapsule_IsValid(capsule, "dltensor_versioned"):
        tensor[0] = (<native.Tensor*>PyCapsule_GetPointer(capsule, "dltensor"))[0]
        return 0
    versioned = <native.VersionedTensor*>PyCapsule_GetPointer(capsule, "dltensor_versioned")
    if versioned.major != 1:
        raise TypeError(f"{name} speaks DLPack {versioned.major}, but pynorm speaks DLPack 1")
    tensor[0] = versioned.tensor
    return versioned.flags


cdef const native.ExchangeApi* _exchange_api_of(object library) except? NULL:
    """Null unless the library has a table with every function that is used here."""
    capsule = library.exchange_api
    if capsule is None:
        return NULL
    cdef const native.ExchangeApi* api = <native.ExchangeApi*>PyCapsule_GetPointer(
        capsule, "dlpack_exchange_api"
    )
    return api if api.major == 1 and api.view != NULL and api.current_stream != NULL else NULL


cdef int _device_of(str name, int device_type, int index) except -2:
    if device_type == native.kCpu or device_type == native.kCudaHost:
        return HOST
    if device_type == native.kCuda or device_type == native.kCudaManaged:
        return index
    raise ValueError(f"{name} is on DLPack device type {device_type}; use a CPU or CUDA array")


cdef bint _view_tensor(
    str name, const native.Tensor* tensor, native.Array* view, Accepts accepts
) except -1:
    """Fills the view, or returns False for integers and booleans that it does not accept."""
    cdef int code = tensor.code, bits = tensor.bits * tensor.lanes, axis
    if accepts == MASK or accepts == OFFSETS_ONLY:
        if accepts == MASK and code == native.kBool and bits == 8:
            view.dtype = native.DType.boolean
        elif accepts != MASK and code == native.kInt and bits in (32, 64):
            view.dtype = native.DType.int32 if bits == 32 else native.DType.int64
        else:
            return False
    elif accepts == OR_8_BIT and bits == 8 and code in (native.kInt, native.kFloat8E4m3fn):
        view.dtype = native.DType.int8 if code == native.kInt else native.DType.float8_e4m3fn
    elif code == native.kInt or code == native.kUInt or code == native.kBool:
        return False
    elif code == native.kFloat and tensor.lanes == 1 and bits in (16, 32, 64):
        view.dtype = native.DType.float32 if bits == 32 else (
            native.DType.float64 if bits == 64 else native.DType.float16
        )
    elif code == native.kBfloat and bits == 16:
        view.dtype = native.DType.bfloat16
    else:
        kind = "complex" if code == native.kComplex else f"DLPack type {code} of "
        raise unsupported_dtype(name, f"{kind}{bits}")
    if tensor.ndim > 64:
        raise ValueError(f"{name} has {tensor.ndim} axes, but may have 64 at most")
    view.data = <char*>tensor.data + tensor.byte_offset
    view.ndim = tensor.ndim
    cdef uint64_t dense = 1
    for axis in range(view.ndim - 1, -1, -1):
        view.shape[axis] = tensor.shape[axis]
        view.strides[axis] = (
            <int64_t>dense if tensor.strides == NULL else _signed(tensor.strides[axis], view.dtype)
        )
        dense *= tensor.shape[axis]
    return True


cdef inline int64_t _signed(int64_t stride, native.DType dtype) noexcept:
    """CuPy divides a stride in bytes as if it had no sign, so a negative one comes out huge."""
    cdef int shift = _log_size(dtype)
    return <int64_t>(<uint64_t>stride << shift) >> shift
