// Channel norms where channels alternate in memory: channels last, and batches of tiny planes. Each
// direction reduces strips to partial results, merges those, and applies.
#pragma once

#include "strip.cuh"

namespace pynorm::cuda {

// Rows that a thread has in flight, of x alone or of each of x and dy.
template <class A>
constexpr int rows_in_flight = A::width == 1 ? 8 : 4;

// z = deviation * gain + shift, with weight and bias folded in.
template <class Real>
__device__ __forceinline__ Normalizer<Real> folded(Normalizer<Real> balanced, Affine<Real> affine) {
  return {balanced.scale, balanced.centre, balanced.gain * affine.weight, affine(balanced.shift)};
}

// For a column whose squares left float32's range.
PYNORM_SLOW_PATH void store_moments_in_float64(Moments* partial, Vector x, int64_t first,
                                               int64_t step, int rows) {
  const double centre = read<double>(x, first);
  Deviations<double> d{1, centre};
  with_dtype(x.dtype, [&](auto tag) {
    const auto* const values = static_cast<const Pack<typename decltype(tag)::type, 1>*>(x.data);
#pragma unroll 4
    for (int row = 0; row < rows; ++row) {
      const double deviation = values[first + row * step][0] - centre;
      d.sum += deviation, d.squares = fma(deviation, deviation, d.squares);
    }
  });
  *partial = d.moments(Count<double>::of(rows), true);
}

// Each thread centres on the mean of its first rows, so nothing waits before the stream starts.
// Those are at least an eighth of its rows, which bounds how far off the centre can be.
template <class A, class Real = typename A::Real>
__global__ void __launch_bounds__(strip_block, 3)
    interleaved_moments_kernel(const Vector array, const StripPlan plan, Moments* const partials,
                               const Real least_squares) {
  constexpr int width = A::width, at_once = 8;
  Strip<A> strip(plan, Step::reduce);
  const int rows = strip.share.packs;
  const Line<A> line = strip.line(array);
  wait_for_previous_kernel();

  Real centres[1][width] = {}, sums[2][width] = {};
#pragma unroll 1
  for (int first = 0; first < rows; first += at_once) {
    typename A::Held x[at_once];
    line.load(strip.share, first, x);
    if (first == 0) {
      const Real inverse = Count<Real>::of(min(rows, at_once)).inverse;
#pragma unroll
      for (int i = 0; i < width; ++i) {
#pragma unroll
        for (int n = 0; n < at_once; ++n) centres[0][i] += x[n][i];
        centres[0][i] *= inverse;
      }
    }
    // Results wider than 16 bits need short chains of additions, and their narrower packs leave
    // registers for the partial sums.
    Real parts[2][width] = {};
    auto& to = width < 8 ? parts : sums;
#pragma unroll
    for (int n = 0; n < at_once; ++n) {
      if (n >= rows - first) break;
      x[n].keep_packed();
#pragma unroll
      for (int i = 0; i < width; ++i) {
        const Real deviation = x[n][i] - centres[0][i];
        to[0][i] += deviation, to[1][i] = fma(deviation, deviation, to[1][i]);
      }
    }
#pragma unroll
    for (int i = 0; i < width && width < 8; ++i)
      sums[0][i] += parts[0][i], sums[1][i] += parts[1][i];
  }

  // Shifts each thread's sums to a centre that is common to the block.
  const Column column = strip.keeps_a_column() ? strip.kept_column() : Column{};
  Real common[1], commons[width], totals[2];
  strip.sum_down(centres, common);
  common[0] *= Count<Real>::of(min(column.rows, plan.down)).inverse;
  strip.from_keepers(common[0], commons);
#pragma unroll
  for (int i = 0; i < width; ++i) {
    const Real step = centres[0][i] - commons[i], moved = fma(Real(rows), step, sums[0][i]);
    sums[1][i] = fma(step, sums[0][i] + moved, sums[1][i]), sums[0][i] = moved;
  }
  strip.sum_down(sums, totals);
  if (!strip.keeps_a_column()) return;

  const Deviations<Real> d{1, common[0], totals[0], totals[1]};
  if (column.rows > 0 && d.out_of_range(least_squares)) {
    store_moments_in_float64(partials + column.partial, array, column.first, plan.matrix.columns,
                             column.rows);
  } else {
    store_partial(partials + column.partial, d, Count<Real>::of(column.rows), true);
  }
}

// Calls prepare() once the first rows are in flight, and visit(round, first, last, skip) for each
// of a thread's rows, with its pack of each array. A plain kernel keeps the rows in registers.
template <class A, int Arrays, class Prepare, class Visit>
__device__ __forceinline__ std::enable_if_t<!A::fused> stream_rows(const Strip<A>& strip,
                                                                   const Vector (&arrays)[Arrays],
                                                                   Vector /*skip*/, Prepare prepare,
                                                                   Visit visit) {
  constexpr int at_once = rows_in_flight<A>;
  typename A::Held packs[Arrays][at_once];
  const auto load = [&](int first) {
#pragma unroll
    for (int a = 0; a < Arrays; ++a) strip.line(arrays[a]).load(strip.share, first, packs[a]);
  };
  load(0);
  prepare();
#pragma unroll 1
  for (int first = 0; first < strip.share.packs; load(first += at_once)) {
#pragma unroll
    for (int n = 0; n < at_once; ++n) {
      if (n >= strip.share.packs - first) break;
      visit(first + n, packs[0][n], packs[Arrays - 1][n], typename A::Held{});
    }
  }
}

// A fused kernel keeps the rows in shared-memory tiles, where a 16-bit array takes half the room of
// a float32 one.
template <class A, int Arrays, class Prepare, class Visit>
__device__ __forceinline__ std::enable_if_t<A::fused> stream_rows(const Strip<A>& strip,
                                                                  const Vector (&arrays)[Arrays],
                                                                  Vector skip, Prepare prepare,
                                                                  Visit visit) {
  const int at_once = strip.tile_rows();
  char* shared = shared_memory();
  const Share none{0, A::width, A::width};
  SharedTile<A> x(none, at_once, shared, arrays[0].dtype),
      last(none, Arrays > 1 ? at_once : 0, shared, arrays[Arrays - 1].dtype);
  OptionalTile<A> skips(none, at_once, shared, skip);
  const auto request = [&](int first) {
    const int rows = min(strip.share.packs - first, at_once);
    const auto fill = [&](auto& tile, Vector array) {
      Line<A> line = strip.line(array);
      line.skip_rounds(first);
      tile.share.packs = rows;
      tile.request(line);
    };
    fill(x, arrays[0]), fill(skips, skip);
    if (Arrays > 1) fill(last, arrays[Arrays - 1]);
  };
  request(0);
  prepare();
#pragma unroll 1
  for (int first = 0; first < strip.share.packs; request(first += at_once)) {
    x.await();
    x.each([&](int n, int) { visit(first + n, x[n], Arrays > 1 ? last[n] : x[n], skips[n]); });
  }
}

template <class A, class Real = typename A::Real>
__global__ void __launch_bounds__(strip_block, A::fused ? 2 : 3)
    interleaved_output_kernel(const ChannelForward problem, const StripPlan plan,
                              const ChannelActivator<A> activator,
                              const Normalizer<Real>* const normalizers) {
  Strip<A> strip(plan, Step::apply);
  const Column column = strip.keeps_a_column() ? strip.kept_column() : Column{};
  const Line<A> y = strip.line(problem.y);
  wait_for_previous_kernel();

  Normalizer<Real> to_z[A::width];
  const auto prepare = [&] {
    Normalizer<Real> mine;
    if (strip.keeps_a_column()) {
      const ChannelParameters<A> parameters(problem, column);
      const auto normalize = load_whole<Normalizer<Real>>(normalizers + column.statistic);
      mine = folded(normalize.balanced(), parameters.affine());
    }
    strip.from_keepers(mine, to_z);
  };
  stream_rows(strip, {problem.x}, problem.skip, prepare,
              [&](int round, const auto& x, const auto&, const auto& skip) {
                Real z[A::width];
#pragma unroll
                for (int i = 0; i < A::width; ++i) z[i] = to_z[i](x[i]);
                activator.forward(z, skip);
                y.store(round, A::width, z);
              });
}

template <class Real>
__device__ __forceinline__ Normalizer<Real> balanced_normalizer(const ChannelBackward& problem,
                                                                const Column& column) {
  return normalizer_for<Real>(read_statistic(problem.mean, problem.rstd, column.statistic))
      .balanced();
}

// Threads sum dy and dy * deviation. The column's keeper (see strip.cuh) turns the second into the
// sum of dy * x̂.
template <class A, class Real = typename A::Real>
__global__ void __launch_bounds__(strip_block, 2)
    interleaved_sums_kernel(const ChannelBackward problem, const StripPlan plan,
                            const ChannelActivator<A> activator, const PartialSums<Real> partials) {
  constexpr int width = A::width;
  Strip<A> strip(plan, Step::reduce);
  const Column column = strip.keeps_a_column() ? strip.kept_column() : Column{};
  wait_for_previous_kernel();

  Normalizer<Real> normalize, to_z[width];
  const auto prepare = [&] {
    Normalizer<Real> mine;
    if (strip.keeps_a_column()) {
      const ChannelParameters<A> parameters(problem, column);
      normalize = balanced_normalizer<Real>(problem, column);
      mine = folded(normalize, parameters.affine());
    }
    strip.from_keepers(mine, to_z);
  };
  Real sums[2][width] = {}, totals[2];
  const auto add = [&](int, const auto& x, const auto& dy, const auto& skip) {
    Real deviations[width], g[width];
#pragma unroll
    for (int i = 0; i < width; ++i) deviations[i] = to_z[i].deviation(x[i]), g[i] = dy[i];
    activator.backward(g, skip,
                       [&](int i) { return fma(deviations[i], to_z[i].gain, to_z[i].shift); });
#pragma unroll
    for (int i = 0; i < width; ++i)
      sums[0][i] += g[i], sums[1][i] = fma(g[i], deviations[i], sums[1][i]);
  };
  stream_rows(strip, {problem.x, problem.dy}, needed_skip(problem), prepare, add);
  strip.sum_down(sums, totals);
  totals[1] = fma(totals[1], normalize.gain, totals[0] * normalize.shift);
  if (strip.keeps_a_column()) partials.store(column.partial, totals);
}

// dx = scale * (dy * gain + deviation * slope + constant), with the scale and gain that give z.
template <class Real>
struct ToDx {
  Real scale, centre, gain, shift, slope, constant;

