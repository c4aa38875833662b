// The interface between the checked front of the library and a device's kernels.
#pragma once

#include <vector>

#include "problem.h"

namespace pynorm {

class Workspace;

// The gradient of a parameter that was repeated for the kernels.
struct MiddleSum {
  const double* from;  // (outer, count, inner)
  int64_t outer, count, inner;
  ParameterGradient to;  // (outer, inner)
};

class Backend {
 public:
  virtual void run(const FeatureForward&, Workspace&) const = 0;
  virtual void run(const FeatureBackward&, Workspace&) const = 0;
  virtual void run(const ChannelForward&, Workspace&) const = 0;
  virtual void run(const ChannelBackward&, Workspace&) const = 0;

  // Copies between any layouts and dtypes. The arrays have one shape, with no axis of length 0 or
  // 1, in the memory order of `to`, and with neighbouring axes merged where both allow it. A single
  // element has no axes. An 8-bit dtype is copied only to itself.
  virtual void copy(const Array& from, const Array& to, const Context&) const = 0;
  // Sets `count` > 0 dense values.
  virtual void fill(Vector to, int64_t count, double value, const Context&) const = 0;
  // Sums dense values over their middle axis, in a fixed order. No extent is zero.
  virtual void sum(const MiddleSum&, const Context&) const = 0;

  // Scratch memory for a context that has no allocator.
  virtual void* allocate(size_t bytes, const Context&) const = 0;
  virtual void release(void* block, const Context&) const noexcept = 0;

 protected:
  ~Backend() = default;
};

const Backend& cpu_backend();

// The scratch memory of one call, uninitialised and released when the call ends.
class Workspace {
 public:
  Workspace(const Backend& backend, const Context& context) : backend(backend), context(context) {}
  Workspace(const Workspace&) = delete;
  ~Workspace() {
    for (void* block : blocks_) {
      if (!block) continue;
      context.allocator ? context.allocator->release(block) : backend.release(block, context);
    }
  }

  template <class T>
  T* take(int64_t count) {
    if (count == 0) return nullptr;
    if (count > INT64_MAX / int64_t{sizeof(T)}) throw std::bad_alloc();
    const size_t bytes = count * sizeof(T);
    void*& block = blocks_.emplace_back();
    block =
        context.allocator ? context.allocator->allocate(bytes) : backend.allocate(bytes, context);
    return static_cast<T*>(block);
  }

  const Backend& backend;
  const Context& context;

 private:
  std::vector<void*> blocks_;
};

}  // namespace pynorm
