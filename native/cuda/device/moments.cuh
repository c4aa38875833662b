// From values to statistics. Threads that stream data work in Real, and float64 arithmetic is left
// to the merge and to the slow path.
#pragma once

#include "normalizer.cuh"
#include "team.cuh"
#include "tile.cuh"

namespace pynorm::cuda {

template <class Real>
struct Count {
  Real value, inverse;

  PYNORM_INLINE static Count of(Real value) { return {value, value == 0 ? 0 : 1 / value}; }

  // sum / count, exact whenever the quotient is representable, as it is for constant data.
  __device__ __forceinline__ Real mean_of(Real sum) const {
    const Real guess = sum * inverse;
    return fma(fma(-guess, value, sum), inverse, guess);
  }
};

// Sums of d and of d², with d = x * scale - centre. The centre only has to be near the mean, since
// the sum of d corrects it. The scale is 1 unless the squares left float32's range.
template <class Real>
struct Deviations {
  Real scale = 1, centre = 0, sum = 0, squares = 0;

  // Whether the squares have left float32's range. Around a centre of magnitude 1 or more, distinct
  // values are too far apart for their squares to underflow.
  __device__ __forceinline__ bool out_of_range(Real least_squares) const {
    return std::is_same_v<Real, float> &&
           !(squares < Real(0x1p126) && (squares >= least_squares || fabs(centre) >= 1));
  }

  // Picks a scale under which the sums are in range, and says whether to take them again.
  __device__ __forceinline__ bool rescale(Real least_squares) {
    if (scale != 1 || !out_of_range(least_squares)) return false;
    scale = squares < 1 ? grow : shrink;
    return true;
  }

  // The mean is centre + step + fine_step, and the squares are of deviations from that.
  struct Corrected {
    Real step, fine_step, squares;
  };

  // Nearly constant values lie closer to each other than the centre does to their mean. The mean
  // and the squares then suffer cancellation, so both use the remainder of the division.
  __device__ __forceinline__ Corrected corrected(Count<Real> count, bool centred) const {
    if (!centred) return {0, 0, squares};
    const Real step = count.mean_of(sum), lost = fma(-step, count.value, sum);
    const Real around_mean = fma(-step, lost, fma(-sum, step, squares));
    return {step, lost * count.inverse, around_mean < 0 ? 0 : around_mean};
  }

  __device__ __forceinline__ Moments moments(Count<Real> count, bool centred) const {
    const Corrected c = corrected(count, centred);
    const double unscale = scale == 1 ? 1 : scale == grow ? 1 / double{grow} : 1 / double{shrink};
    return {count.value, (double{centre} + c.step + c.fine_step) * unscale,
            c.squares * unscale * unscale};
  }

 private:
  static constexpr float shrink = 0x1p-80f, grow = 0x1p90f;
};

// Where a forward call's statistics go. Any array may be absent.
struct StatisticsOutput {
  Scaling scaling;
  double *mean, *rstd;
  Vector running_mean{}, running_var{};
  double momentum = 0;
  bool unbiased = false;
  double* variance = nullptr;

  PYNORM_INLINE bool keeps_moments() const {
    return running_mean.data || running_var.data || variance;
  }

  __device__ __forceinline__ Statistic from(const Moments& moments) const {
    return {moments.mean, scaling.rstd(moments.m2)};
  }

  __device__ __forceinline__ void store(int64_t index, Statistic statistic) const {
    if (mean) mean[index] = statistic.mean;
    if (rstd) rstd[index] = statistic.rstd;
  }

  // The running statistics before an update. Their loads stay in flight until keep() needs them.
  struct Running {
    Scalar mean, variance;
  };
  __device__ __forceinline__ Running running(int64_t index) const {
    return {{running_mean, index}, {running_var, index}};
  }

