# What a call returns, and the keywords that have an entry for each result. Needs call.pxi.

cimport cython
from cpython.ref cimport Py_INCREF
from cpython.tuple cimport PyTuple_New, PyTuple_SET_ITEM

from pynorm._binding._results import ALL, GatedGradients, Gradients, SkipGradients

cdef object _new_tuple = tuple.__new__  # a named tuple's own constructor is written in Python
cdef object _all = ALL


@cython.final
cdef class _Returns:
    """The results of one kind of call, in order."""

    cdef object kind  # the tuple type
    cdef int count
    cdef int rows[native.kMostRows]
    cdef tuple no_outs
    cdef str one_array_each, one_bool_each  # for messages

    def __init__(self, _Table table, names, kind=tuple):
        self.kind, self.count, self.no_outs = kind, len(names), (None,) * len(names)
        for place, name in enumerate(names):
            self.rows[place] = table.rows[name]
        group, number = [("a pair", "two"), ("a triple", "three"), ("four arrays", "four")][
            self.count - 2
        ]
        self.one_array_each = f"{group} ({', '.join(names)})"
        self.one_bool_each = f"{number} bools, for {', '.join(names[:self.count - 1])} and {name}"

    cdef tuple outs(self, object out):
        if out is None:
            return self.no_outs
        return _several("out", out, self.count, self.one_array_each)


cdef int Y = FORWARD.rows["y"], SCALE = FORWARD.rows["scale"], DY = BACKWARD.rows["dy"]
cdef _Returns WITH_TOTAL = _Returns(FORWARD, ("y", "total"))
cdef _Returns WITH_SCALE = _Returns(FORWARD, ("y", "scale"))
cdef _Returns WITH_SCALE_AND_TOTAL = _Returns(FORWARD, ("y", "scale", "total"))
cdef _Returns GRADIENTS = _Returns(BACKWARD, Gradients._fields, Gradients)
cdef _Returns SKIP_GRADIENTS = _Returns(BACKWARD, SkipGradients._fields, SkipGradients)
cdef _Returns GATED_GRADIENTS = _Returns(BACKWARD, GatedGradients._fields, GatedGradients)


cdef tuple _joined(object results, object more):
    return <tuple>results + (more,) if type(results) is tuple else (results, more)


cdef inline void _fill(tuple new, int place, object item) noexcept:
    Py_INCREF(item)
    PyTuple_SET_ITEM(new, place, item)


cdef object _outputs(_Call call, object out, dict operands):
    """y, or a tuple if the call has more arrays to give."""
    cdef _Returns returns
    cdef bint has_total = operands.get("residual") is not None
    if call.quantizes:
        returns = WITH_SCALE_AND_TOTAL if has_total else WITH_SCALE
    elif has_total:
        returns = WITH_TOTAL
    else:
        return call.result(Y, out, "out")
    cdef tuple outs = returns.outs(out), results = PyTuple_New(returns.count)
    cdef int place
    fixed_scale = operands.get("fixed_scale")
    for place in range(returns.count):
        if returns.rows[place] != SCALE or fixed_scale is None:
            _fill(results, place, call.result(returns.rows[place], outs[place]))
        elif outs[place] is None or outs[place] is fixed_scale:
            _fill(results, place, fixed_scale)
        else:
            raise ValueError("out (scale) must be None where a scale is given: it is only read")
    return results


cdef object _gradients(_Call call, dict operands, object needs, object out, object accumulate):
    cdef _Returns returns = GRADIENTS
    if operands.get("skip") is not None:
        returns = SKIP_GRADIENTS
    elif operands.get("gate") is not None:
        returns = GATED_GRADIENTS
    cdef int place, count = returns.count
    cdef tuple outs = returns.outs(out), wanted = None, adds = None
    if needs is not _all:
        wanted = _several("needs", needs, count, returns.one_bool_each)
    if not _is_bool(accumulate):
        adds = _several("accumulate", accumulate, count, f"a bool, or {returns.one_bool_each}")
    cdef tuple results = PyTuple_New(count)
    for place in range(count):
        gradient = None
        if wanted is None or wanted[place]:
            is_added = accumulate if adds is None else adds[place]
            gradient = call.gradient(returns.rows[place], outs[place], is_added)
        _fill(results, place, gradient)
    return _new_tuple(returns.kind, results)
