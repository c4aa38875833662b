# The shortest way through, for pynorm.torch's inference on rows of a CPU tensor. When a model
# decodes, asking a tensor for its shape, dtype and device from Python costs more than the norm.

cdef bint _view_host_tensor(object torch, object array, native.Array* view) except -1:
    cdef native.Tensor tensor
    if type(array) not in <tuple>torch.plain_types or not array.is_cpu or array.is_neg():
        return False
    return _borrow(torch.exchange_api, array, &tensor) and _view_tensor("x", &tensor, view)


cdef bint _is_dense_with_rows_of(const native.Array* x, object row_shape) except -1:
    cdef int64_t dense = 1
    cdef int axis
    for axis in range(x.ndim - 1, -1, -1):
        if x.shape[axis] != 1 and x.strides[axis] != dense:
            return False
        dense *= x.shape[axis]
    return x.ndim > 0 and len(row_shape) == 1 and row_shape[0] == x.shape[x.ndim - 1]


def forward_rows(Norm norm not None, x, row_shape, weight, bias):
    """y of a norm over the last axis, or None for any call that is not plainly that."""
    cdef native.Forward arrays
    cdef native.Tensor tensor
    cdef native.Context host
    torch = _library_of(x)
    if not isinstance(torch, _Torch):
        return None
    try:
        if not (
            _view_host_tensor(torch, x, &arrays.x)
            and _is_dense_with_rows_of(&arrays.x, row_shape)
            and (weight is None or _view_host_tensor(torch, weight, &arrays.weight))
            and (bias is None or _view_host_tensor(torch, bias, &arrays.bias))
        ):
            return None
        y = torch.new_like(x)
        _borrow(torch.exchange_api, y, &tensor)
        _view_tensor("y", &tensor, &arrays.y)
        _ask_for_huge_pages(&arrays.y)
        with nogil:
            native.forward(norm.norm, arrays, host)
    except (BufferError, RuntimeError, TypeError, ValueError):
        return None  # the long way names the cause
    return y
