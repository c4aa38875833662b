# cython: auto_pickle=False
"""The CUDA back end, in a module of its own so that importing pynorm loads nothing of CUDA."""

from libc.stdint cimport uintptr_t
from libcpp.string cimport string
from libcpp.vector cimport vector


cdef extern from "bridge.h" namespace "pynorm::bridge":
    void translate()


cdef extern from "cuda/runtime/cuda_backend.h" nogil:
    cppclass Backend "pynorm::Backend":
        pass

    const Backend* cuda_backend "pynorm::cuda::backend"() except +translate
    int cuda_device_count "pynorm::cuda::device_count"()


cdef extern from "cuda/runtime/launch_table.h" namespace "pynorm::cuda":
    cppclass LaunchChoice:
        const char* name
        vector[int] values
        int get()

    vector[LaunchChoice*] launch_choices "pynorm::cuda::launch_table.choices"
    void choose "pynorm::cuda::set_launch_choice"(const string&, int) except +translate


include "cuda_ranks.pxi"
include "cuda_streams.pxi"


def backend():
    """The address of the C++ back end. Raises RuntimeError where there is no driver or device."""
    return <uintptr_t>cuda_backend()


def device_count():
    """Zero where there is no driver."""
    return cuda_device_count()


def launch_table():
    """Each launch choice's name, its value, and the values worth trying."""
    table = []
    for choice in launch_choices:
        table.append((choice.name.decode(), choice.get(), choice.values))
    return table


def set_launch_choice(str name, int value):
    choose(name.encode(), value)
