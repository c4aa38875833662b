# NumPy's allocation policy for large results.

from cpython.pycapsule cimport PyCapsule_New
from libc.stdint cimport int64_t

import os


cdef extern from "result_memory.h" namespace "pynorm::bridge":
    cppclass ResultMemory:
        ResultMemory(size_t most_spare_bytes)
        void* handler()
        size_t spare_bytes()


cdef int64_t _spare_limit() except -1:
    text = os.environ.get("PYNORM_SPARE_MIB") or "256"
    if not (text.isdecimal() and len(text) < 10):
        raise ValueError(f"PYNORM_SPARE_MIB must be a whole number of MiB, got {text!r}")
    return int(text) << 20


cdef ResultMemory* _result_memory = new ResultMemory(_spare_limit())
cdef object _result_policy = PyCapsule_New(_result_memory.handler(), "mem_handler", NULL)


def spare_bytes():
    return _result_memory.spare_bytes()
