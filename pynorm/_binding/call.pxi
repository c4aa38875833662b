# One call, by the core's table of operands. Needs numpy.pxi and views.pxi.

cimport cython
from cpython.object cimport PyObject
from libc.math cimport INFINITY
from libc.stdint cimport int64_t, uintptr_t
from libcpp cimport bool as cpp_bool

from pynorm._binding cimport native

import sys
from numbers import Real

import numpy as np

from pynorm._binding._libraries import overlaps_itself
from pynorm._binding._streams import ordered_with

cdef enum:
    MOST_VALUES_WITH_THE_GIL = 4096


@cython.final
cdef class _Table:
    """The names in a table of operands, as Python's strings."""

    cdef native.Operands operands
    cdef list names, labels  # labels are for error messages
    cdef dict rows  # by name
    cdef int weight, bias, mean, rstd

    @staticmethod
    cdef _Table of(native.Operands operands):
        cdef _Table table = _Table.__new__(_Table)
        table.operands = operands
        table.names = _names_of([operands.row(index).name for index in range(operands.size())])
        table.labels = _names_of([operands.row(index).label for index in range(operands.size())])
        table.rows = {name: index for index, name in enumerate(table.names)}
        table.weight, table.bias = table.rows["weight"], table.rows["bias"]
        table.mean, table.rstd = table.rows["mean"], table.rows["rstd"]
        return table


cdef list _names_of(list encoded):
    return [sys.intern(name.decode()) for name in encoded]


cdef native.Forward _no_forward
cdef native.Backward _no_backward
cdef _Table FORWARD = _Table.of(native.Operands(_no_forward))
cdef _Table BACKWARD = _Table.of(native.Operands(_no_backward))


