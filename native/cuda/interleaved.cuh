// Channel norms where channels alternate in memory: channels last, and batches of tiny planes.
//
// A sample is a matrix whose every column belongs to one channel. A thread keeps one pack of
// columns and walks down the rows, and a team covers a chunk of rows. With few channels, several
// rows are folded into one, so that three channels are read in whole packs too.
#pragma once

#include <numeric>

#include "channel.cuh"

namespace pynorm::cuda {

struct InterleavedPlan {
  // At most this many additions in Real before a sum goes on in float64.
  static constexpr int64_t max_rows_per_thread = 64;
  // Enough to pay for reading each channel's parameters.
  static constexpr int64_t usual_rows_per_thread = 16;

  // Lanes side by side in a row: a 128-byte line of packs, or a warp of single values.
  static constexpr int lanes_across(int width) { return width == 1 ? warp_size : 8; }

  // Rows are folded until they end on a line, where enough of them remain.
  static int64_t fold_for(const ChannelShape& shape, int width) {
    const int64_t line = lanes_across(width) * width;
    const int64_t fold = line / std::gcd(shape.channels * shape.inner, line);
    return shape.outer >= fold * usual_rows_per_thread ? fold : 1;
  }

  static bool has_whole_packs(const ChannelShape& shape, int width) {
    const int64_t row = shape.channels * shape.inner;
    return row * fold_for(shape, width) % width == 0 && row * shape.outer % width == 0;
  }

  // Fewer than usual only to fill the device, and more only while that leaves many waves of blocks,
  // so that the idle share of the last wave is small.
  static int64_t rows_per_thread_for(int64_t all_packs, const Device& device) {
    constexpr int64_t blocks_per_wave = 2, many_waves = 8, fewest_rows = 4;
    const int64_t one_wave = all_packs / (blocks_per_wave * device.multiprocessors * usual_block);
    return one_wave < usual_rows_per_thread
               ? std::max(one_wave, fewest_rows)
               : std::clamp(one_wave / many_waves, usual_rows_per_thread, max_rows_per_thread);
  }

  InterleavedPlan(const ChannelShape& shape, int width, const Device& device)
      : shape(shape),
        fold(fold_for(shape, width)),
        columns(shape.channels * shape.inner * fold),
        rows(shape.outer / fold),
        last_row_columns(shape.outer % fold * shape.channels * shape.inner),
        packs(columns / width),
        inner(shape.inner),
        channels(shape.channels),
        group_size(shape.group_size()) {
    const int64_t all_rows = std::max<int64_t>(ceil_div(shape.outer, fold), 1);
    const int64_t members =
        std::min<int64_t>(next_power_of_two(ceil_div(all_rows, usual_rows_per_thread)),
                          usual_block / lanes_across(width));
    const int64_t rows_per_thread =
        rows_per_thread_for(shape.samples * all_rows * packs.value(), device);
    chunks = Divisor(ceil_div(all_rows, members * rows_per_thread));
    chunk_rows = ceil_div(all_rows, chunks.value());
    teams = Teams(shape.samples * chunks.value() * packs.value(), members, lanes_across(width), {});
  }

  // One partial result per chunk and column.
  ChannelShape partials() const {
    return {shape.samples, chunks.value() * fold, shape.channels, shape.inner, shape.groups};
  }

  ChannelShape shape;
  int64_t fold, columns;
  int64_t rows, last_row_columns;  // whole rows, and what folding leaves over
  int64_t chunk_rows;
  Divisor packs, chunks, inner, channels, group_size;
  Teams teams;
};

// A thread's columns and rows.
template <class A>
class Strip {
  static constexpr int tile_rows = A::size / A::width;

 public:
  __device__ __forceinline__ Strip(const InterleavedPlan& plan, int64_t team)
      : plan_(plan), active_(team < plan.teams.count) {
    const Division pack = plan.packs.divide(team);
    const Division chunk = plan.chunks.divide(pack.quotient);
    sample_ = chunk.quotient;
    column_ = pack.remainder * A::width;
    const int64_t first_row = chunk.remainder * plan.chunk_rows;
    const int64_t rows_left = plan.rows + (column_ < plan.last_row_columns) - first_row;
    const bool has_rows = active_ && rows_left > 0;
    team_rows_ = has_rows ? (rows_left < plan.chunk_rows ? rows_left : plan.chunk_rows) : 0;
    rows_ = (team_rows_ + blockDim.y - 1 - threadIdx.y) / blockDim.y;
    offset_ = sample_ * (plan.rows * plan.columns + plan.last_row_columns) +
              (first_row + threadIdx.y) * plan.columns + column_;
  }

