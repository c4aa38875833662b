# Streams, by their handles.

from libc.stdint cimport uintptr_t


cdef extern from "cuda/runtime/streams.h" nogil:
    bint stream_is_capturing "pynorm::cuda::streams::is_capturing"(int, void*) except +translate
    void stream_order "pynorm::cuda::streams::order"(int, void*, void*) except +translate
    void stream_wait_for "pynorm::cuda::streams::wait_for"(int, void*) except +translate


def is_capturing(int device, uintptr_t stream):
    return stream_is_capturing(device, <void*>stream)


def order_streams(int device, uintptr_t first, uintptr_t then):
    with nogil:
        stream_order(device, <void*>first, <void*>then)


def wait_for_stream(int device, uintptr_t stream):
    with nogil:
        stream_wait_for(device, <void*>stream)
