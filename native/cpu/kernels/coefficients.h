// Turns float64 statistics into the coefficients of the per-element formulas.
//
// With the mean split as centre + rest, d = x - centre is exact or nearly so however large the
// mean is, and x̂, the pre-activation and the x term of dx are each one fused multiply-add of d.
#pragma once

#include <new>

#include "cpu/simd/math.h"
#include "read.h"
#include "stages.h"

namespace pynorm::cpu::PYNORM_ISA {

// Float32's range, with room for what the kernels multiply by. NaN is in range: it is NaN anyway.
constexpr double kLargest = 0x1p100, kSmallest = 0x1p-100;
inline Mask is_too_large(Doubles v) { return magnitude(v) > kLargest; }
inline Mask is_out_of_range(Doubles v) {
  return is_too_large(v) | ((magnitude(v) < kSmallest) & (v != 0));
}

// Calls check(i, lanes) on each vector of statistics, and says whether none was too wide for Real.
template <class Real, class Check>
bool for_each_statistic(const Tile& tile, int64_t* too_wide, Check check) {
  Mask found{};
  for_each_vector<double>(0, tile.statistics(), [&](int64_t i, auto lanes) {
    const Mask marks = zero_the_rest(check(i, lanes), lanes);
    if constexpr (std::is_same_v<Real, float>) {
      store(too_wide + i, marks, Full{});
      found |= marks;
    }
  });
  return !any(found);
}

// The statistic that a row starts with. Across, each further column has the next.
template <bool across>
int64_t statistic_of(const Tile& tile, int64_t depth, int64_t row) {
  return across ? depth * tile.width : row;
}

template <class Real, bool across>
class PerStatistic {
 public:
  // Returns the values as they were stored.
  Doubles set(int64_t i, Doubles v) {
    auto rounded = __builtin_convertvector(v, Pack<Real, kLanes<double>>);
    memcpy(values_ + i, &rounded, sizeof rounded);
    return get(i);
  }
  Doubles get(int64_t i) const {
    if constexpr (std::is_same_v<Real, float>) {
      return to_doubles(load<FewFloats>(values_ + i, Full{}));
    } else {
      return load<Doubles>(values_ + i, Full{});
    }
  }
  auto from(int64_t statistic) const { return read_values<across>(values_ + statistic, 0); }

 private:
  alignas(kCacheLine) Real values_[kMaxStatistics];
};

// d * slope + intercept.
template <class Real, bool across, bool has_intercept>
class Linear {
 public:
  Mask set(int64_t i, Doubles slope, Doubles intercept) {
    slope_.set(i, slope);
    if constexpr (has_intercept) intercept_.set(i, intercept);
    return is_out_of_range(slope) | is_too_large(intercept);
  }
  auto from(int64_t statistic) const {
    if constexpr (has_intercept) {
      return [slope = slope_.from(statistic), intercept = intercept_.from(statistic)](
                 auto d, int64_t i, auto lanes) {
        return fma(d, slope(i, lanes), intercept(i, lanes));
      };
    } else {
      return [slope = slope_.from(statistic)](auto d, int64_t i, auto lanes) {
        return d * slope(i, lanes);
      };
    }
  }

 private:
  PerStatistic<Real, across> slope_, intercept_;
};

template <class Format, Form form>
using PointwiseOf = Pointwise<Math<typename Format::Real>,
                              Format::kFused ? fused_stages(form) : plain_stages(form)>;

enum Wanted { kStandard = 1, kFolded = 2, kGradient = 4 };

template <class Format, bool across, Form form>
struct Coefficients {
  using Real = typename Format::Real;
  static constexpr bool centred = has_mean(form);

  static Coefficients& in(KernelMemory& memory) {
    static_assert(sizeof(Coefficients) <= sizeof memory.coefficients);
    return *new (memory.coefficients) Coefficients;
  }

  // Says whether all of them fit Real.
  template <int wanted>
  bool prepare(const Tile& tile, int64_t* too_wide) {
    return for_each_statistic<Real>(tile, too_wide, [&](int64_t i, auto lanes) {
      auto get = [&](const double* values) { return load<Doubles>(values + i, lanes); };
      const Doubles rstd = get(tile.rstd);
      Mask wide = is_out_of_range(rstd);
      Doubles rest{}, weight = splat(1.0);
      if constexpr (centred) {
        const Doubles mean = get(tile.mean);
        wide |= is_too_large(mean);
        const Doubles rounded = centre.set(i, mean);
        rest = rounded == mean ? Doubles{} : mean - rounded;  // an infinite mean has no rest
      }
      if constexpr (form == Form::channel) weight = get(tile.channel_weight);
      if constexpr (wanted & kStandard) standard.set(i, rstd, -rest * rstd);
      // Backward, only an activation needs it.
      if (wanted == kFolded || (wanted & kFolded && has_any(tile.pipeline.stages, kActivations))) {
        const Doubles slope = rstd * weight;
        wide |= folded.set(i, slope, get(tile.channel_bias) - rest * slope);
      }
      if constexpr (wanted & kGradient) {
        const Doubles gain = get(tile.gain), mean_g = get(tile.mean_g), mean_gx = get(tile.mean_gx);
        const Doubles slope = -gain * mean_gx * rstd;
        dy_factor.set(i, gain * weight);
        wide |= is_out_of_range(gain * weight) | is_too_large(mean_g) | is_too_large(mean_gx) |
                correction.set(i, slope, -gain * mean_g - rest * slope);
      }
      return wide;
    });
  }

  // A function of (column, lanes) that reads d along one row of x.
  template <bool prefetches = true>
  auto deviations(const Tile& tile, int64_t depth, int64_t row) const {
    if constexpr (centred) {
      return [x = read_row<Format, prefetches>(tile.x, depth, row),
              centre = centre.from(statistic_of<across>(tile, depth, row))](int64_t i, auto lanes) {
        return x(i, lanes) - centre(i, lanes);
      };
    } else {
      return read_row<Format, prefetches>(tile.x, depth, row);
    }
  }

  // A function of (d, column, lanes) that gives z = x̂ * weight + bias, in either direction.
  auto affine_of(const Tile& tile, int64_t depth, int64_t row) const {
    const int64_t statistic = statistic_of<across>(tile, depth, row);
    if constexpr (form == Form::channel) {
      return folded.from(statistic);
    } else {
      return
          [standard = standard.from(statistic),
           weight = read_parameter<Format, across>(tile.weight, row),
           bias = read_parameter<Format, across>(tile.bias, row)](auto d, int64_t i, auto lanes) {
            if constexpr (centred) {
              return affine<Math<Real>>(standard(d, i, lanes), weight(i, lanes), bias(i, lanes));
            } else {
              return affine(standard(d, i, lanes), weight(i, lanes));
            }
          };
    }
  }

  PerStatistic<Real, across> centre;
  Linear<Real, across, centred> standard;  // x̂
  Linear<Real, across, centred> folded;    // x̂ * weight + bias, for channel norms
  PerStatistic<Real, across> dy_factor;    // dx = g * dy_factor + correction
  Linear<Real, across, centred> correction;
};

}  // namespace pynorm::cpu::PYNORM_ISA