  __device__ __forceinline__ void keep(int64_t index, const Running& old,
                                       const Moments& batch) const {
    if (variance) variance[index] = batch.count == 0 ? 0 : batch_variance(batch, false);
    if (!(batch.count > (unbiased && running_var.data ? 1 : 0))) return;
    const auto update = [&](Vector array, const Scalar& before, double value) {
      if (array.data) write(array, index, running_average(before.as<double>(), value, momentum));
    };
    update(running_mean, old.mean, batch.mean);
    update(running_var, old.variance, batch_variance(batch, unbiased));
  }
};

// What a forward kernel needs to find its statistics, with the host's share of the arithmetic done.
template <class Real>
struct StatisticsPlan {
  StatisticsPlan(const StatisticsOutput& output, int64_t values)
      : output(output),
        count(Count<Real>::of(values)),
        rstd_at_floor(output.scaling.rstd(0)),
        factor(static_cast<Real>(output.scaling.factor)),
        is_stored(output.mean || output.rstd) {
    const Scaling& scaling = output.scaling;
    floor = static_cast<Real>(scaling.clamped ? scaling.eps * scaling.eps : scaling.eps);
    added = scaling.clamped ? 0 : floor;
    const bool tiny_matters =
        floor < 0x1p-90 || output.variance ||
        (output.running_var.data && output.running_var.dtype == DType::float64);
    least_squares = tiny_matters ? 0x1p-64 : 0;
  }

  StatisticsOutput output;
  Count<Real> count;
  double rstd_at_floor;
  Real factor, added, floor;  // rstd = 1 / sqrt(max(squares * factor + added, floor))
  bool is_stored;
  Real least_squares;  // zero unless squares that underflow would show in a result

