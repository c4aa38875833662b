// How threads are mapped to an array whose channels alternate in memory.
//
// A sample is a matrix whose every column belongs to one channel. A block takes a strip of it: some
// packs across and a chunk of rows down. Each thread keeps one pack of columns and walks down the
// rows. Work per column is done by one thread of the block, the column's keeper. With few channels,
// several rows are folded into one, so that three channels are read in whole packs too.
#pragma once

#include <numeric>

#include "channel.cuh"

namespace pynorm::cuda {

constexpr int strip_block = 256;

// The matrix of one sample.
struct Matrix {
  // The fewest threads along a row: a 128-byte line of packs, or a warp of single values.
  static constexpr int least_across(int width) { return width == 1 ? warp_size : 8; }

  // Rows are folded until their length is a multiple of that line, provided that enough rows
  // remain.
  Matrix(const ChannelShape& shape, int width) {
    constexpr int64_t enough_rows = 16;
    const int64_t row = shape.channels * shape.inner, line = least_across(width) * width;
    fold = line / std::gcd(row, line);
    if (shape.outer < fold * enough_rows) fold = 1;
    columns = row * fold;
    rows = shape.outer / fold;
    last_row_columns = shape.outer % fold * row;
    has_whole_packs = columns % width == 0 && last_row_columns % width == 0;
  }

  int64_t all_rows() const { return rows + (last_row_columns > 0); }

  int64_t fold, columns;
  int64_t rows, last_row_columns;  // whole rows, and what folding leaves over
  bool has_whole_packs;
};

struct StripPlan {
  PYNORM_PLANNING StripPlan(const ChannelShape& shape, int width, int64_t rows_per_thread)
      : matrix(shape, width),
        width(width),
        groups(shape.groups),
        packs(matrix.columns / width),
        inner(shape.inner),
        channels(shape.channels),
        group_size(shape.group_size()) {
    // At least as many threads go down the strip as a pack has columns, so that the block has a
    // keeper for every column.
    down = std::clamp<int64_t>(next_power_of_two(ceil_div(matrix.all_rows(), rows_per_thread)),
                               std::max(width, 4), strip_block / Matrix::least_across(width));
    down_log2 = ceil_log2(down);
    across_log2 = ceil_log2(strip_block / down);
    chunks = Divisor(ceil_div(matrix.all_rows(), down * rows_per_thread));
    chunk_rows = static_cast<int>(ceil_div(matrix.all_rows(), chunks.value()));
    walks = shape.samples * chunks.value() * packs.value();
  }

  // The grid of a kernel that passes `sums` values to Strip::sum_down(), and `shared_values` to
  // Strip::from_keepers(), in all.
  template <class Real>
  Grid grid(int sums, int shared_values) const {
    const size_t staged = sums * (strip_block + down) + shared_values * strip_block / down;
    return {ceil_div(walks, strip_block / down), strip_block, 1,
            staged * width * sizeof(Real) + tile_bytes * strip_block};
  }

  // The plan for a kernel that streams through shared-memory tiles, which take `bytes_per_row`.
  StripPlan with_tiles(size_t bytes_per_row) const {
    constexpr int most_bytes = 160, most_rows = 8;  // the oldest cards have no room for more
    StripPlan tiled = *this;
    tiled.tile_rows = std::min<int>(most_bytes / std::max<size_t>(bytes_per_row, 1), most_rows);
    tiled.tile_bytes = tiled.tile_rows * bytes_per_row;
    return tiled;
  }

  // One partial result per chunk and column.
  ChannelShape partials(const ChannelShape& shape) const {
    return {shape.samples, chunks.value() * matrix.fold, shape.channels, shape.inner, shape.groups};
  }

  Matrix matrix;
  int width;
  int64_t groups;
  Divisor packs, chunks, inner, channels, group_size;
  int64_t walks;  // one for each sample, chunk and pack of columns
  int chunk_rows, down, down_log2, across_log2;
  // Only for fused kernels: the rows in each of a thread's tiles, and the bytes of all its tiles.
  int tile_rows = 0, tile_bytes = 0;
};

// One pack of columns in one chunk of rows.
template <class A>
struct Walk {
  __device__ __forceinline__ Walk(const StripPlan& plan, int64_t index) {
    const Matrix& matrix = plan.matrix;
    const auto pack = plan.packs.divide(index), chunk = plan.chunks.divide(pack.quotient);
    sample = chunk.quotient;
    column = pack.remainder * A::width;
    const int64_t first_row = chunk.remainder * plan.chunk_rows;
    const int64_t left = matrix.rows + (column < matrix.last_row_columns) - first_row;
    rows = index >= plan.walks || left < 0 ? 0 : left < plan.chunk_rows ? left : plan.chunk_rows;
    first = (sample * matrix.rows + first_row) * matrix.columns + sample * matrix.last_row_columns +
            column;
  }

