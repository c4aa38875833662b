// How the passes of one call treat the caches.
#pragma once

#include "split.h"
#include "tile.h"

namespace pynorm::cpu {

// How much of the last-level cache a call may count on.
int64_t usable_cache_bytes();

// Whether the hardware's own prefetchers hide that cache's latency.
bool last_cache_is_near();

// How many bytes a unit should read: enough to amortize its kernel calls, while leaving
// `least_units` units if possible.
inline int64_t bytes_per_unit(int64_t bytes, int64_t least_units) {
  return std::clamp(bytes / least_units, 64 * kKiB, 256 * kKiB);
}
// Where units decide the order of sums, their number must not depend on the number of threads.
constexpr int64_t kUnitsForAnyTeam = 16;

struct Caching {
  // `bytes` counts every full-size array, and `unit_bytes` what is read of them for one unit.
  Caching(int64_t bytes, int64_t unit_bytes, bool by_unit)
      : is_large(bytes > usable_cache_bytes() && bytes > get_num_threads() * 2 * kMiB),
        is_near(bytes <= usable_cache_bytes() / 2 && last_cache_is_near()),
        holds_unit(by_unit && unit_bytes <= 512 * kKiB),
        prefetches_units(is_large && holds_unit) {}

  // The arrays come from memory. Results are written with streaming stores, which saves reading
  // each of their lines before it is overwritten.
  bool is_large;
  // The arrays fit in a last-level cache whose latency the hardware prefetchers hide.
  bool is_near;
  // The passes after the first find a unit in the core's own cache.
  bool holds_unit;
  // The last pass prefetches the next unit. That pays off only if the arrays come from memory.
  bool prefetches_units;
};

// A result that is read before it is written is in cache already, and gains nothing by streaming.
inline Output output(const Tile& tile, const Operand& to, const Caching& caching,
                     bool accumulate = false) {
  return {to, to.data && caching.is_large && !accumulate && !tile.is_input(to.data), accumulate};
}

constexpr int64_t kLookahead = 4 * kKiB;

// The hardware prefetcher keeps up on long runs from a near cache. Software prefetches would only
// slow those down.
inline bool hardware_keeps_up(const Tile& tile, const Operand& operand, bool sums_columns) {
  const int64_t row_bytes = tile.width * size_of(operand.dtype);
  const bool is_one_run = operand.row_stride == row_bytes && !sums_columns;
  return tile.is_near && (is_one_run ? tile.rows : 1) * row_bytes >= kLookahead;
}

// How far ahead to prefetch an operand that is not in cache when its tile is walked.
inline int64_t lookahead(const Tile& tile, const Operand& operand, bool sums = false) {
  if (hardware_keeps_up(tile, operand, sums && tile.across)) return 0;
  const int64_t row_bytes = tile.width * size_of(operand.dtype);
  if (tile.across) {
    return std::max(sums ? kRowsInFlight : 1, kLookahead / row_bytes) * operand.row_stride;
  }
  if (tile.depth > 1) return operand.depth_stride;
  // What lies between rows, such as other heads, is not for this tile.
  if (operand.row_stride == row_bytes || row_bytes > kLookahead) return kLookahead;
  return kLookahead / row_bytes * operand.row_stride;
}

inline void look_ahead_in_inputs(Operation operation, Tile& tile) {
  const bool sums = operation == kMoments || operation == kGradientSums;
  for (Operand* input : tile.inputs()) {
    if (input->data) input->ahead = lookahead(tile, *input, sums);
  }
}

inline void look_ahead_in_output(const Tile& tile, Output& out) {
  if (out.data && !out.streaming) out.ahead = lookahead(tile, out);
}

// Cuts a tile into batches that amortize their calls and fit the L1 cache. Each batch prefetches
// the next. Wide rows with a weight do not fit anyway, so eight of them share each strip of the
// weight.
inline void plan_batches(Tile& tile) {
  const int64_t group_bytes = tile.group * tile.width * size_of(tile.x.dtype);
  int64_t groups = tile.weight.data && tile.width > kWideRow ? 8 : 1;
  while (2 * groups * group_bytes <= 16 * kKiB) groups *= 2;
  tile.batch = groups * tile.group;
  tile.for_each_operand([&](Operand& operand) {
    if (!hardware_keeps_up(tile, operand, false)) operand.ahead = tile.batch * operand.row_stride;
  });
}

}  // namespace pynorm::cpu
