// Compiles only if our declarations of XLA's FFI agree with jaxlib's header.
#include <xla/ffi/api/c_api.h>

#include "ffi.h"

using namespace pynorm::xla::ffi;

#define SAME_FIELD(Ours, ours, Theirs, theirs)                                \
  static_assert(offsetof(Ours, ours) == offsetof(XLA_FFI_##Theirs, theirs) && \
                sizeof(Ours{}.ours) == sizeof(XLA_FFI_##Theirs{}.theirs))
// XLA refuses arguments that say that they are smaller than it expects.
#define SAME_START(Ours, Theirs)                                 \
  static_assert(sizeof(Ours) >= XLA_FFI_##Theirs##_STRUCT_SIZE); \
  SAME_FIELD(Ours, header.size, Theirs, struct_size);            \
  SAME_FIELD(Ours, header.extension, Theirs, extension_start)
#define SAME_REQUEST(Ours, Theirs) \
  SAME_START(Ours, Theirs);        \
  SAME_FIELD(Ours, context, Theirs, ctx)
#define SAME_VALUE(ours, theirs) static_assert(+ours == +XLA_FFI_##theirs)

static_assert(kMajorVersion == XLA_FFI_API_MAJOR && kMinorVersion <= XLA_FFI_API_MINOR);

SAME_VALUE(kPred, DataType_PRED);
SAME_VALUE(kInt8, DataType_S8);
SAME_VALUE(kInt32, DataType_S32);
SAME_VALUE(kInt64, DataType_S64);
SAME_VALUE(kUInt32, DataType_U32);
SAME_VALUE(kFloat16, DataType_F16);
SAME_VALUE(kFloat32, DataType_F32);
SAME_VALUE(kFloat64, DataType_F64);
SAME_VALUE(kBfloat16, DataType_BF16);
SAME_VALUE(kFloat8E4M3FN, DataType_F8E4M3FN);
SAME_VALUE(kInvalidArgument, Error_Code_INVALID_ARGUMENT);
SAME_VALUE(kResourceExhausted, Error_Code_RESOURCE_EXHAUSTED);
SAME_VALUE(kInternal, Error_Code_INTERNAL);
SAME_VALUE(kMetadataExtension, Extension_Metadata);
SAME_VALUE(kArrayAttribute, AttrType_ARRAY);

SAME_START(Version, Api_Version);
SAME_FIELD(Version, major, Api_Version, major_version);
SAME_FIELD(Version, minor, Api_Version, minor_version);
SAME_FIELD(Metadata, version, Metadata, api_version);
SAME_FIELD(Metadata, traits, Metadata, traits);
SAME_FIELD(MetadataExtension, base.type, Metadata_Extension, extension_base.type);
SAME_FIELD(MetadataExtension, metadata, Metadata_Extension, metadata);

SAME_FIELD(Buffer, type, Buffer, dtype);
SAME_FIELD(Buffer, data, Buffer, data);
SAME_FIELD(Buffer, ndim, Buffer, rank);
SAME_FIELD(Buffer, shape, Buffer, dims);
SAME_FIELD(Text, data, ByteSpan, ptr);
SAME_FIELD(Text, size, ByteSpan, len);
SAME_FIELD(ArrayAttribute, type, Array, dtype);
SAME_FIELD(ArrayAttribute, size, Array, size);
SAME_FIELD(ArrayAttribute, data, Array, data);

SAME_START(CallFrame, CallFrame);
SAME_FIELD(CallFrame, api, CallFrame, api);
SAME_FIELD(CallFrame, context, CallFrame, ctx);
SAME_FIELD(CallFrame, inputs.count, CallFrame, args.size);
SAME_FIELD(CallFrame, inputs.items, CallFrame, args.args);
SAME_FIELD(CallFrame, results.count, CallFrame, rets.size);
SAME_FIELD(CallFrame, results.items, CallFrame, rets.rets);
SAME_FIELD(CallFrame, attributes.count, CallFrame, attrs.size);
SAME_FIELD(CallFrame, attributes.kinds, CallFrame, attrs.types);
SAME_FIELD(CallFrame, attributes.names, CallFrame, attrs.names);
SAME_FIELD(CallFrame, attributes.items, CallFrame, attrs.attrs);

SAME_FIELD(Api, create_error, Api, XLA_FFI_Error_Create);
SAME_START(CreateError, Error_Create_Args);
SAME_FIELD(CreateError, message, Error_Create_Args, message);
SAME_FIELD(CreateError, code, Error_Create_Args, errc);

SAME_FIELD(Api, destroy_error, Api, XLA_FFI_Error_Destroy);
SAME_START(DestroyError, Error_Destroy_Args);
SAME_FIELD(DestroyError, error, Error_Destroy_Args, error);

SAME_FIELD(Api, get_stream, Api, XLA_FFI_Stream_Get);
SAME_REQUEST(GetStream, Stream_Get_Args);
SAME_FIELD(GetStream, stream, Stream_Get_Args, stream);

SAME_FIELD(Api, get_device, Api, XLA_FFI_DeviceOrdinal_Get);
SAME_REQUEST(GetDevice, DeviceOrdinal_Get_Args);
SAME_FIELD(GetDevice, device, DeviceOrdinal_Get_Args, device_ordinal);

SAME_FIELD(Api, allocate, Api, XLA_FFI_DeviceMemory_Allocate);
SAME_REQUEST(Allocate, DeviceMemory_Allocate_Args);
SAME_FIELD(Allocate, bytes, DeviceMemory_Allocate_Args, size);
SAME_FIELD(Allocate, alignment, DeviceMemory_Allocate_Args, alignment);
SAME_FIELD(Allocate, data, DeviceMemory_Allocate_Args, data);

SAME_FIELD(Api, free, Api, XLA_FFI_DeviceMemory_Free);
SAME_REQUEST(Free, DeviceMemory_Free_Args);
SAME_FIELD(Free, bytes, DeviceMemory_Free_Args, size);
SAME_FIELD(Free, data, DeviceMemory_Free_Args, data);

SAME_FIELD(Api, schedule, Api, XLA_FFI_ThreadPool_Schedule);
SAME_REQUEST(Schedule, ThreadPool_Schedule_Args);
SAME_FIELD(Schedule, task, ThreadPool_Schedule_Args, task);
SAME_FIELD(Schedule, data, ThreadPool_Schedule_Args, data);

SAME_FIELD(Api, count_threads, Api, XLA_FFI_ThreadPool_NumThreads);
SAME_REQUEST(CountThreads, ThreadPool_NumThreads_Args);
SAME_FIELD(CountThreads, count, ThreadPool_NumThreads_Args, num_threads);