  int64_t sample, column, first;
  int rows;
};

// The column that a keeper looks after.
struct Column {
  int64_t partial;  // its place among the partial results
  int64_t first;    // the offset of its first element
  int rows;
  int64_t sample, channel, group, statistic;
};

// A thread's view of its block's strip. All threads of the block must make the same calls.
template <class A>
class Strip {
  using Real = typename A::Real;
  using Values = Real[A::width];
  using Staged = Pack<Real, A::width>;

 public:
  // The apply step runs the blocks in reverse, to start on the data that the reduce step left in
  // the L2 cache.
  __device__ __forceinline__ Strip(const StripPlan& plan, Step step)
      : plan_(plan),
        first_walk_(int64_t{step == Step::apply ? gridDim.x - 1 - blockIdx.x : blockIdx.x}
                    << plan.across_log2),
        free_(reinterpret_cast<Staged*>(shared_memory())) {
    const Walk<A> walk(plan, first_walk_ + side());
    share = {(walk.rows + plan.down - 1 - level()) >> plan.down_log2, A::width, A::width};
    first_ = walk.first + level() * plan.matrix.columns;
    if (A::fused) free_ += plan.tile_bytes * strip_block / sizeof(Staged);
  }

  __device__ __forceinline__ Line<A> line(Vector array) const {
    return {array, first_, plan_.matrix.columns << plan_.down_log2, 0};
  }

  // The tiles are at the start of shared memory.
  __device__ __forceinline__ int tile_rows() const { return plan_.tile_rows; }

  __device__ __forceinline__ bool keeps_a_column() const {
    return threadIdx.x < across() * A::width && first_walk_ + threadIdx.x / A::width < plan_.walks;
  }

  __device__ __forceinline__ Column kept_column() const {
    const Walk<A> walk(plan_, first_walk_ + threadIdx.x / A::width);
    const unsigned slot = threadIdx.x % A::width;
    const int64_t plane = plan_.inner.divide(walk.column + slot).quotient;
    const int64_t channel = plan_.channels.divide(plane).remainder;
    const int64_t group = plan_.group_size.divide(channel).quotient;
    return {first_walk_ * A::width + threadIdx.x,
            walk.first + slot,
            walk.rows,
            walk.sample,
            channel,
            group,
            walk.sample * plan_.groups + group};
  }

  // Gives each keeper the sums of its column's values over the block's threads.
  template <int N>
  __device__ __forceinline__ void sum_down(const Values (&values)[N], Real (&totals)[N]) {
    const unsigned pitch = across() + 1,
                   size = pitch * plan_.down;  // padded against bank conflicts
#pragma unroll
    for (int n = 0; n < N; ++n)
      free_[n * size + level() * pitch + side()] = Staged::from(values[n]);
    __syncthreads();
    const Real* const column = free_->values + threadIdx.x;
    free_ += N * size;
    Real parts[N][4] = {};
    if (keeps_a_column()) {
#pragma unroll 2
      for (int level = 0; level < plan_.down; level += 4) {
#pragma unroll
        for (int i = 0; i < N * 4; ++i) {
          parts[i / 4][i % 4] += column[(i / 4 * size + (level + i % 4) * pitch) * A::width];
        }
      }
    }
#pragma unroll
    for (int n = 0; n < N; ++n)
      totals[n] = (parts[n][0] + parts[n][1]) + (parts[n][2] + parts[n][3]);
  }

  // Gives each thread what the keepers of its columns have prepared: a struct of Reals.
  template <class Prepared>
  __device__ __forceinline__ void from_keepers(const Prepared& mine, Prepared (&theirs)[A::width]) {
    constexpr int N = sizeof(Prepared) / sizeof(Real);
    Real fields[A::width][N];
    memcpy(fields[0], &mine, sizeof mine);
    if (threadIdx.x < across() * A::width) {
#pragma unroll
      for (int n = 0; n < N; ++n)
        reinterpret_cast<Real*>(free_ + n * across())[threadIdx.x] = fields[0][n];
    }
    __syncthreads();
#pragma unroll
    for (int n = 0; n < N; ++n) {
      const Staged pack = load_whole<Staged>(free_ + n * across() + side());
#pragma unroll
      for (int i = 0; i < A::width; ++i) fields[i][n] = pack[i];
    }
    memcpy(static_cast<void*>(theirs), fields, sizeof fields);
    free_ += N * across();
  }

  Share share;

 private:
  __device__ __forceinline__ unsigned across() const { return 1u << plan_.across_log2; }
  __device__ __forceinline__ unsigned side() const { return threadIdx.x & (across() - 1); }
  __device__ __forceinline__ int level() const { return threadIdx.x >> plan_.across_log2; }

  const StripPlan& plan_;
  int64_t first_walk_, first_;
  Staged* free_;  // shared memory that no call has used yet
};

}  // namespace pynorm::cuda
