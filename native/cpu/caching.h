// How the kernels treat the caches.
#pragma once

#include "tile.h"

namespace pynorm::cpu {

// Whether to write past the cache: when `arrays` of this size would not stay in it anyway, this
// spares reading each line of the output before it is overwritten.
bool should_stream(int64_t bytes, int arrays);

// How far ahead to prefetch in an operand that comes from memory as the tile is walked.
int64_t lookahead(const Tile& tile, const Operand& operand);

// A unit this small is prefetched whole while the one before it is written.
constexpr int64_t kPrefetchedUnitBytes = 512 * 1024;

}  // namespace pynorm::cpu
