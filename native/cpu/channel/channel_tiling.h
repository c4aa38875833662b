// Cuts a channel norm into units of whole groups, and each unit into tiles.
#pragma once

#include "cpu/runtime/partial_sums.h"
#include "cpu/runtime/split.h"

namespace pynorm::cpu {

// The stages that the drivers handle. They leave the others to the kernels.
constexpr Stages kChannelDriverStages = kAffine | Stages::broadcast | Stages::parameter_sets |
                                        Stages::cast | Stages::exchange | Stages::uncentred_groups;
constexpr Stages kChannelStages =
    kChannelDriverStages | Stages::skip | kActivations | Stages::frozen;

inline Pipeline pipeline_for_tiles(const ChannelProblem& problem) {
  Pipeline pipeline = problem.pipeline;
  pipeline.stages = without(pipeline.stages, kChannelDriverStages);
  return pipeline;
}

class ChannelUnits {
 public:
  struct Unit {
    Span groups, channels;  // counted through all samples
    int64_t offset;         // of its first element
  };

  // Without `reduces` there is one pass, and nothing to keep in cache for a second.
  ChannelUnits(const ChannelProblem& problem, bool reduces);
  Unit operator[](int64_t unit) const;
  Unit part_of(const Unit& unit, Span groups) const;

  int64_t count, most_groups, most_channels, unit_bytes, bytes, effort;

 private:
  ChannelShape shape_;
  Split groups_;
};

// One unit as outer x channels x inner values, in tiles. Each tile is one part of the schedule. The
// tiles that differ only in their channels make up a segment, which has one set of partial sums.
class TileGrid {
 public:
  // The order of the sums depends on `least_parts`, and not on the number of threads.
  TileGrid(int64_t outer, int64_t channels, int64_t inner, int64_t outer_stride, DType dtype,
           int64_t least_parts = 1);

  int64_t parts() const { return segments_ * channels_.pieces; }
  int64_t sums_size() const { return std::max<int64_t>(segments_, 1) * 2 * channels_.total; }

  // Runs an operation on one tile of a unit that has `channels`. The operands and statistics of
  // `tile` are those of the whole unit. A reduction puts its results in `sums`. With `from_memory`,
  // the prefetch distances are replaced by ones within the tile.
  void run_tile(Operation operation, Tile tile, int64_t part, int64_t channels, bool from_memory,
                double* sums = nullptr) const;

  // Whether a channel's values are one row of one tile.
  bool has_whole_rows() const { return !across_ && outer_ == 1 && segments_ == 1; }

  // Merges the segments into the first.
  PartialSums merged(Operation operation, double* sums, int64_t channels) const;
  PartialSums total_in(double* merged) const { return segment_sums(merged, 0); }

 private:
  Span outer_span(int64_t segment) const;
  Span inner_span(int64_t segment) const;
  PartialSums segment_sums(double* sums, int64_t segment) const;

  bool across_;
  int64_t outer_, outer_stride_, segments_;
  Split outers_, channels_, inners_;
};

// A channel norm's weight or bias for each of `channels`, which are counted through all samples.
void read_channels(Parameter parameter, int64_t sharing, double if_absent,
                   const ChannelShape& shape, Span channels, double* to);

// Repeats each of `count` values `times` times.
void repeat_each(const double* from, int64_t count, int64_t times, double* to);

}  // namespace pynorm::cpu
