#include "lane_problem.h"

#include "lane_tile.h"
#include "stages.h"

namespace pynorm::cpu {
namespace {

// Below these, lanes are faster than tiles.
constexpr int64_t kFewValues = 8;          // of a statistic
constexpr int64_t kFewInCentredRows = 12;  // likewise, where a tile would sum them twice
constexpr int64_t kFewInFewColumns = 40, kFewColumns = 12;
constexpr int64_t kFewPositions = 12;  // of a channel in one sample
constexpr int64_t kSmallSample = 256;

// Columns too few to fill the lanes leave that to the outers.
bool has_outers_as_items(const FeatureShape& shape) {
  return !shape.rows && shape.inner < kFewColumns && shape.outer > shape.inner;
}

// Rows are judged by their length alone, since a row's bits must not depend on the others.
bool suits(const FeatureProblem& p) {
  const FeatureShape& shape = p.shape;
  int64_t few = shape.rows && p.scaling.centred ? kFewInCentredRows : kFewValues;
  if (has_outers_as_items(shape) && shape.outer >= kLaneGrain) few = kFewInFewColumns;
  return shape.reduced < few && !p.gate.data && (shape.rows || !p.parameters_per_outer);
}

// The layout plays no part, since it may differ between the two directions, and ReLU's must agree.
bool suits(const ChannelProblem& p) {
  const ChannelShape& shape = p.shape;
  const int64_t positions = shape.outer * shape.inner;
  return shape.samples >= kLaneGrain && shape.values_per_group() <= kMostLaneValues &&
         (positions < kFewPositions || positions * shape.channels <= kSmallSample) &&
         !p.skip.data && !p.parameters_per_sample;
}

ItemArray items_of(const FeatureShape& shape, const FeatureOperand& a) {
  if (has_outers_as_items(shape)) return {a.data, a.dtype, 0, a.outer_stride, a.reduced_stride};
  return {a.data, a.dtype, a.outer_stride, a.inner_stride, a.reduced_stride};
}

ItemArray items_of(const ChannelShape& shape, Vector a) {
  const int64_t run_stride = shape.channels * shape.inner;
  return {a.data, a.dtype, 0, shape.outer * run_stride, run_stride};
}

LaneProblem describe(const FeatureProblem& p) {
  const auto [outer, inner, reduced, rows] = p.shape;
  LaneProblem lanes{};
  const bool by_outer = has_outers_as_items(p.shape);
  lanes.batches = by_outer ? 1 : outer, lanes.items = by_outer ? outer : inner;
  lanes.runs = reduced, lanes.groups = by_outer ? inner : 1, lanes.run = 1;
  lanes.scaling = p.scaling;
  lanes.x = items_of(p.shape, p.x);
  lanes.weight = p.weight, lanes.weight_offset = p.weight_offset;
  return lanes;
}

LaneProblem describe(const ChannelProblem& p) {
  const ChannelShape& shape = p.shape;
  LaneProblem lanes{};
  lanes.batches = 1, lanes.items = shape.samples;
  lanes.runs = shape.outer, lanes.groups = shape.groups,
  lanes.run = shape.group_size() * shape.inner;
  lanes.scaling = variance_scaling(static_cast<double>(shape.values_per_group()), p.eps);
  lanes.activation = p.activation;
  lanes.x = items_of(shape, p.x);
  lanes.weight = p.weight, lanes.weight_offset = p.weight_offset, lanes.bias = p.bias;
  lanes.values_per_weight = p.channels_per_weight * shape.inner;
  lanes.values_per_bias = p.channels_per_bias * shape.inner;
  return lanes;
}

template <class Backward>
LaneProblem describe_backward(const Backward& p) {
  LaneProblem lanes = describe(p);
  lanes.backward = true, lanes.accumulate = p.accumulate_dx;
  lanes.dy = items_of(p.shape, p.dy), lanes.out = items_of(p.shape, p.dx);
  lanes.mean = const_cast<double*>(p.mean), lanes.rstd = const_cast<double*>(p.rstd);
  lanes.dweight = p.dweight, lanes.dbias = p.dbias;
  return lanes;
}

}  // namespace

std::optional<LaneProblem> in_lanes(const FeatureForward& p) {
  if (!suits(p) || is_8_bit(p.y.dtype)) return std::nullopt;
  LaneProblem lanes = describe(p);
  lanes.addend = items_of(p.shape, p.residual), lanes.total = items_of(p.shape, p.total);
  lanes.out = items_of(p.shape, p.y), lanes.bias = p.bias;
  lanes.mean = p.mean, lanes.rstd = p.rstd;
  return lanes;
}

std::optional<LaneProblem> in_lanes(const FeatureBackward& p) {
  if (!suits(p) || p.parameters_per_outer) return std::nullopt;
  LaneProblem lanes = describe_backward(p);
  lanes.dx_copy = items_of(p.shape, p.dx_copy);
  lanes.addend = items_of(p.shape, p.dtotal), lanes.from_output = p.from_output;
  return lanes;
}

std::optional<LaneProblem> in_lanes(const ChannelForward& p) {
  if (!suits(p)) return std::nullopt;
  LaneProblem lanes = describe(p);
  lanes.out = items_of(p.shape, p.y);
  lanes.mean = p.mean, lanes.rstd = p.rstd;
  return lanes;
}

std::optional<LaneProblem> in_lanes(const ChannelBackward& p) {
  if (!suits(p)) return std::nullopt;
  LaneProblem lanes = describe_backward(p);
  lanes.relu_threshold = relu_threshold(p.y_dtype);
  return lanes;
}

}  // namespace pynorm::cpu
