#include "channel_tiling.h"

#include "cpu/runtime/caching.h"
#include "cpu/runtime/parameters.h"

namespace pynorm::cpu {
namespace {

// Rows of fewer than kNarrowRow values are folded: several are taken as one long row. Folding aims
// at a width that is a multiple of kFoldedLanes, and leaves at least kLeastFoldedRows rows.
constexpr int64_t kNarrowRow = 64, kMostFolded = 64, kFoldedLanes = 32, kLeastFoldedRows = 16;

constexpr int64_t kRunBytes = 4 * kKiB;     // the shortest contiguous run that a unit should have
constexpr int64_t kGroupsInOnePass = 4096;  // per unit, when there is nothing to reduce
constexpr int64_t kNearChannels = 2048;     // so many channels' statistics fit in a core's cache

// A tile is an eighth of its unit, but large enough to amortize a call and small enough for a
// core's cache. Tiles grow beyond that to keep their number within kMostTiles, which bounds the
// memory for partial sums.
constexpr int64_t kUsualTiles = 8, kMostTiles = 256;
constexpr int64_t kSmallTileBytes = 64 * kKiB, kLargeTileBytes = 256 * kKiB;
// The fewest bytes of x that a tile has per channel, whose partial sums take 16 bytes.
constexpr int64_t kBytesPerSum = 512;

// The `across` kernels fill every lane, but have a fixed cost per column. So they are chosen only
// for short runs and enough rows.
constexpr int64_t kLongestRunAcross = 128, kRowsPerColumnAcross = 4;

// Pieces are multiples of these, so that vectors and the rows in flight come out whole.
constexpr int64_t kChannelGrain = 16, kInnerGrain = 64, kRowGrain = 32;

int64_t rows_to_fold(const Tile& tile) {
  if (tile.width >= kNarrowRow || tile.x.row_stride != tile.width * size_of(tile.x.dtype)) return 1;
  int64_t fold = 1;
  while (tile.rows % (2 * fold) == 0 && tile.rows >= 2 * fold * kLeastFoldedRows &&
         2 * fold * tile.width <= kMaxStatistics &&
         (fold * tile.width < kNarrowRow || fold * tile.width % kFoldedLanes != 0)) {
    fold *= 2;
  }
  return fold;
}

void look_ahead(Operation operation, Tile& tile, bool inputs_too) {
  look_ahead_in_output(tile, tile.y), look_ahead_in_output(tile, tile.dx);
  if (inputs_too) look_ahead_in_inputs(operation, tile);
}

// Runs an operation across a tile whose statistics each own `inner` neighbouring columns. The
// kernel sees every column of every folded row as a statistic of its own.
void run_on_lanes(Operation operation, Tile& tile, int64_t inner, bool from_memory) {
  const int64_t fold = rows_to_fold(tile), width = tile.width, channels = width / inner;
  tile.rows /= fold;
  tile.width *= fold;
  tile.for_each_operand([&](Operand& operand) { operand.row_stride *= fold; });
  look_ahead(operation, tile, from_memory);
  if (fold == 1 && inner == 1) return run(operation, tile);

  static_assert(std::extent_v<decltype(KernelMemory::per_lane)> == std::size(kStatisticInputs));
  auto* unused = tile.memory->per_lane;
  for (auto member : kStatisticInputs) {
    if (!(tile.*member)) continue;
    double* values = *unused++;
    repeat_each(tile.*member, channels, inner, values);
    for (int64_t row = 1; row < fold; ++row) std::copy_n(values, width, values + row * width);
    tile.*member = values;
  }
  if (!tile.first) return run(operation, tile);

  // A reduction has no sum_g or sum_gx, which leaves room for its results.
  PartialSums result{tile.first, tile.second, 0};
  tile.first = unused[0];
  tile.second = unused[1];
  run(operation, tile);
  PartialSums row{tile.first, tile.second, static_cast<double>(tile.rows)};
  for (int64_t half = fold / 2; half > 0; half /= 2) {
    absorb(operation, row, {row.first + half * width, row.second + half * width, row.count},
           half * width);
  }
  std::fill_n(result.first, channels, 0.0);
  std::fill_n(result.second, channels, 0.0);
  for (int64_t i = 0; i < inner; ++i) {
    absorb(operation, result, {row.first + i, row.second + i, row.count}, channels, inner);
  }
}

}  // namespace

ChannelUnits::ChannelUnits(const ChannelProblem& problem, bool reduces) : shape_(problem.shape) {
  const int64_t run = shape_.group_size() * shape_.inner * size_of(problem.x.dtype);
  bytes = shape_.samples * shape_.groups * run * shape_.outer;
  // Channels first, a unit is one run that may span samples. Otherwise it has as few channels as
  // possible.
  int64_t most = std::max(kRunBytes, bytes_per_unit(bytes, kUnitsForAnyTeam) /
                                         std::max<int64_t>(shape_.outer, 1)) /
                 run;
  most = std::min(most, (shape_.outer == 1 ? kMaxStatistics : kNearChannels) / shape_.group_size());
  // With nothing to reduce, a unit is wide and threads share its parts in memory order. The
  // operators before and after this one split their work that way too, so each thread finds its
  // values in its own cache.
  if (!reduces && shape_.outer > 1) most = kGroupsInOnePass;
  groups_ = Split::to_share(shape_.groups * (shape_.outer == 1 ? shape_.samples : 1), most,
                            kChannelGrain);
  count = groups_.pieces * (shape_.outer == 1 ? 1 : shape_.samples);
  most_groups = groups_.length;
  most_channels = most_groups * shape_.group_size();
  unit_bytes = most_groups * run * shape_.outer;
  effort = bytes * cost_of(problem.pipeline.stages);
}

ChannelUnits::Unit ChannelUnits::operator[](int64_t unit) const {
  const int64_t sample = unit < groups_.pieces ? 0 : unit / groups_.pieces;
  const Span within = groups_[unit - sample * groups_.pieces];
  const int64_t size = shape_.group_size(), first = sample * shape_.groups + within.begin;
  return {{first, within.count},
          {first * size, within.count * size},
          (sample * shape_.outer * shape_.channels + within.begin * size) * shape_.inner};
}

ChannelUnits::Unit ChannelUnits::part_of(const Unit& unit, Span groups) const {
  const int64_t size = shape_.group_size();
  return {{unit.groups.begin + groups.begin, groups.count},
          {unit.channels.begin + groups.begin * size, groups.count * size},
          unit.offset + groups.begin * size * shape_.inner};
}

TileGrid::TileGrid(int64_t outer, int64_t channels, int64_t inner, int64_t outer_stride,
                   DType dtype, int64_t least_parts) {
  if (outer_stride == inner && outer > 0) inner *= outer, outer = 1;  // a lone channel is one run
  outer_ = outer;
  outer_stride_ = outer_stride;
  across_ = inner == 1 || (inner < kLongestRunAcross && outer >= kRowsPerColumnAcross * inner);

  const int64_t size = size_of(dtype), values = outer * channels * inner;
  int64_t per_tile =
      std::clamp(values / kUsualTiles, kSmallTileBytes / size, kLargeTileBytes / size);
  per_tile = std::min(std::max(per_tile, values / kMostTiles), ceil_div(values, least_parts));
  per_tile = std::max(per_tile, kMaxStatistics);
  inners_ = Split::into(inner, per_tile, kInnerGrain);
  const int64_t most_channels =
      across_ ? kMaxStatistics / inner : std::min(per_tile / inners_.length, kMaxStatistics);
  channels_ = Split::into(channels, most_channels, kChannelGrain);
  const int64_t rows = std::max(per_tile / (channels_.length * inners_.length),
                                ceil_div(kBytesPerSum / size, inners_.length));
  // Tiles that fold have a multiple of kMostFolded rows. The remaining rows get a tile of their
  // own.
  const bool folds = across_ && outer_stride < kNarrowRow;
  outers_ = folds ? Split::into(outer / kMostFolded * kMostFolded, std::max(rows, kMostFolded),
                                kMostFolded)
                  : Split::into(outer, rows, across_ ? kRowGrain : 1);
  segments_ = (outers_.pieces + (outers_.total < outer)) * inners_.pieces;
}

Span TileGrid::outer_span(int64_t segment) const {
  const int64_t piece = inners_.pieces == 1 ? segment : segment / inners_.pieces;
  return piece < outers_.pieces ? outers_[piece] : Span{outers_.total, outer_ - outers_.total};
}

Span TileGrid::inner_span(int64_t segment) const {
  return inners_[inners_.pieces == 1 ? 0 : segment % inners_.pieces];
}

PartialSums TileGrid::segment_sums(double* sums, int64_t segment) const {
  double* first = sums + 2 * segment * channels_.total;
  return {first, first + channels_.total,
          static_cast<double>(outer_span(segment).count * inner_span(segment).count)};
}

void TileGrid::run_tile(Operation operation, Tile tile, int64_t part, int64_t channels,
                        bool from_memory, double* sums) const {
  const int64_t segment = channels_.pieces == 1 ? part : part / channels_.pieces;
  const int64_t first = (part - segment * channels_.pieces) * channels_.length;
  const int64_t count = std::min(channels_.length, channels - first);
  if (count <= 0) return;  // the last unit may have fewer channels
  const Span outer = outer_span(segment), inner = inner_span(segment);

  tile.across = across_;
  tile.depth = across_ ? 1 : outer.count;
  tile.rows = across_ ? outer.count : count;
  tile.width = across_ ? count * inner.count : inner.count;
  tile.for_each_operand([&](Operand& operand) {
    const int64_t size = size_of(operand.dtype);
    operand.data += (outer.begin * outer_stride_ + first * inners_.total + inner.begin) * size;
    operand.depth_stride = tile.depth > 1 ? outer_stride_ * size : 0;
    operand.row_stride = (across_ ? outer_stride_ : inners_.total) * size;
  });
  for (auto member : kStatisticInputs) {
    if (tile.*member) tile.*member += first;
  }
  if (sums) {
    const PartialSums results = segment_sums(sums, segment);
    tile.first = results.first + first;
    tile.second = results.second + first;
  }
  if (across_) return run_on_lanes(operation, tile, inner.count, from_memory);
  look_ahead(operation, tile, from_memory);
  run(operation, tile);
}

PartialSums TileGrid::merged(Operation operation, double* sums, int64_t channels) const {
  PartialSums total = segment_sums(sums, 0);
  if (segments_ == 0) std::fill_n(sums, sums_size(), 0.0);
  for (int64_t segment = 1; segment < segments_; ++segment)
    absorb(operation, total, segment_sums(sums, segment), channels);
  return total;
}

void read_channels(Parameter parameter, int64_t sharing, double if_absent,
                   const ChannelShape& shape, Span channels, double* to) {
  if (!parameter.data) return static_cast<void>(std::fill_n(to, channels.count, if_absent));
  int64_t sample = channels.begin / shape.channels, first = channels.begin % shape.channels;
  for (int64_t done = 0; done < channels.count; first = 0, ++sample) {
    const int64_t count = std::min(channels.count - done, shape.channels - first);
    read_doubles(parameter, {sample * parameter.stride + first / sharing, count / sharing},
                 to + done);
    repeat_each(to + done, count / sharing, sharing, to + done);
    done += count;
  }
}

void repeat_each(const double* from, int64_t count, int64_t times, double* to) {
  if (times == 1) return static_cast<void>(from == to || std::copy_n(from, count, to));
  // From the end, so that `to` may be `from`.
  for (int64_t i = count - 1; i >= 0; --i) std::fill_n(to + i * times, times, double{from[i]});
}

}  // namespace pynorm::cpu
