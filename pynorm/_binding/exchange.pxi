# The core's one exchange per call, handed to a link of pynorm.distributed. Needs views.pxi.

from libc.stdint cimport int64_t, uintptr_t

from pynorm._binding cimport native

import numpy as np


cdef int _all_gather(
    void* owner, const double* mine, double* everyone, int64_t count, int ranks,
    const native.Context* context
) except -1 with gil:
    cdef object link = <object>owner
    if context.backend != NULL:
        link.on_device(
            <uintptr_t>mine, <uintptr_t>everyone, count, <uintptr_t>context, context.device,
            <uintptr_t>context.stream
        )
        return 0
    cdef double[:, ::1] destination = <double[:ranks, :count]>everyone
    # A copy, since a traceback can keep the message for longer than the core does.
    cdef const double[:, :] gathered = link.on_host(np.array(<double[:count]><double*>mine))
    destination[...] = gathered


cdef void _connect(native.CallbackExchange* exchange, object link, int ranks) noexcept:
    exchange.callback, exchange.owner, exchange.ranks = _all_gather, <void*>link, ranks


def all_gather(link, int ranks, mine):
    """Runs a kernel's all-gather on any float64 vector, and returns a row for each rank."""
    cdef native.Array sent, received
    cdef native.CallbackExchange exchange
    cdef _Viewer viewer = _Viewer.__new__(_Viewer)
    viewer.follow(mine, None)
    viewer.read("message", mine, &sent)
    if sent.dtype != native.DType.float64 or sent.ndim != 1 or sent.strides[0] != 1:
        raise ValueError("message must be a dense float64 vector")
    everyone = viewer.library.empty((ranks, sent.shape[0]), <int>sent.dtype, viewer.device)
    viewer.view_new(everyone, &received)
    _connect(&exchange, link, ranks)
    with nogil:
        exchange.all_gather(
            <double*>sent.data, <double*>received.data, sent.shape[0], viewer.context
        )
    return everyone
