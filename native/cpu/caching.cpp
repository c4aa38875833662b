#include "caching.h"

#include <unistd.h>

#include "split.h"

namespace pynorm::cpu {
namespace {

// Half the last level, which is shared, within what is usual for one core's share.
int64_t usable_cache_bytes() {
#ifdef _SC_LEVEL3_CACHE_SIZE
  const int64_t last_level = sysconf(_SC_LEVEL3_CACHE_SIZE);
  if (last_level > 0) return std::clamp(last_level / 2, 4 * kMiB, 32 * kMiB);
#endif
  return 16 * kMiB;
}

}  // namespace

bool should_stream(int64_t bytes, int arrays) {
  static const int64_t cache = usable_cache_bytes();
  return bytes * arrays > cache;
}

int64_t lookahead(const Tile& tile, const Operand& operand) {
  if (tile.across) return 32 * operand.row_stride;  // a reduction's next run of rows
  return tile.depth > 1 ? operand.depth_stride : 2 * kKiB;
}

}  // namespace pynorm::cpu
