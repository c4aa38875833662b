# pynorm.torch's way in. `options` is its Norm.

from cpython.tuple cimport PyTuple_GetSlice


cdef Norm _for_autograd(object options):
    kind, eps, axes, memory_format, weight_offset, activation, num_groups, training, momentum = (
        PyTuple_GetSlice(options, 0, 9)
    )
    if PyTuple_GetSlice(options, 10, 13) != (None, None, None):
        raise ValueError("the binding takes no dtype, total_dtype or gate")
    cdef native.Operator op = <native.Operator>_choice("kind", kind, OPERATORS)
    cdef Norm result = _channel_norm(op, 1, eps, activation)
    _set_axes(&result.norm, axes)
    result.norm.weight_offset = _real("weight_offset", weight_offset)
    result.norm.eps_mode = native.EpsMode.max
    result.norm.num_groups = _integer("num_groups", num_groups)
    result.norm.training = training
    result.norm.momentum = _real("momentum", momentum)
    result.serves_autograd, result.memory_format = True, memory_format
    return result


def autograd_forward(
    options, x, weight, bias, residual, running_mean, running_var, bint return_stats=True
):
    cdef Norm norm = _for_autograd(options)
    if options.process_group is not None:
        norm.synchronize(*options.link(backward=False))
    return norm.forward(x, None, return_stats, weight, bias, residual, running_mean, running_var)


def autograd_backward(options, dy, dtotal, stats, x, weight, bias, other, needs, copy_dtype):
    cdef Norm norm = _for_autograd(options)
    if options.process_group is not None:
        norm.synchronize(*options.link(backward=True))
    dx, dweight, dbias = norm.backward(dy, x, stats, needs[:3], None, False, weight, bias, dtotal)
    return dx, dweight, dbias, None if copy_dtype is None else dx.to(copy_dtype)


def statistics_axes(options, int ndim):
    """For each axis of the statistics, the axis of x that has its length; None for the groups."""
    cdef Norm norm = _for_autograd(options)
    axes = native.statistics_axes(norm.norm, ndim)
    return [None if axis == native.kGroups else axis for axis in axes]
