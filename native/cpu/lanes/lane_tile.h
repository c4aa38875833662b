// The contract with the kernels for short statistics, where a tile's work per statistic and its
// partial vectors would cost many times what the values do. Here each lane holds a whole statistic,
// from its sums to its result.
#pragma once

#include "formulas.h"

namespace pynorm::cpu {

constexpr int64_t kLaneGrain = 16;        // divides the lanes of a tile
constexpr int64_t kMostLaneValues = 128;  // per statistic

constexpr int64_t kLaneMemory = kMostLaneValues * 8 * kLaneGrain * sizeof(double);

// Dense (runs, groups, run, lanes): each group of each lane is a statistic of runs * run values.
struct LaneArray {
  char* data = nullptr;
  DType dtype = DType::float32;
};

// Runs of memory that a kernel prefetches as it computes, so that moving them does not wait.
struct Upcoming {
  const char* start = nullptr;
  int64_t run_bytes = 0, stride = 0;
};

struct LaneTile {
  int64_t runs, groups, run, lanes;
  Scaling scaling;
  Activation activation;
  double relu_threshold, negligible_variance;
  bool from_output;
  void* memory;  // the thread's, of kLaneMemory bytes

  LaneArray x{}, dy{}, out{}, dx_copy{};
  LaneArray addends[2]{};  // forward: the residual, then total; backward: what is added to dx
  const double *weight{}, *bias{};  // (runs, groups, run)
  double *dweight{}, *dbias{};      // likewise; both or neither, and added to
  double *mean{}, *rstd{};          // (groups, lanes)
  Upcoming next_x{}, next_dy{}, target{};
};

}  // namespace pynorm::cpu