  __device__ __forceinline__ bool active() const { return active_; }
  __device__ __forceinline__ int team_rows() const { return team_rows_; }

  // Calls visit(tile, offset) for all of this thread's rows.
  template <class Visit>
  __device__ __forceinline__ void each_tile(Visit visit) const {
#pragma unroll 1
    for (int row = 0; row < rows_; row += tile_rows) {
      visit(Tile<A>{0, row_step(), (rows_ - row) * A::width}, offset_ + row * row_step());
    }
  }

  // Calls visit(tile, offset) once, for a tile's worth of rows that are spread evenly.
  template <class Visit>
  __device__ __forceinline__ void sample_tile(Visit visit) const {
    const int spacing = rows_ > tile_rows ? rows_ / tile_rows : 1;
    const int rows = rows_ > tile_rows ? tile_rows : rows_;
    visit(Tile<A>{0, spacing * row_step(), rows * A::width}, offset_);
  }

  // Reads the channel of each column, and calls visit(column, index of its statistic).
  template <class Real, class Visit>
  __device__ __forceinline__ void read_channels(const ChannelProblem& problem, const double* mean,
                                                const double* rstd,
                                                Channel<Real> (&channels)[A::width],
                                                Visit visit) const {
    if (!active_) return;
#pragma unroll
    for (int w = 0; w < A::width; ++w) {
      const int64_t plane = plan_.inner.divide(column_ + w).quotient;
      const int64_t channel = plan_.channels.divide(plane).remainder;
      const int64_t group = plan_.group_size.divide(channel).quotient;
      const int64_t statistic = sample_ * plan_.shape.groups + group;
      channels[w].normalize = Normalizer<Real>(read_statistic(mean, rstd, statistic));
      channels[w].read_parameters(problem, channel, group);
      visit(w, statistic);
    }
  }

 private:
  __device__ __forceinline__ int64_t row_step() const { return blockDim.y * plan_.columns; }

