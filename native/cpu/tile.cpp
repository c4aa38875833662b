#include "tile.h"

namespace pynorm::cpu {
namespace {

Kernel choose(Step step, const Tile& tile) {
  const StepKernels& choices = *kernels().steps[step];
  const DType dtype = tile.x.dtype;
  auto differs = [&](const Operand& operand) { return operand.data && operand.dtype != dtype; };
  if (!differs(tile.dy) && !differs(tile.addend)) return choices.uniform[static_cast<int>(dtype)];
  // A sum is rounded once, so a float64 residual is not narrowed first.
  const bool adds_doubles = step == kAdd && tile.addend.dtype == DType::float64;
  return dtype == DType::float64 || adds_doubles ? choices.wide : choices.mixed;
}

// Some neighbouring statistics, which across must lie at one depth.
Tile slice(Tile tile, int64_t begin, int64_t end) {
  for (Operand* operand : {&tile.x, &tile.dy, &tile.addend, &tile.out}) {
    if (!operand->data) continue;
    operand->data += tile.across ? begin / tile.width * operand->depth_stride +
                                       begin % tile.width * size_of(operand->dtype)
                                 : begin * operand->row_stride;
  }
  for (auto member : kStatisticInputs) {
    if (tile.*member) tile.*member += begin;
  }
  if (tile.first) tile.first += begin, tile.second += begin;
  if (tile.across) tile.depth = 1;
  (tile.across ? tile.width : tile.rows) = end - begin;
  return tile;
}

}  // namespace

void run(Step step, const Tile& tile) {
  alignas(kCacheLine) int64_t too_wide[kMaxStatistics];
  if (choose(step, tile)(tile, too_wide)) return;

  // Neighbours of a wide statistic keep the bits that they would have without it.
  for (int64_t begin = 0, end = 0; begin < tile.statistics(); begin = end) {
    const int64_t stop = tile.across ? (begin / tile.width + 1) * tile.width : tile.rows;
    while (end < stop && !too_wide[end] == !too_wide[begin]) ++end;
    if (too_wide[begin]) {
      kernels().steps[step]->wide(slice(tile, begin, end), nullptr);
    } else {
      run(step, slice(tile, begin, end));
    }
  }
}

}  // namespace pynorm::cpu
