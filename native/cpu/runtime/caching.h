// How the passes of one call treat the caches.
#pragma once

#include "split.h"
#include "tile.h"

namespace pynorm::cpu {

// How much of the last-level cache a call may count on.
int64_t usable_cache_bytes();

// Whether the hardware's own prefetchers hide that cache's latency.
bool last_cache_is_near();

// What a unit should read: enough to repay the calls of its kernels, if that leaves `least_units`.
inline int64_t bytes_per_unit(int64_t bytes, int64_t least_units) {
  return std::clamp(bytes / least_units, 64 * kKiB, 256 * kKiB);
}
// Where units decide the order of sums, their number cannot follow the threads.
constexpr int64_t kUnitsForAnyTeam = 16;

struct Caching {
  // `bytes` counts every full-size array, and `unit_bytes` what is read of them for one unit.
  Caching(int64_t bytes, int64_t unit_bytes, bool by_unit)
      : is_large(bytes > usable_cache_bytes() && bytes > get_num_threads() * 2 * kMiB),
        holds_unit(by_unit && unit_bytes <= 512 * kKiB),
        prefetches_units(is_large && holds_unit) {}

  // The arrays come from memory. Results are written past the cache, which saves reading each of
  // their lines before it is overwritten.
  bool is_large;
  // The passes after the first find a unit in the core's own cache.
  bool holds_unit;
  // The last pass brings in the next unit. That costs more than it gains from a nearer cache.
  bool prefetches_units;
};

// A result that is read before it is written is in cache already, and gains nothing by streaming.
inline Output output(const Tile& tile, const Operand& to, const Caching& caching,
                     bool accumulate = false) {
  return {to, to.data && caching.is_large && !accumulate && !tile.is_input(to.data), accumulate};
}

constexpr int64_t kLookahead = 4 * kKiB;

// It does on long runs from a near cache, where our prefetches would only be in its way.
inline bool hardware_keeps_up(const Tile& tile, const Operand& operand) {
  const int64_t row_bytes = tile.width * size_of(operand.dtype);
  const int64_t run_bytes = operand.row_stride == row_bytes ? tile.rows * row_bytes : row_bytes;
  const bool reads_in_order =
      !tile.across || (operand.row_stride == row_bytes && row_bytes <= kKiB);
  return !tile.is_large && reads_in_order && run_bytes >= kLookahead && last_cache_is_near();
}

// How far ahead to prefetch an operand that comes in as its tile is walked.
inline int64_t lookahead(const Tile& tile, const Operand& operand) {
  if (hardware_keeps_up(tile, operand)) return 0;
  if (tile.across)
    return std::max(rows_in_flight(tile.width), kLookahead / (tile.width * 4)) * operand.row_stride;
  if (tile.depth > 1) return operand.depth_stride;
  // What lies between rows, such as other heads, is not for this tile.
  const int64_t row_bytes = tile.width * size_of(operand.dtype);
  if (operand.row_stride == row_bytes || row_bytes > kLookahead) return kLookahead;
  return kLookahead / row_bytes * operand.row_stride;
}

inline void look_ahead_in_inputs(Tile& tile) {
  for (Operand* input : tile.inputs()) {
    if (input->data) input->ahead = lookahead(tile, *input);
  }
}

// An output is always walked row by row.
inline void look_ahead_in_output(const Tile& tile, Output& out) {
  if (!out.data || out.streaming || hardware_keeps_up(tile, out)) return;
  out.ahead =
      tile.across ? ceil_div(kLookahead, tile.width * 4) * out.row_stride : lookahead(tile, out);
}

}  // namespace pynorm::cpu
