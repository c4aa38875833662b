#include "handlers.h"

#include <algorithm>
#include <atomic>
#include <string_view>

#include "backend.h"
#include "cpu/runtime/huge_pages.h"
#include "options.h"
#include "runtime.h"
#include "shapes.h"
#include "tracing.h"

namespace pynorm::xla {
namespace {

std::vector<int64_t> attribute(const ffi::CallFrame& frame, std::string_view name) {
  const ffi::Attributes& all = frame.attributes;
  for (int64_t i = 0; i < all.count; ++i) {
    if (name != std::string_view(all.names[i]->data, all.names[i]->size)) continue;
    const auto* array = static_cast<const ffi::ArrayAttribute*>(all.items[i]);
    if (all.kinds[i] != ffi::kArrayAttribute || array->type != ffi::kInt64 || !array->size) break;
    const auto* values = static_cast<const int64_t*>(array->data);
    return {values, values + array->size};
  }
  refuse("the call needs an array of int64 as its attribute ", name);
}

DType dtype_of(ffi::ElementType type) {
  switch (type) {
    case ffi::kFloat32:
      return DType::float32;
    case ffi::kFloat64:
    case ffi::kUInt32:
      return DType::float64;
    case ffi::kFloat16:
      return DType::float16;
    case ffi::kBfloat16:
      return DType::bfloat16;
    case ffi::kInt8:
      return DType::int8;
    case ffi::kFloat8E4M3FN:
      return DType::float8_e4m3fn;
    case ffi::kPred:
      return DType::boolean;
    case ffi::kInt32:
      return DType::int32;
    case ffi::kInt64:
      return DType::int64;
    default:
      refuse("a buffer has XLA's element type ", type, ", which no operand may");
  }
}

// Views the part of a buffer that the first repetition uses.
void view(const ffi::Buffer& buffer, int64_t repeats, Array& array) {
  const int64_t ndim = buffer.ndim - repeats - (buffer.type == ffi::kUInt32);
  if (ndim < 0 || ndim > Array::max_dims) refuse("a buffer cannot have ", ndim, " axes");
  array.data = buffer.data;
  array.dtype = dtype_of(buffer.type);
  std::copy_n(buffer.shape + repeats, array.ndim = static_cast<int>(ndim), array.shape);
  make_dense(array, c_order(array));
}

void advance(Array& array) {
  if (!array) return;
  array.data = static_cast<char*>(array.data) + element_count(array) * size_of(array.dtype);
}

// Either half of a synchronized batch norm; see kMessages.
struct Messages final : Exchange {
  struct Sent {};

  int size() const override { return everyone ? static_cast<int>(everyone.shape[0]) : 1; }

  void all_gather(const double* own, double* all, int64_t count, const Context& context) override {
    const Array& buffer = everyone ? everyone : mine;
    count *= size();
    if (buffer.dtype != DType::float64 || element_count(buffer) != count) {
      refuse("the messages have shape ", Shape(buffer), ", but must be ", count, " float64 values");
    }
    auto values = [count](const void* data) {
      return count == 1 ? Array(data, DType::float64, {}) : Array(data, DType::float64, {count});
    };
    if (everyone) return context.backend->copy(values(everyone.data), values(all), context);
    context.backend->copy(values(own), values(mine.data), context);
    throw Sent();
  }

