#include "lane_problem.h"

namespace pynorm::cpu {
namespace {

// Below these sizes, the lane kernels are faster than the tile kernels.
constexpr int64_t kFewValues = 8;  // per statistic
constexpr int64_t kFewInFewColumns = 40, kFewColumns = 12;
constexpr int64_t kFewPositions = 12;  // per channel of one sample
constexpr int64_t kSmallSample = 256;
constexpr int64_t kFewInSet = 64;  // statistics that share a set of parameters

// The stages that the driver handles. It leaves the others to the kernels.
constexpr Stages kDriverStages =
    kAffine | Stages::broadcast | Stages::parameter_sets | Stages::clamp | Stages::cast;

// If there are too few columns, or rows per parameter set, to fill the lanes, each outer index
// takes a lane instead.
bool has_outers_as_items(const FeatureProblem& p) {
  const FeatureShape& shape = p.shape;
  const int64_t few = p.has(Stages::parameter_sets) ? kFewInSet : shape.rows ? 0 : kFewColumns;
  return shape.inner < few && shape.outer > shape.inner;
}

// Rows are judged by their length alone, since a row's bits must not depend on the others. So are
// statistics with their own parameters: the tile kernels round their z differently, and ReLU must
// see the same z forward and backward.
bool suits(const FeatureProblem& p) {
  const FeatureShape& shape = p.shape;
  const bool by_length = shape.rows || p.has(Stages::parameters_per_statistic);
  if (by_length) return shape.reduced < kFewValues;
  const bool has_few_columns = shape.inner < kFewColumns && shape.outer >= kLaneGrain;
  return shape.reduced < (has_few_columns ? kFewInFewColumns : kFewValues);
}

// The layout plays no part, since it may differ between forward and backward, and ReLU must see the
// same z in both.
bool suits(const ChannelProblem& p) {
  const ChannelShape& shape = p.shape;
  const int64_t positions = shape.outer * shape.inner;
  return shape.samples >= kLaneGrain && shape.values_per_group() <= kMostLaneValues &&
         (positions < kFewPositions || positions * shape.channels <= kSmallSample);
}

ItemArray items_of(const FeatureProblem& p, const FeatureOperand& a, bool accumulate = false) {
  if (!has_outers_as_items(p)) {
    return {a.data, a.dtype, a.outer_stride, a.inner_stride, a.reduced_stride, 1, accumulate};
  }
  return {a.data, a.dtype, 0, a.outer_stride, a.reduced_stride, a.inner_stride, accumulate};
}

ItemArray items_of(const ChannelProblem& p, Vector a, bool accumulate = false) {
  const int64_t run = p.shape.group_size() * p.shape.inner, run_stride = p.shape.groups * run;
  return {a.data, a.dtype, 0, p.shape.outer * run_stride, run_stride, run, accumulate};
}

LaneProblem describe(const FeatureProblem& p) {
  const auto [outer, inner, reduced, rows] = p.shape;
  LaneProblem lanes{};
  const bool by_outer = has_outers_as_items(p), in_one_run = by_outer && rows;
  lanes.batches = by_outer ? 1 : outer, lanes.items = by_outer ? outer : inner;
  lanes.runs = in_one_run ? 1 : reduced, lanes.run = in_one_run ? reduced : 1;
  lanes.groups = by_outer ? inner : 1;
  lanes.scaling = p.scaling;
  lanes.arrays[kX] = items_of(p, p.x), lanes.arrays[kGate] = items_of(p, p.gate);
  const bool per_statistic = p.has(Stages::parameters_per_statistic);
  auto parameter = [&](Parameter given, double offset) -> ItemParameter {
    if (per_statistic) return {given, inner, lanes.groups, offset, lanes.run, {}};
    return {given, by_outer ? 0 : given.stride, by_outer ? given.stride : 0, offset, 0, {}};
  };
  lanes.weight = parameter(p.weight, p.weight_offset), lanes.bias = parameter(p.bias, 0);
  if (p.has(Stages::parameter_sets)) lanes.sets = by_outer ? SetFor::each_item : SetFor::each_batch;
  if (per_statistic) lanes.sets = SetFor::each_item;
  return lanes;
}

LaneProblem describe(const ChannelProblem& p) {
  const ChannelShape& shape = p.shape;
  LaneProblem lanes{};
  lanes.batches = 1, lanes.items = shape.samples;
  lanes.runs = shape.outer, lanes.groups = shape.groups;
  lanes.run = shape.group_size() * shape.inner;
  lanes.scaling = p.scaling(static_cast<double>(shape.values_per_group()));
  lanes.arrays[kX] = items_of(p, p.x), lanes.arrays[kSkip] = items_of(p, p.skip);
  lanes.weight = {
      p.weight, 0, p.weight.stride, p.weight_offset, p.channels_per_weight * shape.inner, {}};
  lanes.bias = {p.bias, 0, p.bias.stride, 0, p.channels_per_bias * shape.inner, {}};
  if (p.has(Stages::parameter_sets)) lanes.sets = SetFor::each_item;
  return lanes;
}

template <class Problem>
std::optional<LaneProblem> in_either_direction(const Problem& p) {
  if (!is_within(p.pipeline.stages, kDriverStages | kFusedLaneStages) || !suits(p)) return {};
  LaneProblem lanes = describe(p);
  lanes.pipeline = p.pipeline;
  lanes.pipeline.stages =
      without(p.pipeline.stages, kDriverStages) |
      only_if(lanes.sets == SetFor::each_item, Stages::parameters_per_statistic);
  lanes.mean = const_cast<double*>(p.mean), lanes.rstd = const_cast<double*>(p.rstd);
  return lanes;
}

template <class Backward>
std::optional<LaneProblem> backward_in_lanes(const Backward& p) {
  std::optional<LaneProblem> lanes = in_either_direction(p);
  if (!lanes) return lanes;
  lanes->arrays[kDy] = items_of(p, p.dy), lanes->arrays[kDx] = items_of(p, p.dx, p.accumulate_dx);
  lanes->weight.gradient = p.dweight, lanes->bias.gradient = p.dbias;
  return lanes;
}

}  // namespace

std::optional<LaneProblem> in_lanes(const FeatureForward& p) {
  std::optional<LaneProblem> lanes = in_either_direction(p);
  if (!lanes) return lanes;
  lanes->arrays[kResidual] = items_of(p, p.residual), lanes->arrays[kTotal] = items_of(p, p.total);
  lanes->arrays[kY] = items_of(p, p.y);
  return lanes;
}

std::optional<LaneProblem> in_lanes(const FeatureBackward& p) {
  std::optional<LaneProblem> lanes = backward_in_lanes(p);
  if (!lanes) return lanes;
  lanes->arrays[kDtotal] = items_of(p, p.dtotal), lanes->arrays[kDxCopy] = items_of(p, p.dx_copy);
  lanes->arrays[kDgate] = items_of(p, p.dgate, p.accumulate_dgate);
  return lanes;
}

std::optional<LaneProblem> in_lanes(const ChannelForward& p) {
  std::optional<LaneProblem> lanes = in_either_direction(p);
  if (lanes) lanes->arrays[kY] = items_of(p, p.y);
  return lanes;
}

std::optional<LaneProblem> in_lanes(const ChannelBackward& p) {
  std::optional<LaneProblem> lanes = backward_in_lanes(p);
  if (lanes) lanes->arrays[kDskip] = items_of(p, p.dskip, p.accumulate_dskip);
  return lanes;
}

}  // namespace pynorm::cpu
