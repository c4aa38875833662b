// The contract between the general driver and its kernels, which are compiled per instruction set.
#pragma once

#include "general_problem.h"

namespace pynorm::cpu {

// The number of rows that sum_across() adds in registers.
constexpr int64_t kRowsTogether = 8;

// Per cell: how many values it has, and their mean and m2 or two sums.
struct Cells {
  PYNORM_INLINE Cells from(int64_t cell) const {
    return {count + cell, first + cell, second + cell};
  }

  double *count, *first, *second;
};

// Values per cell, for those from `first_cell` on.
struct PerCell {
  const double* values = nullptr;
  int64_t first_cell = 0;
};

// A block of a Walk that spans only the last dimension of its sets and of its rows.
struct GeneralTile {
  Offsets start;
  Dimension sets, rows, columns;
  bool across;
  PerCell mean, rstd;       // the moments are summed around this mean, or else zero
  PerCell mean_g, mean_gx;  // for dx, unless the statistics are frozen
  Cells sums;               // what a reduction adds to
  Offsets ahead;            // reading or writing an element prefetches the one this far on
  bool streams;             // the result bypasses the cache
  bool is_plain;  // every full-size array is float32, and no stage but the mask needs a branch
};

struct GeneralKernels {
  // Σ 1, Σ d and Σ d², with d = x - mean.
  void (*sum_deviations)(const GeneralForward&, const GeneralTile&);
  void (*write_y)(const GeneralForward&, const GeneralTile&);
  // Σ 1, Σ dz and Σ dz * x̂, with g in place of dz if weighs_values().
  void (*sum_gradients)(const GeneralBackward&, const GeneralTile&);
  void (*write_dx)(const GeneralBackward&, const GeneralTile&);
};

}  // namespace pynorm::cpu
