// Cuts a feature norm into tiles: a unit of neighbouring statistics by a segment of the reduced
// axis, which is one part of the schedule.
#pragma once

#include "cpu/runtime/caching.h"
#include "cpu/runtime/parameters.h"
#include "cpu/runtime/partial_sums.h"
#include "cpu/runtime/schedule.h"
#include "narrow_columns.h"

namespace pynorm::cpu {

// The stages that the drivers handle. They leave the others to the kernels.
constexpr Stages kFeatureDriverStages = kAffine | Stages::broadcast | Stages::parameter_sets |
                                        Stages::parameters_per_statistic | Stages::clamp |
                                        Stages::cast | Stages::quantize | Stages::from_output;

class FeatureTiling {
 public:
  struct Unit {
    int64_t statistics() const { return outer.count * inner.count; }

    Span outer, inner;
    int64_t first_statistic;
  };

  // `dtype` is that of what is normalized.
  FeatureTiling(const FeatureProblem& problem, DType dtype, int64_t least_units,
                int64_t most_rows = kMaxStatistics)
      : per_statistic(problem.has(Stages::parameters_per_statistic)),
        problem_(problem),
        shape_(problem.shape) {
    require_stages(problem.pipeline.stages,
                   kFeatureDriverStages | fused_stages(per_statistic ? Form::channel : form()),
                   "the CPU's kernels");
    const int64_t size = size_of(dtype), statistic_bytes = shape_.reduced * size;
    bytes = shape_.outer * shape_.inner * statistic_bytes;
    if (shape_.rows) {  // large enough to amortize a kernel call, small enough to prefetch
      const int64_t rows = std::max(bytes_per_unit(bytes, least_units) / statistic_bytes,
                                    std::clamp<int64_t>(256 * kKiB / statistic_bytes, 1, 4));
      inners = Split::to_share(shape_.inner, std::min({rows, most_rows, kMaxStatistics}), 16);
      segments = Split::into(shape_.reduced, kMaxSegment, 64);
    } else if (NarrowColumns::suits(shape_)) {
      inners = Split::into(shape_.inner, shape_.inner);
      segments = Split::into(shape_.reduced, NarrowColumns::kMostValues / shape_.inner, 64);
    } else {  // a unit stays in cache, unless its rows would get too short to read well
      const int64_t columns = std::max(256 * kKiB / statistic_bytes, 4 * kKiB / size);
      inners = Split::into(shape_.inner, std::min(columns, kMaxStatistics), 32);
      const int64_t rows = std::max<int64_t>(512, 128 * kKiB / (inners.length * size));
      segments = Split::into(shape_.reduced, std::min(rows, kMaxSegment), 32);
    }
    // A few short columns would not amortize a kernel call, so a unit may span many outer indices.
    const int64_t values =
        NarrowColumns::suits(shape_) ? NarrowColumns::kMostValues : 32 * kKiB / size;
    const int64_t depth = std::min(values / shape_.reduced, kMaxStatistics) / shape_.inner;
    outers_ = Split::to_share(shape_.outer,
                              shape_.rows || problem.has(Stages::parameter_sets) ? 1 : depth, 1);
    units = outers_.pieces * inners.pieces;
    unit_statistics = outers_.length * inners.length;
    unit_bytes = unit_statistics * statistic_bytes;
    // A partial vector takes as long as a whole one, and each statistic's own work as long as two
    // vectors.
    const int64_t width = size * (shape_.rows ? shape_.reduced : shape_.inner);
    effort = bytes * cost_of(problem.pipeline.stages) * ceil_div(32, width) +
             64 * shape_.outer * shape_.inner;
  }

  // The part of a task's unit that batches have not finished.
  Unit unit(const Task& task) const {
    const int64_t piece = outers_.pieces == 1 ? 0 : task.unit / inners.pieces;
    const Span outer = outers_[piece],
               inner = inners[task.unit - piece * inners.pieces].from(task.done);
    return {outer, inner, outer.begin * shape_.inner + inner.begin};
  }