@cython.final
@cython.no_gc
cdef class _Call(_Viewer):
    cdef const native.Norm* norm
    cdef _Table table
    cdef native.Operands operands
    cdef char* arrays  # the Forward or Backward that `operands` reads
    cdef PyObject* inputs[native.kMostRows]  # by row, as models for results
    cdef dict copies  # by row: (an output's memory, the copy that the core writes instead)
    cdef bint is_forward, outputs_are_blank
    cdef object memory_format  # PyTorch's, for results of x's shape; None keeps x's

    @staticmethod
    cdef _Call of(const native.Norm* norm, _Table table, void* arrays, bint serves_autograd):
        cdef _Call call = _Call.__new__(_Call)
        call.norm, call.table, call.arrays = norm, table, <char*>arrays
        call.serves_autograd, call.outputs_are_blank = serves_autograd, True
        call.quantizes = native.is_quantized(norm[0])
        call.is_forward = table is FORWARD
        if call.is_forward:
            call.operands = native.Operands((<native.Forward*>arrays)[0])
        else:
            call.operands = native.Operands((<native.Backward*>arrays)[0])
        return call

    cdef inline const native.OperandRow* row(self, int index) noexcept:
        return &self.operands.row(index)

    cdef inline native.Array* view(self, int index) noexcept:
        return <native.Array*>(self.arrays + self.row(index).array)

    cdef inline bint takes(self, int index) noexcept:
        return self.operands.takes(self.norm[0], self.row(index)[0])

    cdef int give(self, int index, object array, str name=None) except -1:
        name = self.table.labels[index] if name is None else name
        cdef native.ShapeRule rule = self.row(index).shape
        if rule == native.ShapeRule.mask or rule == native.ShapeRule.offsets:
            return self.read_selector(name, array, self.view(index), rule == native.ShapeRule.mask)
        if rule == native.ShapeRule.one_scale and isinstance(array, Real):
            array = self.place_scale(name, array)
        if not native.is_written(self.norm[0], self.row(index)[0]):
            array = self.read(name, array, self.view(index))
            self.inputs[index] = <PyObject*>array
        elif (copy := self.write(name, array, self.view(index))) is not None:
            self.copies = {**(self.copies or {}), index: copy}

    cdef object place_scale(self, str name, double number):
        """A number as an array on the call's device."""
        if not 0 < <float>number < INFINITY:
            raise ValueError(f"{name} must be positive and finite in float32, got {number}")
        if self.device == HOST:
            array = np.array(number, np.float32)
        else:
            array = self.library.scalar(number, self.device)
        self.keep(array)
        return array

    cdef int give_all(self, x, out, weight, bias, dict operands) except -1:
        """None stands for an input that is not given."""
        self.follow(x, out)
        self.give(0, x)
        if weight is not None:
            self.give(self.table.weight, weight)
        if bias is not None:
            self.give(self.table.bias, bias)
        for name, array in operands.items():
            if array is not None:
                self.give(self.table.rows[name], array)

    cdef object result(self, int index, object out, str name=None):
        """`out` if given, or else a new array."""
        cdef const native.OperandRow* row = self.row(index)
        if out is not None:
            self.outputs_are_blank &= row.shape != native.ShapeRule.full
            self.give(index, out, name)
            return out
        native.describe_result(self.norm[0], self.operands, row[0], self.view(index)[0])
        if row.model == native.kNoMember:
            return self.make(self.view(index))
        return self.result_like(self.operands.index_of(row.model), index)

    cdef object result_like(self, int model, int index):
        is_full = self.row(index).shape == native.ShapeRule.full
        return self.make_like(
            <object>self.inputs[model], self.view(model).dtype,
            self.memory_format if is_full else None, self.view(index)
        )

    cdef object copy_of_dx(self, object dtype):
        cdef int index = self.table.rows["dx_copy"], dx = self.table.rows["dx"]
        native.describe_result(self.norm[0], self.operands, self.row(dx)[0], self.view(index)[0])
        self.view(index).dtype = _dtype("copy_dtype", dtype)
        return self.result_like(0, index)

    cdef object gradient(self, int index, object out, bint accumulate):
        if out is None and not self.takes(index):
            return None
        if accumulate and out is None:
            raise ValueError(
                f"accumulate needs an array to add into, but {self.table.labels[index]} is None"
            )
        (<cpp_bool*>(self.arrays + self.row(index).accumulate))[0] = accumulate
        return self.result(index, out)

    cdef object packed_statistics(self, object packed):
        """Both statistics in one flat tensor, the mean first: the one given, or a new one."""
        cdef native.Array* mean = self.view(self.table.mean)
        cdef native.Array* rstd = self.view(self.table.rstd)
        native.describe_result(self.norm[0], self.operands, self.row(self.table.rstd)[0], rstd[0])
        cdef int64_t count = native.element_count(rstd[0])
        cdef int64_t length = count * (1 + self.takes(self.table.mean))
        cdef native.Array flat
        if packed is None:
            packed = (<object>self.inputs[0]).new_empty(length, dtype=self.library.float64)
            self.view_new(packed, &flat)
        else:
            self.read("stats", packed, &flat)
        if flat.ndim != 1 or flat.shape[0] != length or (length > 1 and flat.strides[0] != 1):
            raise ValueError("the saved statistics are not those of this call")
        rstd.dtype, rstd.data = flat.dtype, flat.data
        if self.takes(self.table.mean):
            mean[0] = rstd[0]
            rstd.data = <char*>flat.data + count * native.size_of(flat.dtype)
        return packed

    cdef int run(self) except -1:
        if self.copies is not None:
            self.check_copied_outputs()
        if self.guests is None:
            self.run_core()
        else:
            with ordered_with(self.guests, self.device, <uintptr_t>self.context.stream):
                self.run_core()
        if self.copies is not None:
            for memory, copy in self.copies.values():
                np.copyto(memory, copy)
        if self.changed is not None:
            for array in self.changed:
                _library_of(array).mark_written(array)

    cdef int run_core(self) except -1:
        if self.is_brief():
            return self.enter_core()
        with nogil:
            self.enter_core()

    cdef int enter_core(self) except -1 nogil:
        if self.is_forward:
            (<native.Forward*>self.arrays).outputs_are_blank = self.outputs_are_blank
            native.forward(self.norm[0], (<native.Forward*>self.arrays)[0], self.context)
        else:
            (<native.Backward*>self.arrays).outputs_are_blank = self.outputs_are_blank
            native.backward(self.norm[0], (<native.Backward*>self.arrays)[0], self.context)
        return 0

    cdef inline bint is_brief(self) noexcept:
        """Whether the call takes only microseconds, so that releasing the GIL is not worth it."""
        if self.device != HOST or self.norm.exchange != NULL:
            return False
        return 0 < native.element_count(self.view(0)[0]) <= MOST_VALUES_WITH_THE_GIL

    cdef int check_copied_outputs(self) except -1:
        """Checks copied outputs for overlap, since the core sees only the copies."""
        cdef int index
        earlier = []
        for index, name in enumerate(self.table.labels):
            if self.view(index).ndim < 0 or not native.is_written(self.norm[0], self.row(index)[0]):
                continue
            is_copied = index in self.copies
            memory = self.copies[index][0] if is_copied else _numpy_over(self.view(index))
            if is_copied and overlaps_itself(memory):
                raise ValueError(
                    f"{name} is written, so its elements must not share memory as a broadcast's do"
                )
            for other in earlier:
                if np.shares_memory(memory, other):
                    raise ValueError(
                        f"{name} overlaps another output; each needs memory of its own"
                    )
            earlier.append(memory)

    cdef int explain(self, object error) except -1:
        """Re-raises an out-of-memory error as the exception type of the call's library."""
        if self.library is not None:
            self.library.raise_if_out_of_memory(error)