  Step step = Step::whole;
  Moments* partials = nullptr;              // written by Step::reduce, one for each part of a team
  Normalizer<Real>* normalizers = nullptr;  // read by Step::apply
};

// What a forward kernel is compiled for: a feature norm without a mean (uncentred), with one
// (centred) or either (features); or a channel norm with a mean (centred_channels) or either
// (channels).
enum class Norms { uncentred, centred, features, centred_channels, channels };

template <Norms Of, class Real>
__device__ __forceinline__ bool is_centred(const StatisticsPlan<Real>& plan) {
  return Of == Norms::features || Of == Norms::channels ? plan.output.scaling.centred
                                                        : Of != Norms::uncentred;
}

// The pack of gate factors for a kernel that has no gate: all ones.
struct Ungated {
  __device__ __forceinline__ Ungated operator()(int /*round*/) const { return {}; }
  __device__ __forceinline__ float operator[](int /*slot*/) const { return 1; }
};

// The sums of S statistics over a team's tiles, or over one block's part where the team is split.
// In a norm without a mean, the values are multiplied by the gate's pack factors_of(round) after
// they have been scaled into range.
template <Norms Of, int S, class Tile, class Team, class Real, class Factors>
__device__ __forceinline__ void sum_deviations(Team& team, Tile& x, Count<Real> count,
                                               const StatisticsPlan<Real>& plan,
                                               Deviations<Real> (&d)[S], Factors factors_of) {
  constexpr int N = Of == Norms::uncentred ? 1 : 2;
  const auto any = [&](auto condition) {
    bool found = false;
#pragma unroll
    for (int s = 0; s < S; ++s) found |= condition(d[s]);
    return __any_sync(all_lanes, found);
  };
  do {
    if (is_centred<Of>(plan)) {
      Real sums[S][1] = {};
      sum_tile(x, sums, [&](int round) {
        return
            [&, pack = x[round]](int i, Real* sum) { *sum = fma(pack[i], d[i % S].scale, *sum); };
      });
      team.sum(sums);
#pragma unroll
      for (int s = 0; s < S; ++s) d[s].centre = sums[s][0] * count.inverse;
    }
    Real sums[S][N] = {};
    sum_tile(x, sums, [&](int round) {
      return [&, pack = x[round], factors = factors_of(round)](int i, Real* sum) {
        const Real deviation = fma(pack[i], d[i % S].scale, -d[i % S].centre) * factors[i];
        sum[0] = fma(deviation, deviation, sum[0]);
        if constexpr (N == 2) sum[1] += deviation;
      };
    });
    team.sum(sums);
#pragma unroll
    for (int s = 0; s < S; ++s) d[s].squares = sums[s][0], d[s].sum = N == 2 ? sums[s][N - 1] : 0;
  } while (any([&](auto& each) { return each.out_of_range(plan.least_squares); }) &&
           any([&](auto& each) { return each.rescale(plan.least_squares); }));
}

template <class Real>
PYNORM_SLOW_PATH Normalizer<Real> conclude_in_float64(Deviations<Real> d,
                                                      const StatisticsPlan<Real>& plan,
                                                      int64_t index, bool writes) {
  const Statistic statistic = plan.output.from(d.moments(plan.count, plan.output.scaling.centred));
  if (writes) plan.output.store(index, statistic);
  return normalizer_for<Real>(statistic);
}

// Turns a whole statistic's sums into its normalizer, and stores it if this thread `writes`. With
// `as_stored`, the result has the very bits that the backward call will derive.
template <Norms Of, class Real>
__device__ __forceinline__ Normalizer<Real> conclude(const Deviations<Real>& d,
                                                     const StatisticsPlan<Real>& plan,
                                                     int64_t index, bool writes, bool as_stored) {
  if constexpr (std::is_same_v<Real, float>) {
    const auto [step, fine_step, squares] = d.corrected(plan.count, is_centred<Of>(plan));
    const float under_root = fmaxf(fma(squares, plan.factor, plan.added), plan.floor);
    if (d.scale == 1 && under_root >= 0x1p-100f && under_root <= 0x1p126f) {
      const float centre = d.centre + step, rest = (d.centre - centre) + step + fine_step;
      const float rstd = quick_rsqrt(under_root);
      if (writes || as_stored) {
        // At the floor, the exact rstd is stored, since the backward pass recognizes a clamped norm
        // by it.
        const Statistic statistic{double{centre} + rest,
                                  under_root == plan.floor ? plan.rstd_at_floor : rstd};
        if (writes) plan.output.store(index, statistic);
        if (as_stored) return normalizer_for<float>(statistic);
      }
      return {1, centre, rstd, -rest * rstd};
    }
  }
  return conclude_in_float64(d, plan, index, writes);
}

template <class Real>
PYNORM_SLOW_PATH void store_partial(Moments* partial, Deviations<Real> d, Count<Real> count,
                                    bool centred) {
  *partial = d.moments(count, centred);
}

template <class Real>
PYNORM_SLOW_PATH void keep_moments(Deviations<Real> d, const StatisticsPlan<Real>& plan,
                                   int64_t index) {
  plan.output.keep(index, plan.output.running(index), d.moments(plan.count, true));
}

// The adjacent statistics that a thread's tile belongs to.
struct Owned {
  int64_t first;
  int count;
  int values;  // of each statistic, in this tile
};

// What a forward kernel does between requesting x and storing y. Returns false in Step::reduce,
// which has no y. Only channel norms have running statistics, and may need results `as_stored`.
template <Norms Of, int S, class Tile, class Team, class Real, class Factors = Ungated>
__device__ __forceinline__ bool find_normalizers(Team& team, Tile& x, const Teams& teams,
                                                 const StatisticsPlan<Real>& plan, Owned owned,
                                                 Normalizer<Real> (&normalizers)[S],
                                                 bool as_stored = false, Factors factors_of = {}) {
  const Step step = Tile::in_registers ? Step::whole : plan.step;
  if (step == Step::apply) {
#pragma unroll
    for (int s = 0; s < S; ++s) {
      if (s < owned.count) normalizers[s] = plan.normalizers[owned.first + s];
    }
    x.await();
    return true;
  }
  Count<Real> count = plan.count;
  if (step == Step::reduce) {
    Real values[] = {static_cast<Real>(owned.values)};
    team.sum(values);
    count = Count<Real>::of(values[0]);
  }
  x.await();
  Deviations<Real> d[S];
  sum_deviations<Of>(team, x, count, plan, d, factors_of);
#pragma unroll
  for (int s = 0; s < S; ++s) {
    const int64_t index = owned.first + s;
    const bool leads = s < owned.count && team.member() == 0, writes = leads && team.part == 0;
    if (step == Step::whole) {
      normalizers[s] = conclude<Of>(d[s], plan, index, writes && plan.is_stored, as_stored);
      if (Of >= Norms::centred_channels && writes && plan.output.keeps_moments())
        keep_moments(d[s], plan, index);
    } else if (leads) {
      store_partial(plan.partials + index * teams.parts.value() + team.part, d[s], count,
                    is_centred<Of>(plan));
    }
  }
  return step == Step::whole;
}

}  // namespace pynorm::cuda