  const InterleavedPlan& plan_;
  bool active_;
  int64_t sample_, column_, offset_;
  int team_rows_, rows_;
};

template <class A>
using ColumnTeam = Team<typename A::Real, 2 * A::width>;

// A chunk is too large for registers, so its centre is the mean of a sample of its rows. That is
// at least an eighth of them, which bounds how far from the true mean the centre can be.
template <class A>
__global__ void __launch_bounds__(usual_block, 2)
    interleaved_moments_kernel(const Vector x, const InterleavedPlan plan,
                               Moments* const partials) {
  using Real = typename A::Real;
  constexpr int W = A::width;
  ColumnTeam<A> team(plan.teams);
  const Strip<A> strip(plan, team.index());

  Deviations<Real> d[W];
  for (bool again = true; team.any(again);) {
    Real sample[W + 1] = {};
    strip.sample_tile([&](const Tile<A>& tile, int64_t offset) {
      const Fetched<A> values = tile.fetch({x, offset});
#pragma unroll
      for (int i = 0; i < A::size; ++i) {
        sample[i % W] = fma(values[i], d[i % W].scale, sample[i % W]);
      }
      sample[W] = tile.count / W;
    });
    team.sum(sample);
#pragma unroll
    for (int w = 0; w < W; ++w) d[w].centre = sample[W] == 0 ? 0 : sample[w] / sample[W];

    Real sums[2 * W] = {};
    strip.each_tile([&](const Tile<A>& tile, int64_t offset) {
      const Fetched<A> values = tile.fetch({x, offset});
      Real tile_sums[2 * W] = {};  // added up first, to keep the chains of additions short
#pragma unroll
      for (int i = 0; i < A::size; ++i) {
        if (tile.holds(i)) d[i % W].add(values[i], tile_sums[i % W], tile_sums[W + i % W]);
      }
#pragma unroll
      for (int n = 0; n < 2 * W; ++n) sums[n] += tile_sums[n];
    });
    team.sum(sums);
    again = false;
#pragma unroll
    for (int w = 0; w < W; ++w) {
      d[w].sum = sums[w];
      d[w].squares = sums[W + w];
      again |= strip.team_rows() > 0 && d[w].rescale();
    }
  }

  if (!strip.active() || !team.leads_part()) return;
#pragma unroll
  for (int w = 0; w < W; ++w) {
    partials[team.index() * W + w] = d[w].moments(strip.team_rows(), true);
  }
}

template <class A>
__global__ void __launch_bounds__(usual_block, 2)
    interleaved_output_kernel(const ChannelForward problem, const InterleavedPlan plan,
                              const double* mean, const double* rstd) {
  const ColumnTeam<A> team(plan.teams, Step::apply);
  const Strip<A> strip(plan, team.index());
  Channel<typename A::Real> channels[A::width];
  strip.read_channels(problem, mean, rstd, channels, [](int, int64_t) {});
  strip.each_tile([&](const Tile<A>& tile, int64_t offset) {
    store_output(problem, tile, offset, tile.fetch({problem.x, offset}), channels);
  });
}

// Calls visit(run, offset, GradientTile) for all of a thread's rows.
template <class A, class Visit>
__device__ __forceinline__ void each_gradient_run(
    const ChannelBackward& problem, const Strip<A>& strip,
    const Channel<typename A::Real> (&channels)[A::width], Visit visit) {
  strip.each_tile([&](const Tile<A>& tile, int64_t offset) {
    const Fetched<A> x = tile.fetch({problem.x, offset}), dy = tile.fetch({problem.dy, offset});
    tile.each_run([&](const auto& run, int start) {
      using Gradient = GradientTile<typename A::Run, A::width>;
      visit(run, offset, Gradient(problem, x.run(start), dy.run(start), channels));
    });
  });
}

template <class A>
__global__ void __launch_bounds__(usual_block, 2)
    interleaved_sums_kernel(const ChannelBackward problem, const InterleavedPlan plan,
                            const PartialSums<typename A::Real> partials) {
  using Real = typename A::Real;
  constexpr int W = A::width;
  ColumnTeam<A> team(plan.teams);
  const Strip<A> strip(plan, team.index());
  Channel<Real> channels[W];
  strip.read_channels(problem, problem.mean, problem.rstd, channels, [](int, int64_t) {});

  Real sums[2 * W] = {};
  each_gradient_run(problem, strip, channels, [&](const auto& run, int64_t, const auto& g) {
#pragma unroll
    for (int i = 0; i < run_size; ++i) {
      if (!run.holds(i)) continue;
      sums[i % W] += g.dy[i];
      sums[W + i % W] = fma(g.dy[i], g.normalized[i], sums[W + i % W]);
    }
  });
  team.sum(sums);
  if (!strip.active() || !team.leads_part()) return;
#pragma unroll
  for (int w = 0; w < W; ++w) partials.store(team.index() * W + w, sums[w], sums[W + w]);
}

template <class A>
__global__ void __launch_bounds__(usual_block, 2)
    interleaved_dx_kernel(const ChannelBackward problem, const InterleavedPlan plan,
                          const Correction<typename A::Real>* const merged) {
  using Real = typename A::Real;
  const ColumnTeam<A> team(plan.teams, Step::apply);
  const Strip<A> strip(plan, team.index());
  Channel<Real> channels[A::width];
  Correction<Real> corrections[A::width] = {};
  strip.read_channels(problem, problem.mean, problem.rstd, channels, [&](int w, int64_t statistic) {
    if (!problem.frozen) corrections[w] = merged[statistic];
  });
  each_gradient_run(problem, strip, channels, [&](const auto& run, int64_t offset, const auto& g) {
    g.store_dx(problem, run, offset, channels, corrections);
  });
}

template <class A>
class Interleaved {
 public:
  using Real = typename A::Real;

  Interleaved(const ChannelProblem& problem, const Queue& queue)
      : queue_(queue),
        plan_(problem.shape, A::width, queue.device()),
        grid_(ColumnTeam<A>::grid(plan_.teams)) {}

  bool holds_a_group() const { return false; }
  ChannelShape moments_shape() const { return plan_.partials(); }
  ChannelShape sums_shape() const { return plan_.partials(); }

  void launch(const ChannelForward& problem, Step step,
              const ChannelForwardScratch& scratch) const {
    if (step == Step::reduce) {
      queue_.launch(interleaved_moments_kernel<A>, grid_, problem.x, plan_, scratch.partials);
    } else {
      queue_.launch(interleaved_output_kernel<A>, grid_, problem, plan_, scratch.statistics.mean,
                    scratch.statistics.rstd);
    }
  }
  void launch(const ChannelBackward& problem, Step step,
              const ChannelBackwardScratch<Real>& scratch) const {
    if (step == Step::reduce) {
      queue_.launch(interleaved_sums_kernel<A>, grid_, problem, plan_, scratch.partials);
    } else {
      queue_.launch(interleaved_dx_kernel<A>, grid_, problem, plan_, scratch.corrections);
    }
  }

 private:
  const Queue& queue_;
  InterleavedPlan plan_;
  Grid grid_;
};

}  // namespace pynorm::cuda
