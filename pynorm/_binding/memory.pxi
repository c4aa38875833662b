# The memory of large NumPy results. The C library hands a large freed block back to the system,
# and faulting the next one in costs more than normalizing it, so the last few are kept for reuse.
# The GIL guards the list.

cimport cython
cimport numpy as cnp
from cpython.buffer cimport PyBuffer_FillInfo
from libc.stdint cimport int64_t, uintptr_t

import os

cdef enum:
    CACHE_LINE = 64
    MOST_SPARE_BLOCKS = 8

cdef list _spare_blocks = []  # of bytes, the last to be freed last
cdef int64_t _spare_bytes = 0, _most_spare_bytes = _spare_limit()


cdef int64_t _spare_limit() except -1:
    text = os.environ.get("PYNORM_SPARE_MIB") or "256"
    if not (text.isdecimal() and len(text) < 10):
        raise ValueError(f"PYNORM_SPARE_MIB must be a whole number of MiB, got {text!r}")
    return int(text) << 20


cdef cnp.ndarray _take_spare(Py_ssize_t index):
    global _spare_bytes
    cdef cnp.ndarray block = _spare_blocks.pop(index)
    _spare_bytes -= cnp.PyArray_DIM(block, 0)
    return block


cdef cnp.ndarray _block_for(cnp.npy_intp size):
    """The most recent spare one that is at most a quarter too large, or else a new one."""
    cdef Py_ssize_t index
    for index in range(len(_spare_blocks) - 1, -1, -1):
        if 0 <= cnp.PyArray_DIM(<cnp.ndarray>_spare_blocks[index], 0) - size <= size // 4:
            return _take_spare(index)
    try:
        return cnp.PyArray_EMPTY(1, &size, cnp.NPY_UINT8, 0)
    except MemoryError:
        while _spare_blocks:
            _take_spare(0)
    return cnp.PyArray_EMPTY(1, &size, cnp.NPY_UINT8, 0)


@cython.final
@cython.no_gc
@cython.internal
cdef class _ResultMemory:
    """The base of a result, which starts on a cache line. It lives as long as any view of that."""

    cdef cnp.ndarray block
    cdef void* start
    cdef Py_ssize_t size

    @staticmethod
    cdef _ResultMemory of(Py_ssize_t size):
        cdef _ResultMemory memory = _ResultMemory.__new__(_ResultMemory)
        memory.block, memory.size = _block_for(size + CACHE_LINE - 1), size
        cdef uintptr_t address = <uintptr_t>cnp.PyArray_DATA(memory.block)
        memory.start = <void*>((address + CACHE_LINE - 1) // CACHE_LINE * CACHE_LINE)
        return memory

    def __getbuffer__(self, Py_buffer* buffer, int flags):
        # NumPy asks for this before it makes a read-only array writeable again.
        PyBuffer_FillInfo(buffer, self, self.start, self.size, False, flags)

    def __dealloc__(self):
        global _spare_bytes
        if self.block is None or cnp.PyArray_DIM(self.block, 0) > _most_spare_bytes:
            return
        _spare_blocks.append(self.block)
        _spare_bytes += cnp.PyArray_DIM(self.block, 0)
        while _spare_bytes > _most_spare_bytes or len(_spare_blocks) > MOST_SPARE_BLOCKS:
            _take_spare(0)
