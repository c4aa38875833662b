# cython: auto_pickle=False, binding=False, boundscheck=False, wraparound=False
"""Python's entry to the C++ core: view the arrays, allocate results, call without the GIL."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t

from pynorm._binding cimport native

from pynorm._binding._libraries import missing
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
    [name for op, name in enumerate(OPERATORS) if native.is_centred(<native.Operator><int>op)]
)


cdef tuple _statistics(object stats):
    cdef tuple both = _several("stats", stats, 2, "the forward call's Stats(mean, rstd)")
    if both[1] is None:
        raise missing("stats.rstd")
    return both


@cython.final
@cython.no_gc
@cython.freelist(4)
cdef class Norm:
    """An operator with its options. norm() makes one."""

    cdef native.Norm norm
    cdef native.CallbackExchange exchange
    cdef object link  # what the exchange calls
    cdef bint serves_autograd  # the statistics are then one tensor
    cdef object memory_format  # PyTorch's, for results of x's shape
    cdef public bint returns_variance

    @property
    def op(self):
        return OPERATORS[<int>self.norm.op]

    @property
    def training(self):
        return self.norm.training

    def synchronize(self, link, int ranks):
        self.link = link
        _connect(&self.exchange, link, ranks)
        self.norm.exchange = &self.exchange

    def forward(
        self, x, out, bint return_stats, weight=None, bias=None, where=None, segments=None,
        stats=None, **operands
    ):
        """y; or a tuple of y, any scale and total, and the statistics and variance if asked for.

        `operands` are the other inputs, by their names in the core's table.
        """
        if where is not None or segments is not None:
            operands.update(where=where, segments=segments)
        if stats is not None:
            operands["given_mean"], operands["given_rstd"] = _statistics(stats)
        return self.run_forward(x, out, return_stats, weight, bias, operands)

    def moments(self, x, **operands):
        """The count, the mean if there is one, and the variance of each statistic."""
        cdef native.Forward arrays
        cdef _Call call = _Call.of(&self.norm, FORWARD, &arrays, False)
        try:
            call.give_all(x, None, None, None, operands)
            rows = [FORWARD.rows[name] for name in ("count", "mean", "variance")]
            results = [call.result(row, None) if call.takes(row) else None for row in rows]
            call.run()
        except (MemoryError, RuntimeError) as error:
            call.explain(error)
            raise
        return results

    cdef run_forward(self, x, out, bint return_stats, weight, bias, dict operands):
        cdef native.Forward arrays
        cdef _Call call = _Call.of(&self.norm, FORWARD, &arrays, self.serves_autograd)
        call.memory_format = self.memory_format
        try:
            call.give_all(x, out, weight, bias, operands)
            results = _outputs(call, out, operands)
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

    def backward(
        self, dy, x, stats, needs, out, accumulate, weight=None, bias=None, where=None,
        segments=None, frozen=False, *, bint from_output=False, copy_dtype=None, **operands
    ):
        """The gradients by name. With `copy_dtype`, a plain tuple ending with dx in that dtype."""
        cdef native.Backward arrays
        arrays.from_output, arrays.frozen = from_output, _flag("frozen", frozen)
        if where is not None or segments is not None:
            operands.update(where=where, segments=segments)
        cdef _Call call = _Call.of(&self.norm, BACKWARD, &arrays, False)
        try:
            call.give_all(x, out, weight, bias, operands)
            call.give(DY, dy)
            mean, rstd = _statistics(stats)
            if mean is not None:
                call.give(BACKWARD.mean, mean)
            call.give(BACKWARD.rstd, rstd)
            gradients = _gradients(call, operands, needs, out, accumulate)
            if copy_dtype is not None:
                gradients = (*gradients, call.copy_of_dx(copy_dtype))
            call.run()
        except (MemoryError, RuntimeError) as error:
            call.explain(error)
            raise
        return gradients


def norm(
    op, eps, *, axis=-1, eps_mode="add", channel_axis=1, num_groups=1, training=True, momentum=0.1,
    bint unbiased=True, weight_offset=0.0, activation=None, negative_slope=0.01,
    gate_activation="silu", gate_first=False, dtype=None, total_dtype=None, bint quantizes=False,
    block=None,
):
    """Options have the names that they have in the public functions."""
    cdef Norm result = Norm.__new__(Norm)
    cdef native.Norm* options = &result.norm
    options.op = <native.Operator>_choice("op", op, OPERATORS)
    options.eps = _real("eps", eps)
    _set_axes(options, axis)
    options.eps_mode = <native.EpsMode>_choice("eps_mode", eps_mode, EPS_MODES)
    options.channel_axis = _integer("channel_axis", channel_axis)
    options.num_groups = _integer("num_groups", num_groups)
    options.training = _flag("training", training)
    options.momentum = _real("momentum", momentum)
    options.unbiased = unbiased
    options.weight_offset = _real("weight_offset", weight_offset)
    options.activation = <native.Activation>_choice("activation", activation, ACTIVATIONS)
    options.negative_slope = _real("negative_slope", negative_slope)
    options.gate_activation = <native.GateActivation>_choice(
        "activation", gate_activation, GATE_ACTIVATIONS
    )
    options.gate_first = _flag("gate_first", gate_first)
    if quantizes or dtype is not None:
        options.dtype = _dtype("dtype", dtype, quantizes)
    if total_dtype is not None:
        options.total_dtype = _dtype("total_dtype", total_dtype)
    if block is not None:
        options.block = _integer("block", block)
    return result


include "autograd.pxi"
include "tracing.pxi"
include "xla.pxi"


def shape_of(str name, array):
    cdef native.Array view
    cdef _Viewer viewer = _Viewer.__new__(_Viewer)
    viewer.follow(array, None)
    viewer.read(name, array, &view)
    return tuple([view.shape[axis] for axis in range(view.ndim)])


def shares_memory(a, b, str name="x"):
    """`name` is that of the operand b."""
    cdef native.Array first, second
    cdef _Viewer viewer = _Viewer.__new__(_Viewer)
    viewer.follow(a, b)
    viewer.read("out", a, &first)
    if name in ("where", "segments"):
        viewer.read_selector(name, b, &second, name == "where")
    else:
        viewer.read(name, b, &second)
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
