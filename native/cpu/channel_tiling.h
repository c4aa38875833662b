// Cuts a channel norm into units of whole groups, and each unit into boxes.
#pragma once

#include "partial_sums.h"
#include "split.h"

namespace pynorm::cpu {

class ChannelUnits {
 public:
  struct Unit {
    Span groups, channels;  // counted through all samples
    int64_t offset;         // of its first element
  };

  // Without `reduces` there is one pass, and nothing to keep in cache for a second.
  ChannelUnits(const ChannelProblem& problem, bool reduces);
  Unit operator[](int64_t unit) const;

  int64_t count, most_groups, most_channels, unit_bytes, bytes;

 private:
  ChannelShape shape_;
  Split groups_;
};

// One unit as outer x channels x inner values, in boxes. Each box is one part of the schedule. The
// boxes that differ only in their channels make up a slab, which has one set of partial sums.
class BoxGrid {
 public:
  // Sums are the same whenever `least_parts` is.
  BoxGrid(int64_t outer, int64_t channels, int64_t inner, int64_t outer_stride, DType dtype,
          int64_t least_parts = 1);

  int64_t parts() const { return slabs_ * channels_.pieces; }
  int64_t sums_size() const { return std::max<int64_t>(slabs_, 1) * 2 * channels_.total; }

  // Runs a step on one box of a unit that has `channels`. The operands and statistics of `tile`
  // are those of the whole unit. A reduction puts its results in `sums`. With `from_memory`, the
  // prefetch distances are replaced by ones within the box.
  void run_box(Step step, Tile tile, int64_t part, int64_t channels, bool from_memory,
               double* sums = nullptr) const;

  // Merges the slabs into the first.
  PartialSums merged(Step step, double* sums, int64_t channels) const;

 private:
  Span outer_span(int64_t slab) const;
  Span inner_span(int64_t slab) const;
  PartialSums slab_sums(double* sums, int64_t slab) const;

  bool across_;
  int64_t outer_, outer_stride_, slabs_;
  Split outers_, channels_, inners_;
};

// A channel norm's weight or bias for each of `channels`, which are counted through all samples.
void read_channels(Vector parameter, int64_t sharing, double if_absent, const ChannelShape& shape,
                   Span channels, double* to);

// Repeats each of `count` values `times` times.
void repeat_each(const double* from, int64_t count, int64_t times, double* to);

constexpr Form form_of(Activation activation) {
  return activation == Activation::relu   ? Form::channel_relu
         : activation == Activation::silu ? Form::channel_silu
                                          : Form::channel;
}

}  // namespace pynorm::cpu
