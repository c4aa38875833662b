// The problem of the general kernels. They take any operator on any strides, and they alone have
// the stages that decide what a statistic is: `where`, segments, given statistics and moments.
//
// These kernels reduce the values of each *cell*. In a feature norm a cell is a statistic. In a
// channel norm it is one channel of one sample, and `group` neighbouring cells merge into a
// statistic. The arithmetic is float64, which needs no range checks; only an activation may be
// float32.
#pragma once

#include "problem.h"

namespace pynorm {

// The arrays that a walk moves through. `out` is y or dx, and `cell` numbers the statistics' cells.
enum class Slot { x, where, weight, bias, skip, dy, out, dskip, cell };
constexpr int kSlotCount = static_cast<int>(Slot::cell) + 1;

// An offset or a stride for each Slot, in elements.
struct Offsets {
  PYNORM_INLINE int64_t operator[](Slot slot) const { return of[static_cast<int>(slot)]; }
  PYNORM_INLINE int64_t& operator[](Slot slot) { return of[static_cast<int>(slot)]; }
  PYNORM_INLINE void advance(const Offsets& steps, int64_t times) {
    for (int slot = 0; slot < kSlotCount; ++slot) of[slot] += times * steps.of[slot];
  }

  int64_t of[kSlotCount];
};

// One or more axes of x that every array steps through evenly.
struct Dimension {
  int64_t length;
  Offsets steps;
};

// One or more dimensions, outermost first. Their positions are numbered in C order.
struct Dimensions {
  static constexpr int kMost = 8;

  int64_t count() const {
    int64_t count = 1;
    for (int i = 0; i < size; ++i) count *= at[i].length;
    return count;
  }
  const Dimension& last() const { return at[size - 1]; }

  int size = 0;
  Dimension at[kMost];
};

// x as sets x rows x columns. Rows are reduced and sets are not. Each set is one cell or, if
// `across`, has a cell for each column. Along the columns a full-size array steps by 1, and others
// by 0 or 1. Only the rows may be empty.
struct Walk {
  int64_t cells_per_set() const { return across ? columns.length : 1; }
  int64_t cells() const { return sets.count() * cells_per_set(); }

  Dimensions sets, rows;
  Dimension columns;
  bool across;
};

// Set s has the rows from offset s to offset s + 1. The offsets' values have not been checked yet.
struct Segments {
  PYNORM_INLINE int64_t operator[](int64_t index) const {
    return dtype == DType::int64 ? static_cast<const int64_t*>(data)[index * stride]
                                 : static_cast<const int32_t*>(data)[index * stride];
  }

  const void* data = nullptr;
  DType dtype = DType::int64;
  int64_t stride = 0;
};

// With Stages::frozen the statistics are constants. Arrays of statistics are dense.
struct GeneralProblem : Problem {
  static constexpr Stages kStages = kGeneralOnly | kAffine | Stages::broadcast | kActivations |
                                    Stages::cast | Stages::skip | Stages::clamp | Stages::frozen |
                                    Stages::exchange | Stages::from_output;

  PYNORM_INLINE bool activates_in_float64() const {
    return x.dtype == DType::float64 || pipeline.y_dtype == DType::float64;
  }

  const Walk* walk;  // in the host's memory
  int64_t group;
  Scaling scaling;  // with a factor of 1
  bool averages;    // whether sums are divided by their counts before `scaling`; false for L2
  // Each rank sends three arrays with a value per cell: the counts, and then the means and the m2,
  // or the sums of g and of g * x̂.
  Exchange* exchange;
  Segments segments;
  const uint8_t* where;
  Vector x, skip;
  const double *weight, *bias;
  double weight_offset;
};

struct GeneralForward : GeneralProblem {
  // For frozen statistics: the mean if the norm is centred, and either rstd or the variance.
  const double *given_mean, *given_rstd, *given_variance;
  double *running_mean, *running_var;
  double momentum;
  bool unbiased;
  Vector y;
  double *count, *mean, *rstd, *variance;

  // A statistic with too few values, or with the NaN of a failed exchange, changes nothing.
  PYNORM_INLINE void update_running(int64_t statistic, Moments batch) const {
    if (!(batch.count >= (running_var && unbiased ? 2 : 1))) return;
    if (running_mean) {
      running_mean[statistic] = running_average(running_mean[statistic], batch.mean, momentum);
    }
    if (running_var) {
      running_var[statistic] =
          running_average(running_var[statistic], batch_variance(batch, unbiased), momentum);
    }
  }
};

// dz is the gradient of the activation's input, and g is dz times the weight.
struct GeneralBackward : GeneralProblem {
  // Whether dx needs the sums of g and of g * x̂.
  PYNORM_INLINE bool corrects() const { return !has(Stages::frozen) && (dx.data || exchange); }
  bool reduces() const { return corrects() || cell_dz || cell_dz_standard; }
  // Whether the reduction sums g. If not it sums dz, and the weight is applied when cells merge.
  PYNORM_INLINE bool weighs_values() const { return weight_period == 0 && !has(Stages::frozen); }

  Vector dy;
  const double *mean, *rstd;
  Vector dx, dskip;
  bool accumulate_dx, accumulate_dskip;
  // If not zero, cell i has a single weight, at index i % weight_period.
  int64_t weight_period;
  // This rank's sums of dz and of dz * x̂ in each cell; never where weighs_values().
  double *cell_dz, *cell_dz_standard;
};

}  // namespace pynorm
