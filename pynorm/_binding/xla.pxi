# What pynorm.jax alone needs of the core: XLA's handlers, and options as the words that they take.

from cpython.pycapsule cimport PyCapsule_New
from libc.stdint cimport int64_t, uintptr_t
from libcpp.vector cimport vector

from pynorm._binding cimport native


cdef extern from "bridge.h" namespace "pynorm::bridge":
    void translate()


cdef extern from "xla/handlers.h" namespace "pynorm::xla":
    enum:
        kMessages

    void* cpu_handler "(void*)pynorm::xla::cpu_handler"(bint backward)
    void* cuda_handler "(void*)pynorm::xla::cuda_handler"(bint backward, const native.Backend*)


cdef extern from "xla/options.h" namespace "pynorm::xla":
    vector[int64_t] pack(native.Norm, int ndim) except +translate
    native.Norm unpack(vector[int64_t]) except +translate


XLA_MESSAGES_ROW = kMessages


def xla_handler(bint backward, uintptr_t cuda_backend=0):
    """A capsule with the handler for the CPU, or for the CUDA back end at this address."""
    if cuda_backend:
        return PyCapsule_New(cuda_handler(backward, <native.Backend*>cuda_backend), NULL, NULL)
    return PyCapsule_New(cpu_handler(backward), NULL, NULL)


def xla_options(Norm norm, int ndim):
    return tuple(pack(norm.norm, ndim))


def xla_norm(words):
    cdef Norm result = Norm.__new__(Norm)
    result.norm = unpack(words)
    return result
