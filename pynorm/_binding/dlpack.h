// The part of DLPack 1.3's ABI that pynorm reads. A test compares it with the real header.
#pragma once

#include <cstdint>

namespace pynorm::dlpack {

enum DeviceType : int32_t { kCpu = 1, kCuda = 2, kCudaHost = 3, kCudaManaged = 13 };
enum TypeCode : uint8_t {
  kInt = 0,
  kUInt = 1,
  kFloat = 2,
  kBfloat = 4,
  kComplex = 5,
  kBool = 6,
  kFloat8E4m3fn = 10
};
enum Flag : uint64_t { kReadOnly = 1, kIsCopied = 2 };

struct Tensor {
  void* data;
  int32_t device_type, device_id;
  int32_t ndim;
  uint8_t code, bits;
  uint16_t lanes;
  int64_t* shape;
  int64_t* strides;  // null for C order
  uint64_t byte_offset;
};

// In a capsule named "dltensor_versioned". One named "dltensor" starts with a bare Tensor.
struct VersionedTensor {
  uint32_t major, minor;
  void* manager;
  void (*deleter)(VersionedTensor*);
  uint64_t flags;
  Tensor tensor;
};

// In a type's __dlpack_c_exchange_api__.
struct ExchangeApi {
  uint32_t major, minor;
  void* previous;
  // Calls `report` if it fails, and needs no GIL.
  int (*allocate)(Tensor* prototype, VersionedTensor** made, void* context,
                  void (*report)(void* context, const char* kind, const char* message));
  void* unused[2];
  // These set a Python exception if they fail, and may be null.
  int (*view)(void* object, Tensor* tensor);
  int (*current_stream)(int32_t device_type, int32_t device_id, void** stream);
};

}  // namespace pynorm::dlpack
