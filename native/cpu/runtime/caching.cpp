#include "caching.h"

#include <unistd.h>

namespace pynorm::cpu {

int64_t usable_cache_bytes() {
  static const int64_t bytes = [] {
    int64_t reported = 0;
#ifdef _SC_LEVEL3_CACHE_SIZE
    reported = sysconf(_SC_LEVEL3_CACHE_SIZE);
#endif
    // A larger cache is spread over many cores, which have their own uses for it.
    return std::clamp(reported, 8 * kMiB, 32 * kMiB) / 4 * 3;
  }();
  return bytes;
}

// AMD's last-level cache sits beside a few cores. A Xeon's is spread over a mesh, and without
// software prefetches a call that fits in it takes up to twice as long.
bool last_cache_is_near() {
#ifdef __x86_64__
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

}  // namespace pynorm::cpu
