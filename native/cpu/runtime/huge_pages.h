// For the bindings, which know when a result's memory is freshly allocated.
#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <cstdint>

namespace pynorm::cpu {

// Faulting in a large fresh array one small page at a time costs more than normalizing it.
inline void ask_for_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t start = reinterpret_cast<uintptr_t>(data);
  const uintptr_t begin = (start + kHugePage - 1) & -kHugePage, end = (start + bytes) & -kHugePage;
  if (bytes >= 2 * kHugePage) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

}  // namespace pynorm::cpu
