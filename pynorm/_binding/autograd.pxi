# The entry points for pynorm.torch. `options` is its Norm; see torch/_routes/_kernel.py for the
# other arguments.


cpdef Norm autograd_norm(options):
    cdef Norm result = norm(
        options.kind,
        options.eps,
        axis=options.axes,
        eps_mode="max" if options.kind == "l2" else "add",
        num_groups=options.num_groups,
        training=bool(options.training),
        momentum=options.momentum,
        weight_offset=options.weight_offset,
        activation=options.activation,
        negative_slope=options.negative_slope,
        gate_activation=options.gate_activation or "silu",
        gate_first=options.gate_first,
        dtype=options.dtype,
        total_dtype=options.total_dtype,
    )
    result.serves_autograd, result.memory_format = True, options.memory_format
    return result


def autograd_forward(options, x, weight, bias, dict operands, bint return_stats=True):
    cdef Norm norm = autograd_norm(options)
    if options.process_group is not None:
        norm.synchronize(*options.link(backward=False))
    return norm.run_forward(x, None, return_stats, weight, bias, operands)


def autograd_backward(options, dy, stats, x, weight, bias, dict operands, needs, copy_dtype):
    cdef Norm norm = autograd_norm(options)
    if options.process_group is not None:
        norm.synchronize(*options.link(backward=True))
    cdef native.Backward arrays
    arrays.frozen = options.frozen
    cdef _Call call = _Call.of(&norm.norm, BACKWARD, &arrays, True)
    call.memory_format = norm.memory_format
    try:
        call.give_all(x, None, weight, bias, operands)
        call.give(DY, dy)
        call.packed_statistics(stats)
        gradients = {name: call.gradient(BACKWARD.rows[name], None, False) for name in needs}
        if copy_dtype is not None:
            gradients["dx_copy"] = call.copy_of_dx(copy_dtype)
        call.run()
    except (MemoryError, RuntimeError) as error:
        call.explain(error)
        raise
    return gradients
