# What pynorm.jax needs of the core: XLA's handlers, and answers about calls that are only traced.
# `options` are the words of xla_options().

from cpython.pycapsule cimport PyCapsule_New
from libc.stdint cimport int64_t, uintptr_t
from libcpp.vector cimport vector

from pynorm._binding cimport native

from pynorm._binding._libraries import DTYPES


cdef extern from "bridge.h" namespace "pynorm::bridge":
    void translate()


cdef extern from "xla/handlers.h" namespace "pynorm::xla":
    enum:
        kMessages

    void* cpu_handler "(void*)pynorm::xla::cpu_handler"(bint backward)
    void* cuda_handler "(void*)pynorm::xla::cuda_handler"(bint backward, const native.Backend*)


cdef extern from "xla/tracing.h" namespace "pynorm::xla":
    cppclass TracedArray:
        int row
        native.DType dtype
        vector[int64_t] shape

    vector[int64_t] pack(native.Norm, int ndim) except +translate
    native.Norm unpack(vector[int64_t]) except +translate
    vector[TracedArray] trace(
        const native.Norm&, bint backward, vector[TracedArray], vector[int]
    ) except +translate
    vector[int] parameter_axes(const native.Norm&, int ndim) except +translate


XLA_MESSAGES_ROW = kMessages


def xla_handler(bint backward, uintptr_t cuda_backend=0):
    """A capsule with the handler for the CPU, or for the CUDA back end at this address."""
    if cuda_backend:
        return PyCapsule_New(cuda_handler(backward, <native.Backend*>cuda_backend), NULL, NULL)
    return PyCapsule_New(cpu_handler(backward), NULL, NULL)


def xla_table(bint backward):
    """For each row: its name, its rule of shape, and the name of any model."""
    cdef native.Operands operands = (
        native.Operands(_no_backward) if backward else native.Operands(_no_forward)
    )
    cdef const native.OperandRow* row
    rules = ("full", "parameter", "statistic", "scales", "one_scale")
    names, table = (BACKWARD if backward else FORWARD).names, []
    for index, name in enumerate(names):
        row = &operands.row(index)
        model = None if row.model == native.kNoMember else names[operands.index_of(row.model)]
        table.append((name, rules[<int>row.shape], model))
    return table


def xla_options(Norm norm, int ndim):
    return tuple(pack(norm.norm, ndim))


def xla_operator(options):
    """Its name, and whether it is training."""
    cdef native.Norm norm = unpack(options)
    return OPERATORS[<int>norm.op], norm.training


def xla_axes(options, int ndim):
    """The axes of x that a plain parameter has, and those of the statistics, None for groups."""
    cdef native.Norm norm = unpack(options)
    statistics = native.statistics_axes(norm, ndim)
    return parameter_axes(norm, ndim), [None if a == native.kGroups else a for a in statistics]


def xla_trace(options, bint backward, bint is_synchronized, inputs, result_rows):
    """Checks a call on (row, dtype, shape) inputs. Returns the (dtype, shape) of each result."""
    cdef native.Norm norm = unpack(options)
    cdef native.CallbackExchange never_used
    if is_synchronized:
        norm.exchange = &never_used
    cdef vector[TracedArray] arrays = vector[TracedArray](len(inputs))
    cdef size_t index
    for index, (row, dtype, shape) in enumerate(inputs):
        arrays[index].row, arrays[index].shape = row, shape
        arrays[index].dtype = <native.DType><int>DTYPES.index(dtype)
    arrays = trace(norm, backward, arrays, result_rows)
    return [
        (DTYPES[<int>arrays[index].dtype], tuple(arrays[index].shape))
        for index in range(arrays.size())
    ]
