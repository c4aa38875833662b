# An array of any kind as the core's view of it. Needs numpy.pxi, dlpack.pxi and site.pxi.

cimport cython
cimport numpy as cnp
from libc.stdint cimport uint64_t, uintptr_t

from pynorm._binding cimport native

from pynorm._binding._libraries import (
    FOREIGN, as_numpy, not_a_selector, read_only, refuse_lookalikes, unsupported_dtype
)


@cython.no_gc
cdef class _Viewer(_Site):
    cdef bint serves_autograd  # autograd handles requires_grad and version counters itself
    cdef bint quantizes  # so that an 8-bit array may be written
    cdef set guests  # the other libraries that have arrays on the call's GPU
    cdef list changed  # the arrays whose library is told of a write

    cdef object read(self, str name, object array, native.Array* view):
        """Returns the array, or what it had to be converted to."""
        if not cnp.PyArray_CheckExact(array):
            library = _library_of(array)
            if library is None:
                array = as_numpy(name, array)
            elif self.view_foreign(name, library, array, view, False, FLOATS):
                if self.is_unaligned(view):
                    self.keep(_copy_for(_numpy_over(view), view))
                return array
            elif self.serves_autograd:
                raise unsupported_dtype(name, "integer or boolean")
            else:
                array = library.to_float64(name, array)
                self.keep(array)
                return self.read(name, array, view)
            self.keep(array)
        self.expect_device(name, HOST)
        if not _view_numpy(array, view):
            array = _usable_copy(name, array)
            self.keep(array)
            _view_numpy(array, view)
        return array

    cdef int read_selector(
        self, str name, object array, native.Array* view, bint is_mask
    ) except -1:
        """A mask, or offsets."""
        library = _library_of(array)
        if library is None:
            array = as_numpy(name, array)
            self.expect_device(name, HOST)
            self.keep(_view_selector(name, array, view, is_mask))
        elif not self.view_foreign(
            name, library, array, view, False, MASK if is_mask else OFFSETS_ONLY
        ):
            raise not_a_selector(name, getattr(array, "dtype", "unknown"), is_mask)
        elif self.is_unaligned(view):
            self.keep(_copy_for(_numpy_over(view), view))

    cdef tuple write(self, str name, object array, native.Array* view):
        """Returns None; or the array's memory and the copy that the core must write instead."""
        if cnp.PyArray_Check(array):
            memory = array if cnp.PyArray_CheckExact(array) else as_numpy(name, array)
            self.expect_device(name, HOST)
            if not _find_dtype(memory, &view.dtype, self.quantizes):
                raise unsupported_dtype(name, array.dtype)
            if not cnp.PyArray_ISWRITEABLE(memory):
                raise read_only(name)
            if _view_numpy(memory, view, self.quantizes):
                return None
            copy = _usable_copy(name, memory)
            _view_numpy(copy, view)
            return memory, copy
        library = _library_of(array)
        if library is None:
            refuse_lookalikes(name, array)
            raise TypeError(
                f"{name} is written in place, so it must be an array, got {type(array).__name__}"
            )
        if not self.view_foreign(
            name, library, array, view, True, OR_8_BIT if self.quantizes else FLOATS
        ):
            raise unsupported_dtype(name, "integer or boolean")
        if not self.serves_autograd:
            self.changed = [array] if self.changed is None else [*self.changed, array]
        if not self.is_unaligned(view):
            return None
        memory = _numpy_over(view)
        return memory, _copy_for(memory, view)

    cdef object make(self, native.Array* view):
        """Makes the array that `view` describes, and points `view` at it."""
        if self.library is None:
            return _new_numpy(view)
        shape = [view.shape[axis] for axis in range(view.ndim)]
        array = self.library.empty(shape, <int>view.dtype, self.device)
        self.view_new(array, view)
        return array

    cdef object make_like(
        self, object model, native.DType model_dtype, object memory_format, native.Array* view
    ):
        """Like `make`, in the layout that the library gives a result for `model`."""
        if self.library is None or native.is_8_bit(view.dtype):
            return self.make(view)
        if _library_of(model) is not self.library:
            return self.make(view)
        if view.dtype != model_dtype:
            array = self.library.empty_as(model, <int>view.dtype, memory_format)
        elif memory_format is not None:
            array = self.library.empty_like(model, memory_format=memory_format)
        else:
            array = self.library.empty_like(model)
        self.view_new(array, view)
        return array

    cdef int view_new(self, object array, native.Array* view) except -1:
        cdef native.Tensor tensor
        self.describe("out", self.library, array, &tensor)
        _view_tensor("out", &tensor, view, OR_8_BIT)
        if self.device == HOST:
            native.ask_for_huge_pages(
                view.data, native.element_count(view[0]) * native.size_of(view.dtype)
            )

    cdef bint is_unaligned(self, const native.Array* view) noexcept:
        """Whether a host array is unaligned, as tensors of a memory-mapped checkpoint may be."""
        return self.device == HOST and <uintptr_t>view.data & (native.size_of(view.dtype) - 1)

    cdef bint view_foreign(
        self, str name, object library, object array, native.Array* view, bint writing,
        Accepts accepts
    ) except -1:
        """Fills the view. Returns False for a dtype that `_view_tensor` does not accept."""
        cdef native.Tensor tensor
        cdef bint is_tensor = library is self.library and self.takes_tensors
        if not is_tensor and library.is_pytorch:
            is_tensor = True
            if library.is_wrapper:
                raise _not_plain(name, array)
        if is_tensor:
            self.check_tensor(name, library, array)
        cdef uint64_t flags = self.describe(name, library, array, &tensor)
        if writing and (
            flags & (native.kReadOnly | native.kIsCopied)
            or (library is FOREIGN and library.is_immutable(array))
        ):
            raise read_only(name)
        self.expect_device(name, _device_of(name, tensor.device_type, tensor.device_id))
        if self.device != HOST and (library is not self.library or library is FOREIGN):
            self.guests = {library} if self.guests is None else self.guests | {library}
        if not _view_tensor(name, &tensor, view, accepts):
            return False
        if is_tensor and _lacks_memory(array, view):
            raise ValueError(f"{name} has elements but no memory; has its storage been freed?")
        return True

    cdef uint64_t describe(
        self, str name, object library, object array, native.Tensor* tensor
    ) except? 0:
        """Fills `tensor` from the array, and returns DLPack's flags."""
        cdef const native.ExchangeApi* api = (
            self.api if library is self.library else _exchange_api_of(library)
        )
        try:
            if api != NULL:
                api.view(<void*>array, tensor)
                return 0
            stream = None if self.device < 0 else <uintptr_t>self.context.stream
            capsule = library.export(array, stream)
        except (BufferError, RuntimeError) as error:
            refuse_lookalikes(name, array)
            cause = str(error).partition("\n")[0]  # PyTorch appends a C++ stack trace
            raise TypeError(f"{name} must be a plain strided CPU or CUDA array: {cause}") from None
        self.keep(capsule)
        cdef uint64_t flags = _open_capsule(name, capsule, tensor)
        if tensor.bits == 8 and library.exports_float8_as_bytes(array):
            tensor.code = native.kFloat8E4m3fn
        return flags

    cdef int check_tensor(self, str name, object torch, object tensor) except -1:
        if not self.serves_autograd and tensor.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                f"{name} requires grad, but this function records no autograd graph; "
                "use pynorm.torch, or torch.no_grad()"
            )
        if tensor.is_neg():
            raise ValueError(f"{name} is a lazily negated view; pass {name}.resolve_neg()")


cdef object _not_plain(str name, object tensor):
    return TypeError(
        f"{name} must be a plain strided CPU or CUDA array, got a {type(tensor).__name__}; "
        "use pynorm.torch, which hands such tensors to PyTorch"
    )


cdef bint _lacks_memory(object tensor, const native.Array* view) except -1:
    # A view of a freed storage has its storage offset as its address, so only low addresses need
    # the check.
    cdef uintptr_t address = <uintptr_t>view.data
    return (
        address >> 40 == 0
        and native.element_count(view[0]) > 0
        and address == <uintptr_t>tensor.storage_offset() * native.size_of(view.dtype)
    )
