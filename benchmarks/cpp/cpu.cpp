#include <sys/mman.h>

#include <chrono>
#include <cstdlib>
#include <cstring>

#include "device.h"

extern "C" void floor_sum(const char* const* terms, int count, char* out, int64_t bytes,
                          bool streaming, int threads);

namespace device {

const int64_t kBytes = 64 << 20;

pynorm::Context context() { return {}; }

std::shared_ptr<void> allocate(int64_t bytes) {
  void* block;
  if (posix_memalign(&block, 4096, bytes) != 0) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
  madvise(block, bytes, MADV_HUGEPAGE);
#endif
  return {block, std::free};
}

void upload(void* to, const void* from, int64_t bytes) { std::memcpy(to, from, bytes); }

void copy(void* to, const void* from, int64_t bytes) {
  const char* term = static_cast<const char*>(from);
  floor_sum(&term, 1, static_cast<char*>(to), bytes, true, pynorm::get_num_threads());
}

double seconds(const std::function<void()>& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

}  // namespace device