  __device__ __forceinline__ Normalizer<Real> to_z() const { return {scale, centre, gain, shift}; }
};

template <class A, class Real = typename A::Real>
__global__ void __launch_bounds__(strip_block, 2)
    interleaved_dx_kernel(const ChannelBackward problem, const StripPlan plan,
                          const ChannelActivator<A> activator,
                          const Correction<Real>* const corrections) {
  constexpr int width = A::width;
  Strip<A> strip(plan, Step::apply);
  const Column column = strip.keeps_a_column() ? strip.kept_column() : Column{};
  const Line<A> dx = strip.line(problem.dx);
  wait_for_previous_kernel();

  ToDx<Real> to_dx[width];
  const auto prepare = [&] {
    ToDx<Real> mine{};
    if (strip.keeps_a_column()) {
      const ChannelParameters<A> parameters(problem, column);
      const auto correct = corrections ? corrections[column.statistic] : Correction<Real>{};
      const auto normalize = balanced_normalizer<Real>(problem, column);
      const auto to_z = folded(normalize, parameters.affine());
      mine = {to_z.scale,
              to_z.centre,
              to_z.gain,
              to_z.shift,
              -(correct.slope * normalize.gain) * normalize.gain,
              correct(0, normalize.shift) * normalize.gain};
    }
    strip.from_keepers(mine, to_dx);
  };
  const auto apply = [&](int round, const auto& x, const auto& dy, const auto& skip) {
    Real g[width], values[width];
#pragma unroll
    for (int i = 0; i < width; ++i) g[i] = dy[i];
    activator.backward(g, skip, [&](int i) { return to_dx[i].to_z()(x[i]); });
#pragma unroll
    for (int i = 0; i < width; ++i) {
      const ToDx<Real>& to = to_dx[i];
      // Frozen statistics need no correction, and an x that is not finite must not spoil dx.
      const Real correction =
          problem.has(Stages::frozen) ? 0 : fma(to.to_z().deviation(x[i]), to.slope, to.constant);
      values[i] = fma(g[i], to.gain, correction) * to.scale;
    }
    if (!A::fused || problem.dx.data)
      store_or_add(dx, problem.accumulate_dx, strip.share, round, width, values);
    if (A::fused && problem.dskip.data) {
      store_or_add(strip.line(problem.dskip), problem.accumulate_dskip, strip.share, round, width,
                   g);
    }
  };
  stream_rows(strip, {problem.x, problem.dy}, needed_skip(problem), prepare, apply);
}

template <class A>
class Interleaved {
 public:
  using Real = typename A::Real;

