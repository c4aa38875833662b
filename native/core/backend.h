// The interface between the checked front of the library and a device's kernels.
#pragma once

#include <utility>
#include <vector>

#include "problem.h"

namespace pynorm {

class Workspace;
struct GeneralForward;
struct GeneralBackward;

// Sums the gradient of a parameter that was repeated for the kernels over its repeats.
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
  virtual void run(const GeneralForward&, Workspace&) const = 0;
  virtual void run(const GeneralBackward&, Workspace&) const = 0;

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
    for (const Block& block : blocks_) {
      if (!block.data) continue;
      context.allocator ? context.allocator->release(block.data)
                        : backend.release(block.data, context);
    }
  }

  template <class T>
  T* take(int64_t count) {
    if (count == 0) return nullptr;
    if (count > INT64_MAX / int64_t{sizeof(T)}) throw std::bad_alloc();
    return static_cast<T*>(take_bytes(count * sizeof(T)));
  }

  // Memory that is taken while a Scope lives can be reused once the Scope ends.
  class Scope {
   public:
    explicit Scope(Workspace& workspace) : workspace_(workspace), taken_(workspace.taken_) {}
    ~Scope() { workspace_.taken_ = taken_; }

   private:
    Workspace& workspace_;
    size_t taken_;
  };

  const Backend& backend;
  const Context& context;

 private:
  struct Block {
    void* data;
    size_t bytes;
  };

  // The smallest free block that will do, or else a new one.
  void* take_bytes(size_t bytes) {
    size_t best = blocks_.size();
    for (size_t i = taken_; i < blocks_.size(); ++i) {
      const bool is_better = best == blocks_.size() || blocks_[i].bytes < blocks_[best].bytes;
      if (blocks_[i].bytes >= bytes && is_better) best = i;
    }
    if (best == blocks_.size()) {
      Block& block = blocks_.emplace_back(Block{nullptr, bytes});
      block.data =
          context.allocator ? context.allocator->allocate(bytes) : backend.allocate(bytes, context);
    }
    std::swap(blocks_[best], blocks_[taken_]);
    return blocks_[taken_++].data;
  }

  std::vector<Block> blocks_;  // those in use first
  size_t taken_ = 0;
};

}  // namespace pynorm
