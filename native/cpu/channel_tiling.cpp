#include "channel_tiling.h"

#include "caching.h"
#include "parameters.h"

namespace pynorm::cpu {
namespace {

// Rows of fewer lanes than this are taken several at a time, as one long row.
constexpr int64_t kNarrowRow = 64, kMostFolded = 64;

int64_t rows_to_fold(const Tile& tile) {
  if (tile.width >= kNarrowRow || tile.x.row_stride != tile.width * size_of(tile.x.dtype)) return 1;
  int64_t fold = 1;
  while (tile.rows % (2 * fold) == 0 && tile.rows >= 32 * fold &&
         2 * fold * tile.width <= kMaxStatistics &&
         (fold * tile.width < kNarrowRow || fold * tile.width % 32 != 0)) {
    fold *= 2;
  }
  return fold;
}

void look_ahead(Tile& tile, bool inputs_too) {
  tile.out.ahead = write_lookahead(tile);
  if (inputs_too) look_ahead_in_inputs(tile);
}

// Runs a step across a tile whose statistics each own `inner` neighbouring columns. The kernel
// sees every column of every folded row as a statistic of its own.
void run_on_lanes(Step step, Tile tile, int64_t inner, bool from_memory) {
  const int64_t fold = rows_to_fold(tile), width = tile.width, channels = width / inner;
  tile.rows /= fold;
  tile.width *= fold;
  for (Operand* operand : {&tile.x, &tile.dy, &tile.out}) operand->row_stride *= fold;
  look_ahead(tile, from_memory);
  if (fold == 1 && inner == 1) return run(step, tile);

  alignas(kCacheLine) double lanes[std::size(kStatisticInputs)][kMaxStatistics];
  auto* unused = lanes;
  for (auto member : kStatisticInputs) {
    if (!(tile.*member)) continue;
    double* values = *unused++;
    repeat_each(tile.*member, channels, inner, values);
    for (int64_t row = 1; row < fold; ++row) std::copy_n(values, width, values + row * width);
    tile.*member = values;
  }
  if (!tile.first) return run(step, tile);

  // A reduction has no gain, m1 or m2, which leaves room for its results.
  PartialSums result{tile.first, tile.second, 0};
  tile.first = unused[0];
  tile.second = unused[1];
  run(step, tile);
  PartialSums row{tile.first, tile.second, static_cast<double>(tile.rows)};
  for (int64_t half = fold / 2; half > 0; half /= 2) {
    absorb(step, row, {row.first + half * width, row.second + half * width, row.count},
           half * width);
  }
  std::fill_n(result.first, channels, 0.0);
  std::fill_n(result.second, channels, 0.0);
  for (int64_t i = 0; i < inner; ++i) {
    absorb(step, result, {row.first + i, row.second + i, row.count}, channels, inner);
  }
}

}  // namespace

ChannelUnits::ChannelUnits(const ChannelProblem& problem, bool reduces) : shape_(problem.shape) {
  const int64_t run = shape_.group_size() * shape_.inner * size_of(problem.x.dtype);
  // Channels first, a unit is one run that may span samples. Otherwise it is as narrow as can be
  // while it repays a kernel call and each of its runs in memory is still about a page.
  int64_t most = std::max(4 * kKiB, 64 * kKiB / std::max<int64_t>(shape_.outer, 1)) / run;
  // With nothing to reduce it is wide, and threads share its parts in memory order. The operators
  // before and after do the same, so each thread finds its values in its own cache.
  if (!reduces && shape_.outer > 1) most = 4096;
  groups_ = Split::to_share(shape_.groups * (shape_.outer == 1 ? shape_.samples : 1), most, 16);
  count = groups_.pieces * (shape_.outer == 1 ? 1 : shape_.samples);
  most_groups = groups_.length;
  most_channels = most_groups * shape_.group_size();
  unit_bytes = most_groups * run * shape_.outer;
  bytes = shape_.samples * shape_.groups * run * shape_.outer;
}

ChannelUnits::Unit ChannelUnits::operator[](int64_t unit) const {
  const int64_t sample = unit < groups_.pieces ? 0 : unit / groups_.pieces;
  const Span within = groups_[unit - sample * groups_.pieces];
  const int64_t size = shape_.group_size(), first = sample * shape_.groups + within.begin;
  return {{first, within.count},
          {first * size, within.count * size},
          (sample * shape_.outer * shape_.channels + within.begin * size) * shape_.inner};
}

BoxGrid::BoxGrid(int64_t outer, int64_t channels, int64_t inner, int64_t outer_stride, DType dtype,
                 int64_t least_parts) {
  if (outer_stride == inner && outer > 0) inner *= outer, outer = 1;  // a lone channel is one run
  outer_ = outer;
  outer_stride_ = outer_stride;
  // Across fills every lane, and pays for it per column, so it needs rows enough.
  across_ = inner == 1 || (inner < 128 && outer >= 4 * inner);

  const int64_t size = size_of(dtype), values = outer * channels * inner;
  int64_t box = std::max(std::clamp(values / 8, 64 * kKiB / size, 256 * kKiB / size), values / 256);
  box = std::max<int64_t>(std::min(box, ceil_div(values, least_parts)), kMaxStatistics);
  inners_ = Split::into(inner, box, 64);
  channels_ = Split::into(
      channels, across_ ? kMaxStatistics / inner : std::min(box / inners_.length, kMaxStatistics),
      16);
  // A channel's 16 bytes of sums in a slab stand for 512 bytes of x or more.
  const int64_t rows =
      std::max(box / (channels_.length * inners_.length), ceil_div(512 / size, inners_.length));
  // Boxes that fold have a multiple of kMostFolded rows. The rest get one of their own.
  const bool folds = across_ && outer_stride < kNarrowRow;
  outers_ = folds ? Split::into(outer / kMostFolded * kMostFolded, std::max(rows, kMostFolded),
                                kMostFolded)
                  : Split::into(outer, rows, across_ ? 32 : 1);
  slabs_ = (outers_.pieces + (outers_.total < outer)) * inners_.pieces;
}

Span BoxGrid::outer_span(int64_t slab) const {
  const int64_t piece = inners_.pieces == 1 ? slab : slab / inners_.pieces;
  return piece < outers_.pieces ? outers_[piece] : Span{outers_.total, outer_ - outers_.total};
}

Span BoxGrid::inner_span(int64_t slab) const {
  return inners_[inners_.pieces == 1 ? 0 : slab % inners_.pieces];
}

PartialSums BoxGrid::slab_sums(double* sums, int64_t slab) const {
  double* first = sums + 2 * slab * channels_.total;
  return {first, first + channels_.total,
          static_cast<double>(outer_span(slab).count * inner_span(slab).count)};
}

void BoxGrid::run_box(Step step, Tile tile, int64_t part, int64_t channels, bool from_memory,
                      double* sums) const {
  const int64_t slab = channels_.pieces == 1 ? part : part / channels_.pieces;
  const int64_t first = (part - slab * channels_.pieces) * channels_.length;
  const int64_t count = std::min(channels_.length, channels - first);
  if (count <= 0) return;  // the last unit may have fewer channels
  const Span outer = outer_span(slab), inner = inner_span(slab);

  tile.across = across_;
  tile.depth = across_ ? 1 : outer.count;
  tile.rows = across_ ? outer.count : count;
  tile.width = across_ ? count * inner.count : inner.count;
  for (Operand* operand : {&tile.x, &tile.dy, &tile.out}) {
    if (!operand->data) continue;
    const int64_t size = size_of(operand->dtype);
    operand->data += (outer.begin * outer_stride_ + first * inners_.total + inner.begin) * size;
    operand->depth_stride = tile.depth > 1 ? outer_stride_ * size : 0;
    operand->row_stride = (across_ ? outer_stride_ : inners_.total) * size;
  }
  for (auto member : kStatisticInputs) {
    if (tile.*member) tile.*member += first;
  }
  if (sums) {
    const PartialSums results = slab_sums(sums, slab);
    tile.first = results.first + first;
    tile.second = results.second + first;
  }
  if (across_) return run_on_lanes(step, tile, inner.count, from_memory);
  look_ahead(tile, from_memory);
  run(step, tile);
}

PartialSums BoxGrid::merged(Step step, double* sums, int64_t channels) const {
  PartialSums total = slab_sums(sums, 0);
  if (slabs_ == 0) std::fill_n(sums, sums_size(), 0.0);
  for (int64_t slab = 1; slab < slabs_; ++slab)
    absorb(step, total, slab_sums(sums, slab), channels);
  return total;
}

void read_channels(Vector parameter, int64_t sharing, double if_absent, const ChannelShape& shape,
                   Span channels, double* to) {
  if (!parameter.data) return static_cast<void>(std::fill_n(to, channels.count, if_absent));
  int64_t first = channels.begin % shape.channels;
  for (int64_t done = 0; done < channels.count; first = 0) {
    const int64_t count = std::min(channels.count - done, shape.channels - first);
    if (sharing == 1) {
      read_doubles(parameter, {first, count}, to + done);
    } else {
      read_doubles(parameter, {first / sharing, count / sharing}, to + done);
      repeat_each(to + done, count / sharing, sharing, to + done);
    }
    done += count;
  }
}

void repeat_each(const double* from, int64_t count, int64_t times, double* to) {
  if (times == 1) return static_cast<void>(from == to || std::copy_n(from, count, to));
  // From the end, so that `to` may be `from`.
  for (int64_t i = count - 1; i >= 0; --i) std::fill_n(to + i * times, times, double{from[i]});
}

}  // namespace pynorm::cpu
