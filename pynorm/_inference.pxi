# The shortest way through, for pynorm.torch's inference on a dense CPU tensor. Between two matrix
# products the caches are cold, and asking a tensor for its shape, dtype and layout from Python
# costs as much as a small norm. A call that is not plainly right gives None and goes the long way.

def infer_rows(Norm norm not None, x, row_shape, weight, bias):
    """y of a norm over the last axis, which must have `row_shape`."""
    cdef native.Forward arrays
    if not (_view_host_tensor(x, &arrays.x) and arrays.x.ndim > 0 and _is_dense(&arrays.x, False)):
        return None
    if not isinstance(row_shape, (tuple, list)) or len(row_shape) != 1:
        return None
    if row_shape[0] != arrays.x.shape[arrays.x.ndim - 1]:
        return None
    return _infer(norm, &arrays, x, weight, bias)


def infer_channels(Norm norm not None, x, weight, bias, running_mean, running_var):
    """y of a batch norm with frozen statistics."""
    cdef native.Forward arrays
    if not (
        _view_host_tensor(x, &arrays.x)
        and (_is_dense(&arrays.x, False) or _is_dense(&arrays.x, True))
        and _view_host_tensor(running_mean, &arrays.running_mean)
        and _view_host_tensor(running_var, &arrays.running_var)
    ):
        return None
    return _infer(norm, &arrays, x, weight, bias)


cdef object _infer(Norm norm, native.Forward* arrays, object x, object weight, object bias):
    cdef native.Context host
    if weight is not None and not _view_host_tensor(weight, &arrays.weight):
        return None
    if bias is not None and not _view_host_tensor(bias, &arrays.bias):
        return None
    _copies = (  # held until the kernel is done
        _align_given(&arrays.weight), _align_given(&arrays.bias),
        _align_given(&arrays.running_mean), _align_given(&arrays.running_var),
    )
    torch = _library_of(x)
    try:
        y = torch.new_like(x)
        _view_memory(torch, y, &arrays.y)
        _ask_for_huge_pages(&arrays.y)
        with nogil:
            native.forward(norm.norm, arrays[0], host)
    except (RuntimeError, ValueError):
        return None
    return y


cdef _AlignedCopy _align_given(native.Array* view):
    return _align(view) if view.ndim >= 0 else None


cdef bint _view_host_tensor(object array, native.Array* view) except -1:
    torch = _library_of(array)
    if type(torch) is not _Torch or type(array) not in <tuple>torch.plain_types:
        return False
    try:
        return array.is_cpu and not array.is_neg() and _view_memory(torch, array, view)
    except (BufferError, RuntimeError, TypeError, ValueError):
        return False


cdef bint _view_memory(object torch, object array, native.Array* view) except -1:
    cdef native.Tensor tensor
    return _borrow(torch.exchange_api, array, &tensor) and _view_tensor("x", &tensor, view)


cdef bint _is_dense(const native.Array* x, bint channels_last) noexcept:
    if channels_last and x.ndim not in (4, 5):
        return False
    cdef int64_t step = x.shape[1] if channels_last else 1
    cdef int axis
    for axis in range(x.ndim - 1, -1, -1):
        if channels_last and axis == 1:
            if x.strides[axis] != 1:
                return False
        elif x.shape[axis] != 1:
            if x.strides[axis] != step:
                return False
            step *= x.shape[axis]
    return True
