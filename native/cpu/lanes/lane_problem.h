// A norm of either family with short statistics, as many items of one shape: rows, columns, outers
// or samples. Each item takes a lane. See lane_tile.h.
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
  // The neighbours along a run, through all the groups, that share a value. Zero where each of a
  // statistic's values has its own, and the groups share those.
  int64_t sharing = 0;
  ParameterGradient gradient;  // dense, with every set
};

// Who has a set of parameters, and of their gradients.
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

// Nothing where tiles are faster, or the call has a stage that lanes lack.
std::optional<LaneProblem> in_lanes(const FeatureForward& problem);
std::optional<LaneProblem> in_lanes(const FeatureBackward& problem);
std::optional<LaneProblem> in_lanes(const ChannelForward& problem);
std::optional<LaneProblem> in_lanes(const ChannelBackward& problem);

void solve(const LaneProblem& problem, Workspace& workspace);

}  // namespace pynorm::cpu
