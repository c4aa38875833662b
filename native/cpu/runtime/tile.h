// The contract between the drivers, which are compiled once and cut a problem into tiles, and the
// kernels, which are compiled per instruction set and work on one tile on one thread.
#pragma once

#include <array>

#include "cpu/lanes/lane_tile.h"
#include "problem.h"

namespace pynorm::cpu {

constexpr int64_t kCacheLine = 64;
constexpr int64_t kMaxStatistics = 1024;  // per tile
constexpr int64_t kMostRecentRows = 64;   // added in float32 to the gradients of parameters
constexpr int64_t kMostKept = 16384;      // values, between the passes over a unit

// The rows that a sum down columns reads side by side. Many wide ones would evict each other.
constexpr int64_t rows_in_flight(int64_t width) { return width <= 512 ? 16 : 4; }

// A full-size array from the tile's first element on. Distances are in bytes.
struct Operand {
  char* data = nullptr;
  DType dtype = DType::float32;
  int64_t depth_stride = 0, row_stride = 0;
  int64_t ahead = 0;  // reading an address prefetches the one this far on
};

struct Output : Operand {
  Output(Operand operand = {}, bool streaming = false, bool accumulate = false)
      : Operand(operand), streaming(streaming), accumulate(accumulate) {}

  bool streaming;   // it bypasses the cache
  bool accumulate;  // it is added to
};

enum class Form {
  centred,    // layer norm: weight and bias run along the reduced axis
  uncentred,  // RMS and L2: no mean and no bias
  gated,      // likewise, with a gate. Apart, so that neither pays for the other's registers.
  channel,    // weight and bias belong to the statistic
};

constexpr bool has_mean(Form form) { return form == Form::centred || form == Form::channel; }

// The stages that the kernels of each form are compiled with. ReLU costs less than the branches of
// the fused ones would, so the plain ones have it too.
constexpr Stages plain_stages(Form form) {
  return form == Form::channel ? stage_of(Activation::relu) | Stages::frozen : Stages::add;
}
constexpr Stages fused_stages(Form form) {
  if (form == Form::gated) return kGates;
  return Stages::add | Stages::copy_dx | kActivations |
         only_if(form == Form::channel, Stages::skip | Stages::frozen);
}

// In plain norms of as many values: an exponential outweighs the rest.
constexpr int64_t cost_of(Stages stages) {
  return has_any(stages, kGates | without(kActivations, kKinkedActivations)) ? 4 : 1;
}

// What would not fit on a small stack. Each thread of a call has its own.
struct alignas(kCacheLine) KernelMemory {
  double coefficients[8][kMaxStatistics];
  double column_sums[2][kMaxStatistics + 16];  // with room for a last vector that overlaps
  double per_lane[7][kMaxStatistics];          // statistics, repeated for a tile of folded rows
  int64_t too_wide[kMaxStatistics];
  float kept_dz[kMostKept];
};

// depth x rows x width values, contiguous along the width. Each row has a statistic, which spans
// the depth; or, `across`, each column has one at each depth.
struct TileShape {
  int64_t statistics() const { return across ? depth * width : rows; }

  int64_t depth = 1, rows = 0, width = 0;
  bool across = false;
  Form form = Form::centred;
};

constexpr int kInputCount = 6, kOutputCount = 8;

// The arrays with a value per element, or per position along the reduced axis.
struct TileArrays {
  std::array<Operand*, kInputCount> inputs() { return {&x, &residual, &gate, &skip, &dy, &dtotal}; }
  std::array<Output*, kOutputCount> outputs() {
    return {&total, &kept_total, &y, &dx, &dx_copy, &dgate, &dskip, &kept_dz};
  }

  // Calls visit(operand) for each of those that is given.
  template <class Visit>
  void for_each_operand(Visit visit) {
    for (Operand* input : inputs()) input->data ? visit(*input) : void();
    for (Operand* output : outputs()) output->data ? visit(*output) : void();
  }

  PYNORM_INLINE bool is_input(const char* data) const {
    return data == x.data || data == residual.data || data == gate.data || data == skip.data ||
           data == dy.data || data == dtotal.data;
  }
  PYNORM_INLINE bool reads(const Output& out) const {
    return out.data && (out.accumulate || is_input(out.data));
  }

