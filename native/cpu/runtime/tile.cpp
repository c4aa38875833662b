#include "tile.h"

#include <bitset>

namespace pynorm::cpu {
namespace {

bool is_plain(Operation operation, Tile& tile) {
  bool alike = true;
  tile.for_each_operand([&](const Operand& operand) { alike &= operand.dtype == tile.x.dtype; });
  const bool writes_plainly = operation != kInputGradient || (tile.dx.data && !tile.dx.accumulate);
  return alike && writes_plainly && is_within(tile.pipeline.stages, plain_stage(tile.form));
}

Kernel choose(Operation operation, Tile& tile) {
  const OperationKernels& choices = *kernels().operations[operation];
  const DType dtype = tile.x.dtype;
  tile.prefetches = false;
  tile.for_each_operand([&](const Operand& operand) { tile.prefetches |= operand.ahead != 0; });
  if (is_plain(operation, tile)) {
    const bool is_bare = tile.pipeline.stages == Stages::none;
    return (is_bare ? choices.bare : choices.staged).by_dtype[static_cast<int>(dtype)];
  }
  // The sum must be rounded only once, so it is computed in float64 if any array is float64.
  const bool adds_doubles = operation == kAdd && (tile.residual.dtype == DType::float64 ||
                                                  tile.total.dtype == DType::float64);
  return dtype == DType::float64 || adds_doubles ? choices.wide : choices.fused;
}

// The tile of statistics `begin` to `end`. If `across`, they must all lie at one depth.
Tile slice(Tile tile, int64_t begin, int64_t end) {
  tile.for_each_operand([&](Operand& operand) {
    operand.data += tile.across ? begin / tile.width * operand.depth_stride +
                                      begin % tile.width * size_of(operand.dtype)
                                : begin * operand.row_stride;
  });
  for (auto member : kStatisticInputs) {
    if (tile.*member) tile.*member += begin;
  }
  if (tile.first) tile.first += begin, tile.second += begin;
  if (tile.across) tile.depth = 1;
  tile.earlier_rows += begin;
  (tile.across ? tile.width : tile.rows) = end - begin;
  return tile;
}

}  // namespace

void run(Operation operation, Tile& tile) {
  if (choose(operation, tile)(tile, tile.memory->too_wide) == tile.statistics()) return;

  std::bitset<kMaxStatistics> too_wide;  // a copy, since the calls below mark their own
  for (int64_t i = 0; i < tile.statistics(); ++i) too_wide[i] = tile.memory->too_wide[i] != 0;

  // Only the statistics that are out of range run in float64, so their neighbours' bits do not
  // change.
  for (int64_t begin = 0, end = 0; begin < tile.statistics(); begin = end) {
    const int64_t stop = tile.across ? (begin / tile.width + 1) * tile.width : tile.rows;
    while (end < stop && too_wide[end] == too_wide[begin]) ++end;
    Tile some = slice(tile, begin, end);
    if (too_wide[begin]) {
      kernels().operations[operation]->wide(some, nullptr);
    } else {
      run(operation, some);
    }
  }
}

int64_t run_in_batches(Operation operation, Tile& tile) {
  return is_plain(operation, tile) ? choose(operation, tile)(tile, tile.memory->too_wide) : 0;
}

}  // namespace pynorm::cpu
