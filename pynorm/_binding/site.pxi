# Where a call runs. Needs dlpack.pxi.

cimport cython
cimport numpy as cnp
from libc.stdint cimport uintptr_t

from pynorm._binding cimport native

import sys

from pynorm._binding._device import cuda_module
from pynorm._binding._libraries import FOREIGN, KNOWN_TYPES, library_of

cdef enum:
    UNPLACED = -2

cdef dict _known_types = KNOWN_TYPES, _modules = sys.modules
cdef object _cuda = None
cdef const native.Backend* _cuda_backend = NULL


cdef object _library_of(object array):
    try:
        return _known_types[type(array)]
    except KeyError:
        return library_of(array)


cdef const native.Backend* _load_cuda() except NULL:
    global _cuda, _cuda_backend
    if _cuda is None or _modules.get("pynorm._cuda") is not _cuda:
        module = cuda_module()
        _cuda_backend = <const native.Backend*><uintptr_t>module.backend()
        _cuda = module
    return _cuda_backend


cdef str _device_name(int device):
    return "the CPU" if device == HOST else f"CUDA device {device}"


cdef void* _allocate_scratch(void* owner, size_t size) except NULL with gil:
    cdef _Site site = <_Site>owner
    memory, address = site.library.scratch(size, site.device)
    site.keep(memory)
    return <void*><uintptr_t>address


@cython.no_gc
cdef class _Site:
    """A device, and the library whose stream and memory a call uses there."""

    cdef native.Context context
    cdef int device
    cdef object library  # None for NumPy
    cdef const native.ExchangeApi* api  # the library's, if it has one
    cdef bint takes_tensors  # whether the arrays are PyTorch tensors that own memory
    cdef native.ExchangeAllocator exchange_allocator
    cdef native.CallbackAllocator callback_allocator
    cdef list kept  # what must live as long as the call

    cdef int follow(self, object x, object out) except -1:
        """Uses x's library, or that of `out` if x is on a GPU and its library is unknown."""
        library = None if cnp.PyArray_CheckExact(x) else _library_of(x)
        self.device = HOST
        if library is FOREIGN:
            device_type, index = x.__dlpack_device__()
            device = _device_of("x", device_type, index)
            if device != HOST:
                first = out[0] if isinstance(out, (tuple, list)) and out else out
                self.use((None if first is None else _library_of(first)) or FOREIGN)
                self.place(device)
        elif library is not None:
            self.use(library)

    cdef int use(self, object library) except -1:
        self.library, self.api, self.device = library, _exchange_api_of(library), UNPLACED
        self.takes_tensors = library.is_pytorch and not library.is_wrapper

    cdef int expect_device(self, str name, int device) except -1:
        if self.device == UNPLACED:
            self.place(device)
        elif device != self.device:
            raise ValueError(
                f"{name} is on {_device_name(device)}, but x is on {_device_name(self.device)}; "
                "all arrays of a call must be on one device"
            )

    cdef int place(self, int device) except -1:
        self.device = device
        if device == HOST:
            return 0
        self.context.backend = _load_cuda()
        self.context.device = device
        if self.api != NULL:
            self.api.current_stream(native.kCuda, device, &self.context.stream)
            self.exchange_allocator.open(self.api, native.kCuda, device)
            self.context.allocator = &self.exchange_allocator
            return 0
        stream = self.library.stream(device)
        self.context.stream = <void*><uintptr_t>stream
        if self.library.lends_scratch(device, stream):
            self.callback_allocator.callback = _allocate_scratch
            self.callback_allocator.owner = <void*>self
            self.context.allocator = &self.callback_allocator

    cdef int keep(self, object owner) except -1:
        if self.kept is None:
            self.kept = []
        self.kept.append(owner)