  Operand x, residual, gate, skip, dy, dtotal;
  Output total, y, dx, dx_copy, dgate, dskip;
  Output kept_total;  // the thread's own copy of a total that is written past the cache
  // Rows of a feature norm: dy behind a costly activation. kGradientSums leaves it for the others.
  Output kept_dz;
  // Feature norms: in the dtype that x is computed in, one per column or, across, per row.
  Vector weight, bias;
};

// What is read per statistic.
struct TileStatistics {
  const double *mean = nullptr, *rstd = nullptr;
  const double *channel_weight = nullptr, *channel_bias = nullptr;
  // dx = gain * (g - mean_g - x̂ * mean_gx), with g as in kGradientSums.
  const double *gain = nullptr, *mean_g = nullptr, *mean_gx = nullptr;
  double negligible_variance = 0;
};

// A variance that eps outweighs.
inline double negligible_variance(Scaling scaling, int64_t count) {
  const double eps = scaling.clamped ? scaling.eps * scaling.eps : scaling.eps;
  return eps / (scaling.factor * static_cast<double>(count));
}

// What a reduction writes.
struct TileSums {
  double *first = nullptr, *second = nullptr;  // per statistic
  // kParameterSums adds to dbias and dweight. So does kInputGradient along the rows of a feature
  // norm, if they are given; but in float32 it adds to the recent ones. It empties those after
  // every kMostRecentRows, and leaves the last to the driver.
  double *dbias = nullptr, *dweight = nullptr;
  float *recent_dbias = nullptr, *recent_dweight = nullptr;
};

struct Tile : TileShape, TileArrays, TileStatistics, TileSums {
  Tile(KernelMemory* memory, bool is_large) : memory(memory), is_large(is_large) {}

  Pipeline pipeline;  // less the stages that are the driver's own
  KernelMemory* memory;
  bool is_large;  // as in Caching
};

inline constexpr const double* Tile::* kStatisticInputs[] = {
    &Tile::mean, &Tile::rstd,   &Tile::channel_weight, &Tile::channel_bias,
    &Tile::gain, &Tile::mean_g, &Tile::mean_gx};

enum Operation {
  kAdd,            // total = x + residual
  kMoments,        // first = mean, second = m2
  kNormalize,      // y
  kGradientSums,   // first = Σ g, second = Σ g * x̂; g is dy times weight or activation slope
  kParameterSums,  // feature norms: dbias += Σ dy, dweight += Σ dy * x̂ over the statistics
  kInputGradient,  // dx, with dtotal added; and dx_copy, dgate and dskip
  kOperationCount,
};

// A kernel that computes in float32 declines a tile with statistics past that range: it marks
// those in `too_wide`, writes no result, and returns false.
using Kernel = bool (*)(const Tile& tile, int64_t* too_wide);

struct OperationKernels {
  Kernel plain[4];  // by dtype
  Kernel fused, wide;
};

struct Kernels {
  const OperationKernels* operations[kOperationCount];
  void (*run_in_lanes)(LaneTile tile);  // backward if it has a dy
  // to[column][row] = from[row][column], for elements of 2, 4 or 8 bytes. Strides are in bytes.
  void (*transpose)(const char* from, int64_t from_stride, char* to, int64_t to_stride,
                    int64_t rows, int64_t columns, int64_t size);
  void (*convert)(Vector from, Vector to, int64_t count);
  void (*convert_and_add)(Vector from, double offset, Vector to, int64_t count);
  float (*peak)(const float* y, int64_t count, float so_far);
  void (*quantize)(const float* y, int64_t count, float scale, Vector to);
  void (*add_into)(const double* sums, double* totals, int64_t count);
  void (*empty_into)(float* recent, double* totals, int64_t count);
  void (*rstd)(Scaling scaling, const double* m2, double* rstd, int64_t count);
};

// Those of the instruction set in use.
const Kernels& kernels();

// Runs an operation in the narrowest arithmetic that serves each statistic.
void run(Operation operation, Tile& tile);

}  // namespace pynorm::cpu
