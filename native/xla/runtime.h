// What XLA lends to a call: threads on the CPU, and a stream and memory on a GPU.
#pragma once

#include <new>
#include <vector>

#include "cpu/runtime/thread_pool.h"
#include "ffi.h"
#include "pynorm.h"

namespace pynorm::xla {

class Runtime {
 public:
  explicit Runtime(const ffi::CallFrame& frame) : api(*frame.api), context_(frame.context) {}

  // Calls one of the API's functions. Returns its argument struct, which holds the results, or
  // nothing if it fails.
  template <class Arguments, class... Values>
  std::optional<Arguments> ask(ffi::Error* (*function)(Arguments*), Values... values) const {
    Arguments arguments{{sizeof(Arguments), nullptr}, context_, values...};
    ffi::DestroyError failure{{sizeof(ffi::DestroyError), nullptr}, function(&arguments)};
    if (!failure.error) return arguments;
    api.destroy_error(&failure);
    return std::nullopt;
  }

  const ffi::Api& api;

 private:
  ffi::ExecutionContext* context_;
};

class Threads final : public cpu::ThreadPool {
 public:
  explicit Threads(const Runtime& runtime) : runtime_(runtime) {}

  int size() const override {
    int64_t count = 0;  // stays 0 if XLA runs the program without its thread pool
    runtime_.ask(runtime_.api.count_threads, &count);
    return static_cast<int>(count);
  }

  bool schedule(void (*task)(void*), void* data) const override {
    return runtime_.ask(runtime_.api.schedule, task, data).has_value();
  }

 private:
  const Runtime& runtime_;
};

// XLA's allocator is ordered on the call's stream, so a block is freed once its work is queued.
class DeviceMemory final : public Allocator {
 public:
  explicit DeviceMemory(const Runtime& runtime) : runtime_(runtime) {}

  void* allocate(size_t bytes) override {
    blocks_.reserve(blocks_.size() + 1);
    bytes += kAlignment - kXlaAlignment;
    const auto given = runtime_.ask(runtime_.api.allocate, bytes, kXlaAlignment, nullptr);
    if (!given) throw std::bad_alloc();
    const uintptr_t aligned =
        (reinterpret_cast<uintptr_t>(given->data) + kAlignment - 1) & -kAlignment;
    return blocks_.emplace_back(Block{reinterpret_cast<void*>(aligned), given->data, bytes})
        .aligned;
  }

  void release(void* aligned) noexcept override {
    auto block = blocks_.begin();
    while (block->aligned != aligned) ++block;
    runtime_.ask(runtime_.api.free, block->bytes, block->start);
    blocks_.erase(block);
  }

 private:
  static constexpr size_t kAlignment = 256, kXlaAlignment = 16;  // XLA guarantees no more than 16

  struct Block {
    void *aligned, *start;
    size_t bytes;
  };

  const Runtime& runtime_;
  std::vector<Block> blocks_;
};

}  // namespace pynorm::xla
