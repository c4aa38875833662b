// The contract between the drivers, which are compiled once and cut a problem into tiles, and the
// kernels, which are compiled per instruction set and work on one tile on one thread.
#pragma once

#include <array>

#include "cpu/lanes/lane_tile.h"
#include "problem.h"

namespace pynorm::cpu {

constexpr int64_t kCacheLine = 64;
constexpr int64_t kMaxStatistics = 1024;  // per tile
constexpr int64_t kMostRecentRows = 64;   // rows summed in float32 for dweight and dbias
constexpr int64_t kMostKept = 16384;      // values of dz kept between the passes over a unit

// Beyond this many values, a feature norm's row and its parameters outgrow the L1 cache.
constexpr int64_t kWideRow = 1536;

// The rows that a sum down columns reads side by side.
constexpr int64_t kRowsInFlight = 4;

// A full-size array from the tile's first element on. Distances are in bytes.
struct Operand {
  PYNORM_INLINE Operand(char* data = nullptr, DType dtype = DType::float32,
                        int64_t depth_stride = 0, int64_t row_stride = 0, int64_t ahead = 0)
      : data(data),
        dtype(dtype),
        depth_stride(depth_stride),
        row_stride(row_stride),
        ahead(ahead) {}
  // Field by field, so that a kernel's copy of a tile costs nothing for what it does not use.
  PYNORM_INLINE Operand(const Operand& other)
      : Operand(other.data, other.dtype, other.depth_stride, other.row_stride, other.ahead) {}
  Operand& operator=(const Operand&) = default;

  char* data;
  DType dtype;
  int64_t depth_stride, row_stride;
  int64_t ahead;  // reading an address prefetches the one this far on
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
  gated,      // uncentred with a gate; a separate form, since a gate needs more registers
  channel,    // weight and bias belong to the statistic
};

constexpr bool has_mean(Form form) { return form == Form::centred || form == Form::channel; }

// The stages that the kernels of each form are compiled with. Plain kernels have no branches: there
// is one without any stage, and one with the most usual.
constexpr Stages plain_stage(Form form) {
  return form == Form::channel ? stage_of(Activation::relu) : Stages::add;
}
constexpr Stages fused_stages(Form form) {
  if (form == Form::gated) return kGates;
  return Stages::add | Stages::copy_dx | kActivations |
         only_if(form == Form::channel, Stages::skip | Stages::frozen);
}

// The cost relative to a plain norm of the same size. An exponential outweighs everything else.
constexpr int64_t cost_of(Stages stages) {
  return has_any(stages, kGates | without(kActivations, kKinkedActivations)) ? 4 : 1;
}

// A kernel's scratch arrays, which would not fit on a small stack. Each thread has its own.
struct alignas(kCacheLine) KernelMemory {
  // A value per statistic. The padding takes a last vector that is not full, and keeps the starts
  // of the arrays out of each other's sets in the cache.
  static constexpr int64_t kPadded = kMaxStatistics + 16;

  char coefficients[8 * sizeof(double[kPadded])];
  double first[kPadded], second[kPadded];  // a reduction's results
  double per_row[2][kPadded];              // what the rows of a group have in common
  double column_sums[2][kPadded];
  double per_lane[7][kPadded];  // statistics, repeated for a tile of folded rows
  int64_t too_wide[kPadded];
  float kept_dz[kMostKept];
};

// depth x rows x width values, contiguous along the width. Each row has a statistic, which spans
// the depth; or, if `across`, each column has one at each depth.
struct TileShape {
  int64_t statistics() const { return across ? depth * width : rows; }

  int64_t depth = 1, rows = 0, width = 0;
  bool across = false;
  Form form = Form::centred;
  // For kForward and kBackward: the neighbouring rows that share a statistic, and the rows that go
  // from their sums to their results together, which are whole groups.
  int64_t group = 1, batch = 0;
};

constexpr int kInputCount = 6, kOutputCount = 8;

// The arrays with a value per element, or per position along the reduced axis.
struct TileArrays {
  std::array<Operand*, kInputCount> inputs() { return {&x, &residual, &gate, &skip, &dy, &dtotal}; }
  std::array<Output*, kOutputCount> outputs() {
    return {&total, &kept_total, &y, &dx, &dx_copy, &dgate, &dskip, &kept_dz};
  }

