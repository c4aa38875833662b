// The contract with the kernels for short statistics. There, a tile's work per statistic and its
// partial vectors would cost many times more than the values do. So each vector lane holds a whole
// statistic, from its sums to its result.
#pragma once

#include "stages.h"

namespace pynorm::cpu {

constexpr int64_t kLaneGrain = 16;        // divides the lanes of a tile
constexpr int64_t kMostLaneValues = 128;  // per statistic

constexpr int64_t kLaneMemory = kMostLaneValues * 8 * kLaneGrain * sizeof(double);

// Inputs, and then outputs.
enum LaneOperand {
  kX,
  kResidual,
  kGate,
  kSkip,
  kDy,
  kDtotal,
  kTotal,
  kY,
  kDx,
  kDxCopy,
  kDgate,
  kDskip,
  kLaneOperandCount
};
constexpr int kFirstLaneOutput = kTotal;

// The kernels are compiled with the first of these, and again with the second. To them, parameters
// per statistic are any that differ between lanes.
constexpr Stages kPlainLaneStages =
    Stages::add | Stages::copy_dx | kActivations | Stages::from_output;
constexpr Stages kFusedLaneStages =
    kPlainLaneStages | kGates | Stages::skip | Stages::parameters_per_statistic;

// Dense (runs, groups, run, lanes): each group of each lane is a statistic of runs * run values.
struct LaneArray {
  char* data = nullptr;
  DType dtype = DType::float32;
  char* earlier = nullptr;  // what an output held, if it accumulates
};

// A weight with its offset, or a bias, and its gradient, which is added to.
struct LaneParameter {
  const int32_t* index;  // for each of (runs, groups, run), the value that it takes
  double* values;        // if they differ between lanes, each value is a row of lanes
  double* gradient;      // laid out like `values`; null for both parameters or for neither
};

// Runs of memory that a kernel prefetches as it computes, so that transposing them later does not
// miss the cache.
struct Upcoming {
  const char* start = nullptr;
  int64_t run_bytes = 0, stride = 0;
};

struct LaneTile {
  int64_t runs, groups, run, lanes;
  Scaling scaling;
  Pipeline pipeline;
  double negligible_variance;
  void* memory;  // the thread's, of kLaneMemory bytes

  LaneArray arrays[kLaneOperandCount]{};
  LaneParameter weight{}, bias{};
  double *mean{}, *rstd{};                 // (groups, lanes)
  Upcoming next_x{}, next_dy{}, target{};  // `target` is y or dx
};

}  // namespace pynorm::cpu