  // The moments depend on x alone, so a plain kernel finds them even in a fused call.
  Interleaved(const ChannelForward& problem, const Queue& queue)
      : queue_(queue),
        shape_(problem.shape),
        reducing_(reducing(A::width == 1 ? 1 : pack_bytes / size_of_float(problem.x.dtype))),
        applying_(tiled(applying(launch_table.output_rows), problem.x, problem.skip)) {}
  Interleaved(const ChannelBackward& problem, const Queue& queue)
      : queue_(queue),
        shape_(problem.shape),
        reducing_(tiled(reducing(A::width), problem.x, problem.dy, needed_skip(problem))),
        applying_(
            tiled(applying(launch_table.dx_rows), problem.x, problem.dy, needed_skip(problem))) {}

  bool holds_a_group() const { return false; }
  ChannelShape moments_shape() const { return reducing_.partials(shape_); }
  ChannelShape sums_shape() const { return reducing_.partials(shape_); }

  void launch(const ChannelForward& problem, const StatisticsPlan<Real>& statistics) const {
    if (statistics.step == Step::reduce) {
      queue_.launch(moments_kernel(problem.x.dtype), reducing_.grid<Real>(3, 1), problem.x,
                    reducing_, statistics.partials, statistics.least_squares);
    } else {
      queue_.launch(interleaved_output_kernel<A>, applying_.grid<Real>(0, 4), problem, applying_,
                    ChannelActivator<A>(problem), statistics.normalizers);
    }
  }
  void launch(const ChannelBackward& problem, Step step, const ChannelSums<Real>& scratch) const {
    if (step == Step::reduce) {
      queue_.launch(interleaved_sums_kernel<A>, reducing_.grid<Real>(2, 4), problem, reducing_,
                    ChannelActivator<A>(problem), scratch.partials);
    } else {
      queue_.launch(interleaved_dx_kernel<A>, applying_.grid<Real>(0, 6), problem, applying_,
                    ChannelActivator<A>(problem), scratch.corrections);
    }
  }

