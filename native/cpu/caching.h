// How the kernels treat the caches.
#pragma once

#include "split.h"
#include "tile.h"

namespace pynorm::cpu {

// Whether to write past the cache. When `arrays` of this size would not stay in it anyway, that
// spares reading each line of the output before it is overwritten. The last level's reported size
// is no guide, as other cores and tenants share it.
inline bool should_stream(int64_t bytes, int arrays) {
  return bytes * arrays > 8 * kMiB && bytes * arrays > get_num_threads() * 2 * kMiB;
}

// A unit this small is prefetched whole, while the one before it is written.
constexpr int64_t kPrefetchedUnitBytes = 512 * kKiB;

// How far ahead to prefetch in a larger one, which comes from memory as its tiles are walked.
inline int64_t lookahead(const Tile& tile, const Operand& operand) {
  if (tile.across) return kRowsInFlight * operand.row_stride;
  return tile.depth > 1 ? operand.depth_stride : 2 * kKiB;
}

}  // namespace pynorm::cpu
