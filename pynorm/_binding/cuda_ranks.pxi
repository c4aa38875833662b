# What pynorm.distributed needs on a GPU. A `message` is a DeviceMessage of that package.

cimport cython
from cpython.bytes cimport PyBytes_FromStringAndSize
from libc.stdint cimport int64_t, uint8_t
from libc.string cimport memcpy
from libcpp.optional cimport optional
from libcpp.string cimport string
from posix.unistd cimport getpid, pid_t


cdef extern from "cuda/nccl/frames.h" namespace "pynorm::cuda" nogil:
    cppclass Context "pynorm::Context":
        pass

    cppclass FrameHeader:
        pass

    cppclass Disagreement:
        int rank
        FrameHeader mine, theirs

    cppclass NativeAlarm "pynorm::cuda::Alarm":
        NativeAlarm()
        NativeAlarm(int ranks, int device) except +translate
        optional[Disagreement] disagreement()

    cppclass FramedExchange:
        FrameHeader header
        const double* mine
        double* all
        int64_t count, capacity
        NativeAlarm alarm
        size_t frame_bytes()
        void pack(void* frame, const Context&) except +translate
        void unpack(const void* frames, const Context&) except +translate

    void to_host "pynorm::cuda::download"(
        const void*, void*, size_t, const Context&
    ) except +translate
    void to_device "pynorm::cuda::upload"(
        const void*, void*, size_t, const Context&
    ) except +translate


cdef extern from "cuda/nccl/nccl_communicator.h" namespace "pynorm::cuda::nccl" nogil:
    cppclass UniqueId:
        pass

    cppclass Library:
        Library(const string& path) except +translate
        UniqueId unique_id() except +translate
        int version

    cppclass Communicator:
        Communicator(const Library&, const UniqueId&, int, int, int, double) except +translate
        void all_reduce(const double*, double*, size_t count, void* stream) except +translate
        void exchange(const FramedExchange&, const Context&) except +translate
        void all_gather_on_host(const void* mine, void* all, size_t bytes) except +translate
        void drain() except +translate
        void close() except +translate
        void abort(const string& reason) except +translate
        NativeAlarm alarm()


cdef extern from "cuda/runtime/device_guard.h" nogil:
    int native_current_device "pynorm::cuda::current_device"() except +translate


cdef int _copy_bytes(str name, bytes value, void* to, size_t size) except -1:
    if <size_t>len(value) != size:
        raise ValueError(f"{name} must have {size} bytes, got {len(value)}")
    memcpy(to, <const char*>value, size)


cdef const Context* _context(object message) except NULL:
    return <const Context*><uintptr_t>message.context


def current_device():
    return native_current_device()


def download(message, double[::1] mine):
    """Waits for the stream, and fills `mine` with this rank's values."""
    cdef const Context* context = _context(message)
    cdef uintptr_t address = message.mine
    with nogil:
        to_host(<void*>address, &mine[0], mine.shape[0] * sizeof(double), context[0])


def upload(message, const double[::1] everyone):
    cdef const Context* context = _context(message)
    cdef uintptr_t address = message.everyone
    with nogil:
        to_device(&everyone[0], <void*>address, everyone.shape[0] * sizeof(double), context[0])


@cython.final
cdef class Alarm:
    cdef NativeAlarm alarm

    def __init__(self, int ranks, int device):
        self.alarm = NativeAlarm(ranks, device)

    def disagreement(self):
        """This rank's header, another rank and its header, once a kernel has seen them differ."""
        cdef optional[Disagreement] found = self.alarm.disagreement()
        if not found.has_value():
            return None
        return (
            PyBytes_FromStringAndSize(<char*>&found.value().mine, sizeof(FrameHeader)),
            found.value().rank,
            PyBytes_FromStringAndSize(<char*>&found.value().theirs, sizeof(FrameHeader)),
        )


@cython.final
cdef class Frames:
    """One exchange on a stream: pack, gather every rank's frame by any means, unpack."""

    cdef FramedExchange exchange
    cdef const Context* context

    def __init__(self, message, bytes header, int64_t capacity, Alarm alarm not None):
        _copy_bytes("header", header, &self.exchange.header, sizeof(FrameHeader))
        self.exchange.mine = <const double*><uintptr_t>message.mine
        self.exchange.all = <double*><uintptr_t>message.everyone
        self.exchange.count = message.values
        self.exchange.capacity = capacity
        self.exchange.alarm = alarm.alarm
        self.context = _context(message)

    def frame_bytes(self):
        return self.exchange.frame_bytes()

    def pack(self, uintptr_t frame):
        with nogil:
            self.exchange.pack(<void*>frame, self.context[0])

    def unpack(self, uintptr_t frames):
        with nogil:
            self.exchange.unpack(<void*>frames, self.context[0])


@cython.final
cdef class NcclLibrary:
    cdef Library* library

    def __cinit__(self, string path):
        self.library = new Library(path)

    def __dealloc__(self):
        del self.library

    def version(self):
        return self.library.version

    def unique_id(self):
        cdef UniqueId made
        with nogil:
            made = self.library.unique_id()
        return PyBytes_FromStringAndSize(<char*>&made, sizeof(UniqueId))


@cython.final
cdef class NcclRank:
    cdef Communicator* comm
    cdef pid_t process
    cdef readonly Alarm alarm

    def __cinit__(
        self, NcclLibrary nccl not None, bytes unique_id, int rank, int size, int device,
        double timeout
    ):
        cdef UniqueId given
        _copy_bytes("unique_id", unique_id, &given, sizeof(UniqueId))
        self.process = getpid()
        with nogil:
            self.comm = new Communicator(nccl.library[0], given, rank, size, device, timeout)
        self.alarm = Alarm.__new__(Alarm)
        self.alarm.alarm = self.comm.alarm()

    def __dealloc__(self):
        if self.process == getpid():  # a forked child has neither the watchdog nor the device
            with nogil:
                del self.comm

    def exchange(self, Frames frames not None):
        with nogil:
            self.comm.exchange(frames.exchange, frames.context[0])

    def all_reduce(self, uintptr_t mine, uintptr_t total, size_t count, uintptr_t stream):
        with nogil:
            self.comm.all_reduce(<const double*>mine, <double*>total, count, <void*>stream)

    def all_gather_on_host(self, const uint8_t[::1] mine, uint8_t[:, ::1] everyone):
        with nogil:
            self.comm.all_gather_on_host(&mine[0], &everyone[0, 0], mine.shape[0])

    def drain(self):
        with nogil:
            self.comm.drain()

    def close(self):
        with nogil:
            self.comm.close()

    def abort(self, str reason):
        cdef string text = reason.encode(errors="replace")
        with nogil:
            self.comm.abort(text)