  Array mine, everyone;
};

void run_once(const Norm& norm, Forward& arrays, bool only_sends, const Context& context) {
  if (only_sends) arrays.y = arrays.x;  // a y is required, but this call ends before it is written
  forward(norm, arrays, context);
}

void run_once(const Norm& norm, Backward& arrays, bool, const Context& context) {
  backward(norm, arrays, context);
}

template <class Arrays>
void run(const ffi::CallFrame& frame, const Context& context) {
  Norm norm = unpack(attribute(frame, "options"));
  const std::vector<int64_t> rows = attribute(frame, "rows");
  const int64_t repeats = attribute(frame, "repeats")[0], inputs = frame.inputs.count;
  if (inputs == 0 || static_cast<int64_t>(rows.size()) != inputs + frame.results.count) {
    refuse("the call needs an input, and a row for each of its buffers");
  }

  Arrays arrays;
  Messages messages;
  for (int64_t i = 0; i < static_cast<int64_t>(rows.size()); ++i) {
    const ffi::Buffer& buffer =
        *(i < inputs ? frame.inputs.items[i] : frame.results.items[i - inputs]);
    Array& message = i < inputs ? messages.everyone : messages.mine;
    view(buffer, repeats, rows[i] == kMessages ? message : array_in_row(arrays, rows[i]));
  }
  if (messages.mine || messages.everyone) norm.exchange = &messages;
  if (messages.mine) norm.dtype.reset();
  arrays.outputs_are_blank = !messages.mine;

  int64_t repetitions = 1;
  for (int axis = 0; axis < repeats; ++axis) repetitions *= frame.inputs.items[0]->shape[axis];
  for (; repetitions > 0; --repetitions) {
    try {
      run_once(norm, arrays, bool(messages.mine), context);
    } catch (const Messages::Sent&) {
    }
    for (int row = 0; row < Operands(arrays).size(); ++row) advance(array_in_row(arrays, row));
    advance(messages.mine);
    advance(messages.everyone);
  }
}

template <class Arrays>
void run_on_cpu(const ffi::CallFrame& frame) {
  for (int64_t i = 0; i < frame.results.count; ++i) {
    Array whole;
    view(*frame.results.items[i], 0, whole);
    cpu::ask_for_huge_pages(whole.data, element_count(whole) * size_of(whole.dtype));
  }
  const Runtime runtime(frame);
  Threads threads(runtime);
  run<Arrays>(frame, {&cpu_backend()});
}

std::atomic<const Backend*> loaded_cuda_backend;

template <class Arrays>
void run_on_cuda(const ffi::CallFrame& frame) {
  const Runtime runtime(frame);
  const auto stream = runtime.ask(runtime.api.get_stream, nullptr);
  const auto device = runtime.ask(runtime.api.get_device, 0);
  if (!stream || !device) throw std::runtime_error("XLA has no CUDA stream for this call");
  DeviceMemory memory(runtime);
  run<Arrays>(frame, {loaded_cuda_backend, device->device, stream->stream, &memory});
}

template <void (*run)(const ffi::CallFrame&)>
ffi::Error* handle(ffi::CallFrame* frame) noexcept {
  ffi::Extension* extension = frame->header.extension;
  if (extension && extension->type == ffi::kMetadataExtension) {
    ffi::Metadata& metadata = *reinterpret_cast<ffi::MetadataExtension*>(extension)->metadata;
    metadata.version = {{sizeof(ffi::Version), nullptr}, ffi::kMajorVersion, ffi::kMinorVersion};
    metadata.traits = 0;  // not for CUDA graphs, which would keep the address of freed scratch
    return nullptr;
  }
  auto error = [frame](ffi::ErrorCode code, const char* message) {
    ffi::CreateError arguments{{sizeof(ffi::CreateError), nullptr}, message, code};
    return frame->api->create_error(&arguments);
  };
  try {
    const cpu::FloatMode mode(FE_DFL_ENV);  // XLA flushes subnormals, but our bounds need them
    run(*frame);
    return nullptr;
  } catch (const std::invalid_argument& cause) {
    return error(ffi::kInvalidArgument, cause.what());
  } catch (const std::bad_alloc&) {
    return error(ffi::kResourceExhausted, "pynorm is out of memory. It could not allocate scratch");
  } catch (const std::exception& cause) {
    return error(ffi::kInternal, cause.what());
  }
}

}  // namespace

ffi::Handler* cpu_handler(bool backward) {
  return backward ? handle<run_on_cpu<Backward>> : handle<run_on_cpu<Forward>>;
}

ffi::Handler* cuda_handler(bool backward, const Backend* cuda_backend) {
  loaded_cuda_backend = cuda_backend;
  return backward ? handle<run_on_cuda<Backward>> : handle<run_on_cuda<Forward>>;
}

}  // namespace pynorm::xla
