// The contract between the drivers, which are compiled once and cut a problem into tiles, and the
// kernels, which are compiled per instruction set and work on one tile on one thread.
#pragma once

#include "problem.h"

namespace pynorm::cpu {

constexpr int64_t kCacheLine = 64;
constexpr int64_t kMaxStatistics = 1024;  // per tile
constexpr int64_t kMostRecentRows = 64;   // added in float32 to the gradients of parameters

// The rows that a sum down columns reads side by side. Many wide ones would evict each other.
constexpr int64_t rows_in_flight(int64_t width) { return width <= 512 ? 16 : 4; }

// A full-size array from the tile's first element on. Distances are in bytes.
struct Operand {
  char* data = nullptr;
  DType dtype = DType::float32;
  int64_t depth_stride = 0, row_stride = 0;
  int64_t ahead = 0;  // reading an address prefetches the one this far on
};

enum class Form {
  centred,    // layer norm: weight and bias run along the reduced axis
  uncentred,  // RMS and L2: no mean and no bias
  channel,    // weight and bias belong to the statistic
  channel_relu,
  channel_silu,
};

// depth x rows x width values, contiguous along the width. Each row has a statistic, which spans
// the depth; or, `across`, each column has one at each depth.
struct Tile {
  Tile() {}  // or GCC clears all of it first, which takes as long as a short row
  int64_t statistics() const { return across ? depth * width : rows; }

  int64_t depth = 1, rows = 0, width = 0;
  bool across = false;
  Form form = Form::centred;

  Operand x, dy, addend, out;
  Operand copy;             // add() writes here too, if given
  bool streaming = false;   // out bypasses the cache
  bool accumulate = false;  // out is added to
  bool frozen = false;      // the statistics do not depend on x
  double negligible = 0;    // a variance that eps outweighs

  // Feature norms: in the dtype that x is computed in, one per column or, across, per row.
  Vector weight, bias;

  // One per statistic. dx = gain * (g - m1 - x̂ * m2), with g as in gradient_sums.
  const double *mean = nullptr, *rstd = nullptr;
  const double *channel_weight = nullptr, *channel_bias = nullptr;
  const double *gain = nullptr, *m1 = nullptr, *m2 = nullptr;
  double *first = nullptr, *second = nullptr;  // what a reduction finds

  // kParameterSums adds to dbias and dweight. So does kInputGradient along the rows of a feature
  // norm, if they are given; but in float32 it adds to the recent ones, which the driver empties.
  double *dbias = nullptr, *dweight = nullptr;
  float *recent_dbias = nullptr, *recent_dweight = nullptr;
};

inline constexpr const double* Tile::* kStatisticInputs[] = {
    &Tile::mean, &Tile::rstd, &Tile::channel_weight, &Tile::channel_bias, &Tile::gain,
    &Tile::m1,   &Tile::m2};

enum Step {
  kAdd,            // out = x + addend
  kMoments,        // first = mean, second = m2
  kNormalize,      // out = y
  kGradientSums,   // first = Σ g, second = Σ g * x̂; g is dy times weight or activation slope
  kParameterSums,  // feature norms: dbias += Σ dy, dweight += Σ dy * x̂ over the statistics
  kInputGradient,  // out = dx + addend
  kStepCount,
};

// A kernel that computes in float32 declines a tile with statistics past that range: it marks
// those in `too_wide`, leaves out, dbias and dweight alone, and returns false.
using Kernel = bool (*)(const Tile& tile, int64_t* too_wide);

struct StepKernels {
  Kernel uniform[4];  // by dtype
  Kernel mixed, wide;
};

struct Kernels {
  const StepKernels* steps[kStepCount];
  void (*convert)(Vector from, Vector to, int64_t count);
  void (*empty_into)(float* recent, double* totals, int64_t count);
  void (*rstd)(Scaling scaling, const double* m2, double* rstd, int64_t count);
};

// Those of the instruction set in use.
const Kernels& kernels();

// Runs a step in the narrowest arithmetic that serves each statistic.
void run(Step step, const Tile& tile);

}  // namespace pynorm::cpu
