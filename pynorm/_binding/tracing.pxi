# What the core can tell of a call that has no memory yet: for pynorm.torch's and pynorm.jax's
# tracers, so that they restate none of its rules. Needs call.pxi.

from libc.stdint cimport int64_t
from libcpp.vector cimport vector

from pynorm._binding cimport native

from pynorm._binding._libraries import ALL_DTYPES
from pynorm._binding._results import OperandRow


cdef extern from "bridge.h" namespace "pynorm::bridge":
    void translate()


cdef extern from "tracing.h" namespace "pynorm":
    cppclass TracedArray:
        int row
        native.DType dtype
        vector[int64_t] shape

    vector[TracedArray] trace(
        const native.Norm&, bint backward, vector[TracedArray], vector[int]
    ) except +translate


def table(bint backward):
    """The rows of the table of operands, by name."""
    cdef _Table source = BACKWARD if backward else FORWARD
    cdef const native.OperandRow* row
    rules = ("full", "parameter", "statistic", "mask", "offsets", "scales", "one_scale")
    rows = {}
    for index, name in enumerate(source.names):
        row = &source.operands.row(index)
        has_model = row.model != native.kNoMember
        model = source.names[source.operands.index_of(row.model)] if has_model else None
        rows[name] = OperandRow(index, rules[<int>row.shape], row.role == native.Role.result, model)
    return rows


def axes_in_x(Norm norm, bint backward, str name, int x_ndim, int ndim):
    """For each axis of an operand, the axis of x whose length it has, or GROUPS, or None for 1.

    A mask, or a parameter with more axes than its plain shape, may also have a 1 on any. If the
    operand cannot have `ndim` axes, the result describes its plain shape. Segments have the one
    axis OFFSETS, and their number takes the place of axis 0 in a statistic.
    """
    cdef _Table source = BACKWARD if backward else FORWARD
    axes = native.axes_in_x(norm.norm, source.operands.row(source.rows[name]), x_ndim, ndim)
    return [None if axis == native.kNoAxis else axis for axis in axes]


GROUPS, OFFSETS = native.kGroups, native.kOffsets


def describe(Norm norm, bint backward, inputs, results, bint is_synchronized=False):
    """Checks a call, given each input's (dtype, shape) by name. Returns those of the results."""
    cdef _Table source = BACKWARD if backward else FORWARD
    cdef native.Norm options = norm.norm
    cdef native.CallbackExchange never_used
    if is_synchronized:
        options.exchange = &never_used
    cdef vector[TracedArray] arrays = vector[TracedArray](len(inputs))
    cdef size_t index
    for index, (name, (dtype, shape)) in enumerate(inputs.items()):
        arrays[index].row, arrays[index].shape = source.rows[name], shape
        arrays[index].dtype = <native.DType><int>ALL_DTYPES.index(dtype)
    arrays = trace(options, backward, arrays, [source.rows[name] for name in results])
    return {
        name: (ALL_DTYPES[<int>arrays[index].dtype], tuple(arrays[index].shape))
        for index, name in enumerate(results)
    }