 private:
  static auto moments_kernel([[maybe_unused]] DType dtype) {
    if constexpr (A::width == 1) {
      return interleaved_moments_kernel<OneByOne<Real>>;
    } else {
      return dtype == DType::float32   ? interleaved_moments_kernel<Aligned<float>>
             : dtype == DType::float16 ? interleaved_moments_kernel<Aligned<__half>>
                                       : interleaved_moments_kernel<Aligned<__nv_bfloat16>>;
    }
  }

  template <class... Arrays>
  static StripPlan tiled(const StripPlan& plan, const Arrays&... arrays) {
    return A::fused ? plan.with_tiles(bytes_per_round<A>(arrays...)) : plan;
  }

  StripPlan applying(int rows) const { return {shape_, A::width, rows * (A::width == 1 ? 4 : 1)}; }

  // More rows per thread leave fewer partial results, but the grid should keep at least two waves
  // of blocks.
  StripPlan reducing(int width) const {
    constexpr int64_t blocks_per_wave = 3, waves = 2;
    const int64_t threads = waves * blocks_per_wave * queue_.device().multiprocessors * strip_block;
    return {shape_, width,
            std::clamp<int64_t>(entries(shape_) / width / threads / 8 * 8,
                                launch_table.fewest_reduced_rows, launch_table.most_reduced_rows)};
  }

  const Queue& queue_;
  ChannelShape shape_;
  StripPlan reducing_, applying_;
};

}  // namespace pynorm::cuda
