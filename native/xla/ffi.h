// The part of XLA's foreign function interface that we use, so that no build needs JAX.
// tests/jax/ffi_layout.cpp checks it against jaxlib's header.
#pragma once

#include <cstddef>
#include <cstdint>

namespace pynorm::xla::ffi {

// A runtime refuses a handler that claims a newer version than its own.
constexpr int kMajorVersion = 0, kMinorVersion = 1;

enum ElementType : int32_t {
  kPred = 1,
  kInt8 = 2,
  kInt32 = 4,
  kInt64 = 5,
  kUInt32 = 8,
  kFloat16 = 10,
  kFloat32 = 11,
  kFloat64 = 12,
  kBfloat16 = 16,
  kFloat8E4M3FN = 20,
};
enum ErrorCode : int32_t { kInvalidArgument = 3, kResourceExhausted = 8, kInternal = 13 };
constexpr int32_t kMetadataExtension = 1, kArrayAttribute = 1;

struct Error;
struct ExecutionContext;

struct Extension {
  size_t size;
  int32_t type;
  Extension* next;
};

// How most structs begin.
struct Header {
  size_t size;
  Extension* extension;
};

struct Version {
  Header header;
  int32_t major, minor;
};

struct Metadata {
  size_t size;
  Version version;
  uint32_t traits;
};

// A call frame with this extension asks for the metadata, and for nothing to be run.
struct MetadataExtension {
  Extension base;
  Metadata* metadata;
};

struct Buffer {  // dense, in C order
  Header header;
  ElementType type;
  void* data;
  int64_t ndim;
  const int64_t* shape;
};

struct Buffers {
  Header header;
  int64_t count;
  const int32_t* kinds;
  const Buffer* const* items;
};

struct Text {
  const char* data;
  size_t size;
};

struct ArrayAttribute {
  ElementType type;
  size_t size;
  const void* data;
};

struct Attributes {
  Header header;
  int64_t count;
  const int32_t* kinds;
  const Text* const* names;
  const void* const* items;
};

// The arguments of the functions in Api.
struct CreateError {
  Header header;
  const char* message;
  ErrorCode code;
};

struct DestroyError {
  Header header;
  Error* error;
};

struct GetStream {
  Header header;
  ExecutionContext* context;
  void* stream;
};

struct GetDevice {
  Header header;
  ExecutionContext* context;
  int32_t device;
};

struct Allocate {
  Header header;
  ExecutionContext* context;
  size_t bytes, alignment;
  void* data;
};

struct Free {
  Header header;
  ExecutionContext* context;
  size_t bytes;
  void* data;
};

struct Schedule {
  Header header;
  ExecutionContext* context;
  void (*task)(void*);
  void* data;
};

struct CountThreads {
  Header header;
  ExecutionContext* context;
  int64_t* count;
};

struct Api {
  Header header;
  Version version;
  const void* internal;
  Error* (*create_error)(CreateError*);
  void* get_error_message;
  void (*destroy_error)(DestroyError*);
  void* register_handler;
  Error* (*get_stream)(GetStream*);
  void* types_and_state[4];
  Error* (*allocate)(Allocate*);
  Error* (*free)(Free*);
  Error* (*schedule)(Schedule*);
  Error* (*count_threads)(CountThreads*);
  void* futures_and_run_id[4];
  Error* (*get_device)(GetDevice*);
};

struct CallFrame {
  Header header;
  const Api* api;
  ExecutionContext* context;
  int32_t stage;
  Buffers inputs, results;
  Attributes attributes;
};

using Handler = Error*(CallFrame*);

}  // namespace pynorm::xla::ffi
