// A norm of either family with short statistics, as many items of one shape that share their
// parameters: rows, columns, outers or samples. Each item takes a lane. See lane_tile.h.
#pragma once

#include "backend.h"

namespace pynorm::cpu {

// Strides count elements. Within an item, the groups of one run are dense.
struct ItemArray {
  void* data = nullptr;
  DType dtype = DType::float32;
  int64_t batch_stride = 0, item_stride = 0, run_stride = 0;
};

struct LaneProblem {
  // batches x items, each of (runs, groups, run) values. Statistics are dense (batch, item, group).
  int64_t batches, items, runs, groups, run;
  Scaling scaling;
  Activation activation = Activation::none;
  double relu_threshold = 0;
  bool backward = false, from_output = false, accumulate = false;

  ItemArray x, dy, addend, total, out,
      dx_copy;  // addend is the residual or dtotal, and out is y or dx
  double *mean, *rstd;

  // A feature norm has a parameter for each of a statistic's values. A channel norm has one for
  // each `values_per_...` neighbours along a run, through all the groups.
  Parameter weight, bias;  // forward, each batch may have a set
  double weight_offset;
  int64_t values_per_weight = 0, values_per_bias = 0;
  ParameterGradient dweight, dbias;
};

// Nothing where tiles are faster, or the call has a stage that lanes lack.
std::optional<LaneProblem> in_lanes(const FeatureForward& problem);
std::optional<LaneProblem> in_lanes(const FeatureBackward& problem);
std::optional<LaneProblem> in_lanes(const ChannelForward& problem);
std::optional<LaneProblem> in_lanes(const ChannelBackward& problem);

void solve(const LaneProblem& problem, Workspace& workspace);

}  // namespace pynorm::cpu