  // Calls visit(operand) for each input and output that is given.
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
  Output kept_total;  // the thread's own copy of a total that is streamed to memory
  // For the rows of a feature norm with a costly activation: dz, which kGradientSums saves for the
  // later operations.
  Output kept_dz;
  // Feature norms: in the dtype that x is computed in, with a value per column, or per row if
  // `across`.
  Vector weight, bias;
};

// What is read per statistic.
struct TileStatistics {
  const double *mean = nullptr, *rstd = nullptr;
  const double *channel_weight = nullptr, *channel_bias = nullptr;
  // For dx. `gain` is the forward call's rstd, even where x is normalized already and `rstd` is 1.
  // sum_g and sum_gx are kGradientSums' results for a whole statistic, and include the weight.
  const double *gain = nullptr, *sum_g = nullptr, *sum_gx = nullptr;
  Scaling scaling{};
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
  double* found_rstd = nullptr;                // per statistic, from kForward
  // kParameterSums adds to dbias and dweight. So does kInputGradient along the rows of a feature
  // norm, if they are given; but in float32 it adds to recent_dbias and recent_dweight. It flushes
  // those every kMostRecentRows rows, and leaves the last flush to the driver.
  double *dbias = nullptr, *dweight = nullptr;
  float *recent_dbias = nullptr, *recent_dweight = nullptr;  // with room for a whole last vector
  int64_t earlier_rows = 0;  // the unit's rows before this tile, to count towards a flush
};

struct Tile : TileShape, TileArrays, TileStatistics, TileSums {
  Tile(KernelMemory* memory, bool is_near) : memory(memory), is_near(is_near) {}

  Pipeline pipeline;  // without the stages that the driver handles
  KernelMemory* memory;
  bool is_near;             // as in Caching
  bool prefetches = false;  // whether any operand has a prefetch distance
};

inline constexpr const double* Tile::* kStatisticInputs[] = {
    &Tile::mean, &Tile::rstd,  &Tile::channel_weight, &Tile::channel_bias,
    &Tile::gain, &Tile::sum_g, &Tile::sum_gx};

enum Operation {
  kAdd,            // total = x + residual
  kMoments,        // first = mean, second = m2
  kNormalize,      // y
  kGradientSums,   // first = Σ g, second = Σ g * x̂; g is dy times weight or activation slope
  kParameterSums,  // feature norms, across: dbias += Σ dy, dweight += Σ dy * x̂
  kInputGradient,  // dx, with dtotal added; and dx_copy, dgate and dskip
  kOperationCount,
  // Rows that hold whole statistics go from their sums to their results a batch at a time, while
  // they are in the L1 cache. The bits are those of the operations above.
  kForward = kNormalize,       // preceded by kMoments and rstd
  kBackward = kInputGradient,  // preceded by kGradientSums
};

// Returns how many statistics it has finished. A kernel that computes in float32 declines a tile if
// any statistic is out of float32's range: it marks those in `too_wide`, writes no result, and
// returns 0. With batches, it stops before the batch that has such a statistic.
using Kernel = int64_t (*)(const Tile& tile, int64_t* too_wide);

struct PlainKernels {
  Kernel by_dtype[4];
};

struct OperationKernels {
  PlainKernels bare, staged;  // without and with the plain stage
  Kernel fused, wide;
};

struct GeneralKernels;

struct Kernels {
  const OperationKernels* operations[kOperationCount];
  const GeneralKernels* general;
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
  // Gives each of `count` rows the sum of weight * sums over its group.
  void (*weigh)(const double* sums, const double* weight, int64_t count, int64_t group, double* to);
};

// The kernels of the instruction set in use.
const Kernels& kernels();

// Runs an operation in the narrowest arithmetic that serves each statistic.
void run(Operation operation, Tile& tile);

// Runs kForward or kBackward, and returns how many rows that has finished. It takes only plain
// stages and values in range, and leaves the other rows to the separate operations.
int64_t run_in_batches(Operation operation, Tile& tile);

}  // namespace pynorm::cpu
