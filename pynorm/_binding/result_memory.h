// The memory of large NumPy results, as an allocation policy of NumPy's (NEP 49). An array then
// owns it and can be resized. The C library hands a large freed block back to the system, and
// faulting the next one in costs more than normalizing it, so the last few are kept for reuse.
#pragma once

#include <numpy/arrayobject.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <mutex>

#include "cpu/runtime/huge_pages.h"

namespace pynorm::bridge {

// Arrays may outlive the module, so this is never destroyed.
class ResultMemory {
 public:
  explicit ResultMemory(size_t most_spare_bytes) : most_spare_bytes_(most_spare_bytes) {}

  void* handler() { return &handler_; }
  size_t spare_bytes() const { return spare_bytes_; }

 private:
  // The header of a block. Its size puts the data at the start of a page. If a result were a few
  // cache lines further into its page than an input, loads would falsely depend on earlier stores
  // (4K aliasing), which can triple a call's time.
  struct alignas(4096) Block {
    size_t capacity;
  };
  static constexpr int kMostSpares = 8;

  static Block* block_of(void* data) { return static_cast<Block*>(data) - 1; }

  static Block* new_block(size_t bytes) {
    void* memory;
    if (posix_memalign(&memory, alignof(Block), sizeof(Block) + bytes) != 0) return nullptr;
    cpu::ask_for_huge_pages(memory, bytes);
    return new (memory) Block{bytes};
  }

  Block* take_spare(int index) {
    Block* block = spares_[index];
    std::copy(spares_ + index + 1, spares_ + spare_count_--, spares_ + index);
    spare_bytes_ -= block->capacity;
    return block;
  }

  // The most recent spare block that is at most a quarter too large, or else a new one.
  static void* allocate(void* context, size_t bytes) {
    auto& self = *static_cast<ResultMemory*>(context);
    const std::lock_guard lock(self.mutex_);
    for (int index = self.spare_count_ - 1; index >= 0; --index) {
      const size_t capacity = self.spares_[index]->capacity;
      if (capacity >= bytes && capacity - bytes <= bytes / 4) return self.take_spare(index) + 1;
    }
    Block* block;
    while (!(block = new_block(bytes)) && self.spare_count_ > 0) std::free(self.take_spare(0));
    return block ? block + 1 : nullptr;
  }

  static void* allocate_zeros(void* context, size_t count, size_t size) {
    void* data = allocate(context, count * size);
    return data ? std::memset(data, 0, count * size) : nullptr;
  }

  static void* resize(void* context, void* old, size_t bytes) {
    void* data = allocate(context, bytes);
    if (!data || !old) return data;
    std::memcpy(data, old, std::min(bytes, block_of(old)->capacity));
    release(context, old, 0);
    return data;
  }

  static void release(void* context, void* data, size_t) {
    if (!data) return;
    auto& self = *static_cast<ResultMemory*>(context);
    Block* block = block_of(data);
    if (block->capacity > self.most_spare_bytes_) return std::free(block);
    const std::lock_guard lock(self.mutex_);
    while (self.spare_count_ == kMostSpares ||
           self.spare_bytes_ + block->capacity > self.most_spare_bytes_) {
      std::free(self.take_spare(0));
    }
    self.spares_[self.spare_count_++] = block;
    self.spare_bytes_ += block->capacity;
  }

  PyDataMem_Handler handler_{"pynorm", 1, {this, allocate, allocate_zeros, resize, release}};
  std::mutex mutex_;
  Block* spares_[kMostSpares];  // in the order in which they were freed
  int spare_count_ = 0;
  size_t spare_bytes_ = 0, most_spare_bytes_;
};

}  // namespace pynorm::bridge