  // Batches need whole statistics in a tile's rows, and a plain kernel.
  bool takes_batches() const {
    return shape_.rows && segments.pieces == 1 && !per_statistic &&
           is_within(problem_.pipeline.stages, kFeatureDriverStages | plain_stage(form()));
  }

  Split at_least(int64_t parts) const {
    if (parts == 1) return segments;
    const int64_t pieces = ceil_div(segments.pieces, parts) * parts;
    const int64_t most = NarrowColumns::suits(shape_) ? segments.length : kMaxSegment;
    return Split::into(shape_.reduced, std::min(ceil_div(shape_.reduced, pieces) + 31, most), 32);
  }

  // An RMS norm with a bias is computed as a centred norm whose mean is zero.
  Tile tile(const Unit& unit, Span segment, KernelMemory* memory, const Caching& caching,
            bool has_bias = false) const {
    Tile tile(memory, caching.is_near);
    tile.across = !shape_.rows;
    tile.depth = unit.outer.count;
    tile.rows = shape_.rows ? unit.inner.count : segment.count;
    tile.width = shape_.rows ? segment.count : unit.inner.count;
    tile.form = has_bias ? Form::centred : form();
    tile.gate = operand(problem_.gate, unit, segment);
    tile.scaling = problem_.scaling;
    tile.pipeline = problem_.pipeline;
    tile.pipeline.stages = without(tile.pipeline.stages, kFeatureDriverStages);
    return tile;
  }

  Operand operand(const FeatureOperand& array, const Unit& unit, Span segment) const {
    if (!array.data) return {};
    const int64_t size = size_of(array.dtype);
    const int64_t offset = unit.outer.begin * array.outer_stride +
                           unit.inner.begin * array.inner_stride +
                           segment.begin * array.reduced_stride;
    return {static_cast<char*>(array.data) + offset * size, array.dtype,
            outers_.length > 1 ? array.outer_stride * size : 0,
            (shape_.rows ? array.inner_stride : array.reduced_stride) * size};
  }

  // In bytes, from a unit's values to the same ones of the next.
  int64_t to_next(const FeatureOperand& array, const Unit& unit) const {
    const bool wraps = unit.inner.begin + unit.inner.count == shape_.inner;
    return size_of(array.dtype) *
           (wraps ? unit.outer.count * array.outer_stride - unit.inner.begin * array.inner_stride
                  : unit.inner.count * array.inner_stride);
  }

  // A unit's slot holds one value per statistic for the job, then the sums of each segment.
  int64_t slot_size(int64_t parts) const { return (1 + 2 * parts) * unit_statistics; }
  PartialSums sums_in(double* slot, int64_t part) const {
    double* first = slot + slot_size(part);
    return {first, first + unit_statistics, static_cast<double>(segments[part].count)};
  }

  // Returns the parameter if it runs along the reduced axis, and otherwise an absent one.
  Parameter along_reduced(Parameter parameter) const {
    return per_statistic ? Parameter{} : parameter;
  }

  // With parameters per statistic, a slot ends with its unit's weights and biases.
  int64_t size_of_parameters() const { return per_statistic * 2 * unit_statistics; }
  void read_parameters(const Unit& unit, double* slot_end) const {
    const Span span{unit.first_statistic, unit.statistics()};
    double *weight = slot_end - size_of_parameters(), *bias = weight + unit_statistics;
    read_parameter(problem_.weight, problem_.weight_offset, 1, span, weight);
    read_parameter(problem_.bias, 0, 0, span, bias);
  }
  const double* weights_in(const double* slot_end) const { return slot_end - size_of_parameters(); }
  void use_parameters(const double* slot_end, Tile& tile) const {
    tile.form = Form::channel;
    tile.channel_weight = weights_in(slot_end);
    tile.channel_bias = tile.channel_weight + unit_statistics;
  }

  const bool per_statistic;
  Split inners, segments;
  int64_t units, unit_statistics, bytes, unit_bytes, effort;

 private:
  Form form() const {
    if (problem_.has(kGates)) return Form::gated;
    return problem_.scaling.centred ? Form::centred : Form::uncentred;
  }

  const FeatureProblem& problem_;
  FeatureShape shape_;
  Split outers_;
};

}  // namespace pynorm::cpu
