// Compiles only if our declarations of DLPack agree with its header.
#include <ATen/dlpack.h>

#include <cstddef>

#include "dlpack.h"

using namespace pynorm::dlpack;

#define SAME_FIELD(Ours, ours, Theirs, theirs)                      \
  static_assert(offsetof(Ours, ours) == offsetof(Theirs, theirs) && \
                sizeof(Ours{}.ours) == sizeof(Theirs{}.theirs))

static_assert(sizeof(Tensor) == sizeof(DLTensor) && offsetof(DLManagedTensor, dl_tensor) == 0);
SAME_FIELD(Tensor, data, DLTensor, data);
SAME_FIELD(Tensor, device_type, DLTensor, device.device_type);
SAME_FIELD(Tensor, device_id, DLTensor, device.device_id);
SAME_FIELD(Tensor, ndim, DLTensor, ndim);
SAME_FIELD(Tensor, code, DLTensor, dtype.code);
SAME_FIELD(Tensor, bits, DLTensor, dtype.bits);
SAME_FIELD(Tensor, lanes, DLTensor, dtype.lanes);
SAME_FIELD(Tensor, shape, DLTensor, shape);
SAME_FIELD(Tensor, strides, DLTensor, strides);
SAME_FIELD(Tensor, byte_offset, DLTensor, byte_offset);
SAME_FIELD(VersionedTensor, major, DLManagedTensorVersioned, version.major);
SAME_FIELD(VersionedTensor, deleter, DLManagedTensorVersioned, deleter);
SAME_FIELD(VersionedTensor, flags, DLManagedTensorVersioned, flags);
SAME_FIELD(VersionedTensor, tensor, DLManagedTensorVersioned, dl_tensor);
SAME_FIELD(ExchangeApi, major, DLPackExchangeAPI, header.version.major);
SAME_FIELD(ExchangeApi, allocate, DLPackExchangeAPI, managed_tensor_allocator);
SAME_FIELD(ExchangeApi, current_stream, DLPackExchangeAPI, current_work_stream);
SAME_FIELD(ExchangeApi, view, DLPackExchangeAPI, dltensor_from_py_object_no_sync);

static_assert(+kCpu == +kDLCPU && +kCuda == +kDLCUDA && +kCudaHost == +kDLCUDAHost &&
              +kCudaManaged == +kDLCUDAManaged);
static_assert(+kInt == +kDLInt && +kUInt == +kDLUInt && +kFloat == +kDLFloat &&
              +kBfloat == +kDLBfloat && +kComplex == +kDLComplex && +kBool == +kDLBool &&
              +kFloat8E4m3fn == +kDLFloat8_e4m3fn);
static_assert(kReadOnly == DLPACK_FLAG_BITMASK_READ_ONLY &&
              kIsCopied == DLPACK_FLAG_BITMASK_IS_COPIED);
