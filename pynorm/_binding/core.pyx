# cython: auto_pickle=False, binding=False, boundscheck=False, wraparound=False
"""The way from Python into the C++ core: view the arrays, allocate, one call without the GIL."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t

from pynorm._binding cimport native

from pynorm._binding._results import Stats

cnp.import_array()

# One module, so that the C compiler sees all of a call. Each part needs only those above it.
include "options.pxi"
include "memory.pxi"
include "numpy.pxi"
include "dlpack.pxi"
include "site.pxi"
include "views.pxi"
include "call.pxi"
include "returns.pxi"
include "exchange.pxi"

cdef extern from *:
    const char* PYNORM_VERSION

VERSION = PYNORM_VERSION.decode()
CENTRED = frozenset(
    [kind for op, kind in enumerate(OPERATORS) if native.is_centred(<native.Operator><int>op)]
)


@cython.final
@cython.no_gc
@cython.freelist(4)
cdef class Norm:
    """An operator with its options. The functions below make one."""

    cdef native.Norm norm
    cdef native.CallbackExchange exchange
    cdef object link  # what the exchange calls
    cdef bint serves_autograd  # the statistics are then one tensor
    cdef object memory_format  # PyTorch's, for results of x's shape
    cdef public bint returns_variance

    def synchronize(self, link, int ranks):
        self.link = link
        _connect(&self.exchange, link, ranks)
        self.norm.exchange = &self.exchange

    def gated(self, activation, gate_first):
        _set_gate(&self.norm, activation, gate_first)
        return self

    def quantized(self, dtype, block):
        self.norm.dtype = _dtype("dtype", dtype, quantized=True)
        if block is not None:
            self.norm.block = _integer("block", block)
        return self

    cpdef forward(
        self, x, out, bint return_stats, weight=None, bias=None, residual=None, running_mean=None,
        running_var=None, skip=None, gate=None, scale=None
    ):
        """y; or a tuple of y, any scale and total, and the statistics and variance if asked for."""
        cdef native.Forward arrays
        cdef _Call call = _Call.of(&self.norm, FORWARD, &arrays, self.serves_autograd)
        call.memory_format = self.memory_format
        try:
            call.give_all(
                x, out, (weight, bias, residual, running_mean, running_var, skip, gate, scale)
            )
            results = _outputs(call, out, residual is not None, scale)
            if return_stats and self.serves_autograd:
                results = _joined(results, call.packed_statistics(None))
            elif return_stats:
                mean = call.result(FORWARD.mean, None) if call.takes(FORWARD.mean) else None
                stats = _new_tuple(Stats, (mean, call.result(FORWARD.rstd, None)))
                results = _joined(results, stats)
            if self.returns_variance:
                results = _joined(results, call.result(FORWARD.rows["variance"], None))
            call.run()
        except (MemoryError, RuntimeError) as error:
            call.explain(error)
            raise
        return results

    cpdef backward(
        self, dy, x, stats, needs, out, accumulate, weight=None, bias=None, dtotal=None,
        skip=None, gate=None, bint from_output=False, copy_dtype=None
    ):
        """The gradients by name. With a `copy_dtype`, a plain tuple that ends with dx in that."""
        cdef _Returns returns = (
            SKIP_GRADIENTS if skip is not None else GRADIENTS if gate is None else GATED_GRADIENTS
        )
        cdef native.Backward arrays
        arrays.from_output = from_output
        cdef _Call call = _Call.of(&self.norm, BACKWARD, &arrays, self.serves_autograd)
        call.memory_format = self.memory_format
        try:
            call.give_all(x, out, (weight, bias, dtotal, skip, gate))
            call.give(DY, dy)
            if self.serves_autograd:
                call.packed_statistics(stats)
            else:
                mean, rstd = _several("stats", stats, 2, "the forward call's Stats(mean, rstd)")
                if mean is not None:
                    call.give(BACKWARD.mean, mean)
                call.give(BACKWARD.rstd, rstd)
            gradients = _gradients(call, returns, needs, out, accumulate)
            if copy_dtype is not None:
                copy = call.result_again(
                    BACKWARD.rows["dx_copy"], returns.rows[0], _dtype("copy_dtype", copy_dtype)
                )
                gradients = (*gradients, copy)
            call.run()
        except (MemoryError, RuntimeError) as error:
            call.explain(error)
            raise
        return gradients


cdef Norm _feature_norm(native.Operator op, object axis, object eps):
    cdef Norm result = Norm.__new__(Norm)
    result.norm.op = op
    result.norm.eps = _real("eps", eps)
    _set_axes(&result.norm, axis)
    return result


cdef Norm _channel_norm(native.Operator op, object channel_axis, object eps, object activation):
    cdef Norm result = Norm.__new__(Norm)
    result.norm.op = op
    result.norm.eps = _real("eps", eps)
    result.norm.channel_axis = _integer("channel_axis", channel_axis)
    result.norm.activation = <native.Activation>_choice("activation", activation, ACTIVATIONS)
    return result


cdef Norm _finished(Norm result, object weight_offset, object dtype, object total_dtype=None):
    result.norm.weight_offset = _real("weight_offset", weight_offset)
    _set_dtypes(&result.norm, dtype, total_dtype)
    return result


def layer(axis, eps, weight_offset, dtype, total_dtype=None):
    cdef Norm result = _feature_norm(native.Operator.layer, axis, eps)
    return _finished(result, weight_offset, dtype, total_dtype)


def rms(axis, eps, weight_offset, dtype, total_dtype=None):
    cdef Norm result = _feature_norm(native.Operator.rms, axis, eps)
    return _finished(result, weight_offset, dtype, total_dtype)


def l2(axis, eps, eps_mode, dtype):
    cdef Norm result = _feature_norm(native.Operator.l2, axis, eps)
    result.norm.eps_mode = <native.EpsMode>_choice("eps_mode", eps_mode, ("add", "max"))
    return _finished(result, 0.0, dtype)


def group(num_groups, channel_axis, eps, activation, weight_offset=0.0, dtype=None):
    cdef Norm result = _channel_norm(native.Operator.group, channel_axis, eps, activation)
    result.norm.num_groups = _integer("num_groups", num_groups)
    return _finished(result, weight_offset, dtype)


def instance(channel_axis, eps, activation, weight_offset, dtype):
    cdef Norm result = _channel_norm(native.Operator.instance, channel_axis, eps, activation)
    return _finished(result, weight_offset, dtype)


def batch(training, channel_axis, eps, activation, momentum=0.1, bint unbiased=True, dtype=None):
    cdef Norm result = _channel_norm(native.Operator.batch, channel_axis, eps, activation)
    result.norm.training = _flag("training", training)
    result.norm.momentum = _real("momentum", momentum)
    result.norm.unbiased = unbiased
    return _finished(result, 0.0, dtype)


include "autograd.pxi"
include "xla.pxi"


def shape_of(str name, array):
    cdef native.Array view
    cdef _Viewer viewer = _Viewer.__new__(_Viewer)
    viewer.follow(array, None)
    viewer.read(name, array, &view)
    return tuple([view.shape[axis] for axis in range(view.ndim)])


def shares_memory(a, b):
    cdef native.Array first, second
    cdef _Viewer viewer = _Viewer.__new__(_Viewer)
    viewer.follow(a, b)
    viewer.read("out", a, &first)
    viewer.read("x", b, &second)
    return native.overlap(first, second)


def set_num_threads(n):
    cdef int64_t count = 0 if n is None else _integer("n, the number of threads,", n)
    if n is not None and not 0 < count < 2**31:
        raise ValueError(f"n, the number of threads, must be from 1 to 4096, got {n}")
    native.set_num_threads(count)


def get_num_threads():
    return native.get_num_threads()


def built_with_openmp():
    return native.built_with_openmp()


def isa():
    return native.isa().decode()


def available_isas():
    return [name.decode() for name in native.available_isas()]


def set_isa(str name):
    native.set_isa(name.encode())
