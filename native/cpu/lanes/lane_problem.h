// A norm of either family with short statistics, as many items of one shape: rows, columns, outer
// indices or samples. Each item takes a lane. See lane_tile.h.
#pragma once

#include "backend.h"
#include "lane_tile.h"

namespace pynorm::cpu {

// Strides count elements. A run is dense, and so are its groups, unless an item has only one run.
struct ItemArray {
  void* data = nullptr;
  DType dtype = DType::float32;
  int64_t batch_stride = 0, item_stride = 0, run_stride = 0, group_stride = 0;
  bool accumulate = false;
};

struct ItemParameter {
  Vector values;
  int64_t batch_stride = 0, item_stride = 0;
  double offset = 0;
  // How many neighbouring values along a run share one parameter value, counting across the groups.
  // Zero means that each value of a statistic has its own, and all groups use the same ones.
  int64_t sharing = 0;
  ParameterGradient gradient;  // dense, with every set
};

// Whether there is one set of parameters and gradients in all, per batch, or per item.
enum class SetFor { all, each_batch, each_item };

struct LaneProblem {
  // batches x items, each of (runs, groups, run) values. Statistics are dense (batch, item, group).
  int64_t batches, items, runs, groups, run;
  Scaling scaling;
  Pipeline pipeline;
  ItemArray arrays[kLaneOperandCount];
  double *mean, *rstd;
  ItemParameter weight, bias;
  SetFor sets = SetFor::all;
};

// These return nothing if the tile kernels are faster, or if the call has a stage that the lane
// kernels lack.
std::optional<LaneProblem> in_lanes(const FeatureForward& problem);
std::optional<LaneProblem> in_lanes(const FeatureBackward& problem);
std::optional<LaneProblem> in_lanes(const ChannelForward& problem);
std::optional<LaneProblem> in_lanes(const ChannelBackward& problem);

void solve(const LaneProblem& problem, Workspace& workspace);

}  // namespace pynorm::cpu
