# pynorm.torch's way in. `options` is its Norm, and `other` a residual, a skip or a gate.

from cpython.tuple cimport PyTuple_GetSlice


cdef tuple _plain(object named_tuple):
    """Unlike tuple(), this takes no iterator."""
    return PyTuple_GetSlice(named_tuple, 0, len(named_tuple))


cdef Norm _for_autograd(object options):
    (
        kind, eps, axes, memory_format, weight_offset, activation, num_groups, training, momentum,
        _, dtype, total_dtype, gate_activation, gate_first,
    ) = _plain(options)
    cdef native.Operator op = <native.Operator>_choice("kind", kind, OPERATORS)
    cdef Norm result = _channel_norm(op, 1, eps, activation)
    _set_axes(&result.norm, axes)
    result.norm.eps_mode = native.EpsMode.max
    result.norm.num_groups = _integer("num_groups", num_groups)
    result.norm.training = training
    result.norm.momentum = _real("momentum", momentum)
    if gate_activation is not None:
        _set_gate(&result.norm, gate_activation, gate_first)
    result.serves_autograd, result.memory_format = True, memory_format
    return _finished(result, weight_offset, dtype, total_dtype)


def autograd_forward(
    options, x, weight, bias, other, running_mean, running_var, bint return_stats=True
):
    cdef Norm norm = _for_autograd(options)
    if options.process_group is not None:
        norm.synchronize(*options.link(backward=False))
    role = None if other is None else options.name_of_other()
    return norm.forward(
        x, None, return_stats, weight, bias, other if role == "residual" else None, running_mean,
        running_var, other if role == "skip" else None, other if role == "gate" else None,
    )


def autograd_backward(options, dy, dtotal, stats, x, weight, bias, other, needs, copy_dtype):
    """dx, dweight, dbias and a fourth, as torch/_kernel.py says."""
    cdef Norm norm = _for_autograd(options)
    if options.process_group is not None:
        norm.synchronize(*options.link(backward=True))
    cdef tuple wanted = tuple(needs), found
    if other is None:
        found = _plain(norm.backward(
            dy, x, stats, wanted[:3], None, False, weight, bias, dtotal, None, None, False,
            copy_dtype,
        ))
        return found + (None,) if copy_dtype is None else found
    if options.gate_activation is None:
        return _plain(norm.backward(dy, x, stats, wanted, None, False, weight, bias, None, other))
    dx, dweight, dgate = norm.backward(
        dy, x, stats, wanted[:2] + wanted[3:], None, False, weight, None, None, None, other
    )
    return dx, dweight, None, dgate


def statistics_axes(options, int ndim):
    """For each axis of the statistics, the axis of x that has its length; None for the groups."""
    cdef Norm norm = _for_autograd(options)
    axes = native.statistics_axes(norm.norm, ndim)
    return [None if axis == native.kGroups else axis for axis in axes]
