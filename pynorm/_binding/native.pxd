"""Declarations of the C++ core."""

from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libcpp cimport bool
from libcpp.optional cimport optional
from libcpp.string cimport string
from libcpp.vector cimport vector


cdef extern from "bridge.h" namespace "pynorm::bridge":
    void translate()


cdef extern from "cpu/runtime/huge_pages.h" namespace "pynorm::cpu":
    void ask_for_huge_pages(void* data, size_t bytes)


cdef extern from "pynorm.h" namespace "pynorm" nogil:
    enum class DType:
        float32, float64, float16, bfloat16, int8, float8_e4m3fn, boolean, int32, int64

    enum class Operator:
        layer, rms, l2, group, instance, batch

    enum class EpsMode:
        add, max

    enum class Activation:
        pass

    enum class GateActivation:
        pass

    cppclass Array:
        void* data
        DType dtype
        int ndim
        int64_t shape[64]
        int64_t strides[64]

    cppclass Allocator:
        pass

    cppclass Backend:
        pass

    cppclass Exchange:
        pass

    cppclass Context:
        const Backend* backend
        int device
        void* stream
        Allocator* allocator

    cppclass Norm:
        Operator op
        double eps, weight_offset, momentum, negative_slope
        vector[int64_t] axes
        EpsMode eps_mode
        int64_t channel_axis, num_groups
        Activation activation
        bool training, unbiased
        Exchange* exchange
        optional[DType] dtype, total_dtype
        optional[int64_t] block
        GateActivation gate_activation
        bool gate_first

    cppclass Forward:
        bool outputs_are_blank

    cppclass Backward:
        bool from_output, frozen, outputs_are_blank

    void forward(const Norm&, const Forward&, const Context&) except +translate
    void backward(const Norm&, const Backward&, const Context&) except +translate

    void set_num_threads(int count) except +translate
    int get_num_threads()
    bool built_with_openmp()
    string isa() except +translate
    vector[string] available_isas() except +translate
    void set_isa(const string& name) except +translate


cdef extern from "operands.h" namespace "pynorm":
    enum:
        kNoMember
        kMostRows "pynorm::Operands::kMostRows"

    enum class ShapeRule:
        full, parameter, statistic, mask, offsets, scales, one_scale

    enum class Role:
        input, result, running

    cppclass OperandRow:
        const char* name
        const char* label
        ShapeRule shape
        Role role
        ptrdiff_t array, model, accumulate

    cppclass Operands:
        Operands()
        Operands(const Forward&)
        Operands(const Backward&)
        int size()
        const OperandRow& row(int index)
        int index_of(ptrdiff_t array)
        bool takes(const Norm&, const OperandRow&)

    bool is_centred(Operator)
    bool is_quantized(const Norm&)
    bool is_written(const Norm&, const OperandRow&)


cdef extern from "stage_set.h" namespace "pynorm":
    const char* kActivationNames[]
    const char* kGateActivationNames[]
    enum:
        kActivationCount
        kGateActivationCount "std::size(pynorm::kGateActivationNames)"


cdef extern from "checks.h" namespace "pynorm":
    enum:
        kGroups, kNoAxis, kOffsets

    vector[int] axes_in_x(const Norm&, const OperandRow&, int x_ndim, int ndim) except +translate
    void describe_result(const Norm&, const Operands&, const OperandRow&, Array&) except +translate


cdef extern from "layout.h" namespace "pynorm":
    int64_t size_of(DType dtype)
    bool is_8_bit(DType dtype)
    int64_t element_count(const Array& array)


cdef extern from "overlap.h" namespace "pynorm":
    bool overlap(const Array& a, const Array& b) except +translate


cdef extern from "dlpack.h" namespace "pynorm::dlpack":
    enum:
        kCpu, kCuda, kCudaHost, kCudaManaged
        kInt, kUInt, kFloat, kBfloat, kComplex, kBool, kFloat8E4m3fn
        kReadOnly, kIsCopied

    struct Tensor:
        void* data
        int32_t device_type, device_id, ndim
        uint8_t code, bits
        uint16_t lanes
        int64_t* shape
        int64_t* strides
        uint64_t byte_offset

    struct VersionedTensor:
        uint32_t major
        uint64_t flags
        Tensor tensor

    struct ExchangeApi:
        uint32_t major
        int (*view)(void* object, Tensor* tensor) except -1
        int (*current_stream)(int32_t device_type, int32_t device_id, void** stream) except -1


cdef extern from "bridge.h" namespace "pynorm::bridge":
    cppclass ExchangeAllocator(Allocator):
        void open(const ExchangeApi* api, int device_type, int device)

    cppclass CallbackAllocator(Allocator):
        void* (*callback)(void* owner, size_t bytes) except NULL nogil
        void* owner

    cppclass CallbackExchange(Exchange):
        int (*callback)(void*, const double*, double*, int64_t, int, const Context*) except -1 nogil
        void* owner
        int ranks
        void all_gather(const double*, double*, int64_t, const Context&) except +translate nogil
