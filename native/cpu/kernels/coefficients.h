// Turns float64 statistics into the coefficients of the per-element formulas.
//
// With the mean split as centre + rest, d = x - centre is exact or nearly so however large the
// mean is, and x̂, the pre-activation and the x term of dx are each one fused multiply-add of d.
#pragma once

#include "cpu/simd/math.h"
#include "read.h"
#include "stages.h"

namespace pynorm::cpu::PYNORM_ISA {

// Float32's range, with room for what the kernels multiply by. NaN counts as in range, since
// float64 would give NaN too.
constexpr double kLargest = 0x1p100, kSmallest = 0x1p-100;
inline Mask is_too_large(Doubles v) { return magnitude(v) > kLargest; }
inline Mask is_out_of_range(Doubles v) {
  return is_too_large(v) | ((magnitude(v) < kSmallest) & (v != 0));
}

// Calls check(i, lanes) on each vector of statistics, and says whether none was too wide for Real.
template <class Real, class Check>
bool for_each_statistic(int64_t count, int64_t* too_wide, Check check) {
  Mask found{};
  for_each_vector<double>(0, count, [&](int64_t i, auto lanes) {
    const Mask marks = zero_the_rest(check(i, lanes), lanes);
    if constexpr (std::is_same_v<Real, float>) {
      store(too_wide + i, marks, Full{});
      found |= marks;
    }
  });
  return !any(found);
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
  alignas(kCacheLine) Real values_[KernelMemory::kPadded];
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
auto stages_of(const Tile& tile) {
  using FormatMath = Math<typename Format::Real>;
  if constexpr (Format::kFused) {
    return Pointwise<FormatMath, fused_stages(form)>(tile.pipeline);
  } else {
    constexpr Stages kStage = only_if(Format::kStaged, plain_stage(form));
    return Pointwise<FormatMath, kStage>(tile.pipeline).with(Activation::relu, kStage);
  }
}

// The coefficients live in the tile's KernelMemory, with one value for each statistic.
template <class Real, bool across, Form form>
struct Coefficients {
  static constexpr bool centred = has_mean(form);

  static Coefficients& of(const Tile& tile) {
    static_assert(sizeof(Coefficients) <= sizeof tile.memory->coefficients);
    return *reinterpret_cast<Coefficients*>(tile.memory->coefficients);
  }

  // prepare() and prepare_dx() handle `count` statistics from `first` on, and say whether all of
  // them fit Real. The arrays in their arguments start at statistic `first`.

  // For y, or for the sums of the backward pass.
  template <bool backward>
  [[gnu::flatten, gnu::noinline]] bool prepare(const Tile& tile, int64_t first, int64_t count,
                                               const double* means, const double* rstds,
                                               int64_t* too_wide) {
    // Backward, only an activation needs z.
    const bool folds = !backward || has_any(tile.pipeline.stages, kActivations);
    const double *weights = tile.channel_weight, *biases = tile.channel_bias;
    return for_each_statistic<Real>(count, too_wide, [&](int64_t i, auto lanes) {
      const Doubles rstd = load<Doubles>(rstds + i, lanes);
      const int64_t place = first + i;
      Mask wide = is_out_of_range(rstd);
      Doubles rest{};
      if constexpr (centred) {
        const Doubles mean = load<Doubles>(means + i, lanes);
        wide |= is_too_large(mean);
        rest = rest_of(mean, centre.set(place, mean));
      }
      if (backward || form != Form::channel) standard.set(place, rstd, -rest * rstd);
      if (form == Form::channel && folds) {
        const Doubles slope = rstd * load<Doubles>(weights + place, lanes);
        wide |= folded.set(place, slope, load<Doubles>(biases + place, lanes) - rest * slope);
      }
      return wide;
    });
  }

  template <bool backward>
  bool prepare(const Tile& tile, int64_t* too_wide) {
    return prepare<backward>(tile, 0, tile.statistics(), tile.mean, tile.rstd, too_wide);
  }

  // Runs after prepare(), for dx = gain * (g - mean_g - x̂ * mean_gx).
  [[gnu::flatten, gnu::noinline]] bool prepare_dx(const Tile& tile, int64_t first, int64_t count,
                                                  const double* sums_g, const double* sums_gx,
                                                  int64_t* too_wide) {
    TileStatistics given = tile;
    return for_each_statistic<Real>(count, too_wide, [&](int64_t i, auto lanes) {
      const int64_t place = first + i;
      auto get = [&](const double* values) { return load<Doubles>(values + place, lanes); };
      const Doubles gain = given.scaling.dx_gain(get(given.gain));
      const Doubles mean_gx =
          given.scaling.mean_gx(load<Doubles>(sums_gx + i, lanes), get(given.gain));
      const Doubles slope = -gain * mean_gx * get(given.rstd);
      const Doubles factor = form == Form::channel ? gain * get(given.channel_weight) : gain;
      Mask wide = is_out_of_range(factor) | is_too_large(mean_gx);
      Doubles intercept{};
      if constexpr (centred) {
        const Doubles mean_g = given.scaling.mean_g(load<Doubles>(sums_g + i, lanes));
        wide |= is_too_large(mean_g);
        intercept = -gain * mean_g - rest_of(get(given.mean), centre.get(place)) * slope;
      }
      dy_factor.set(place, factor);
      return wide | correction.set(place, slope, intercept);
    });
  }

  // The statistic that a row starts with. In an `across` tile, each further column has the next
  // statistic.
  static int64_t statistic_of(const Tile& tile, Row row) {
    return across ? row.depth * tile.width : row.index;
  }

  // A function of (column, lanes) that reads d along one row of x.
  template <class Format>
  auto deviations(const Tile& tile, Row row, bool prefetches) const {
    if constexpr (centred) {
      return [x = read_row<Format>(tile.x, row, prefetches),
              centre = centre.from(statistic_of(tile, row))](int64_t i, auto lanes) {
        return x(i, lanes) - centre(i, lanes);
      };
    } else {
      return read_row<Format>(tile.x, row, prefetches);
    }
  }

  // A function of (d, column, lanes) that gives z = x̂ * weight + bias, in either direction.
  template <class Format>
  auto affine_of(const Tile& tile, Row row) const {
    if constexpr (form == Form::channel) {
      return folded.from(statistic_of(tile, row));
    } else {
      return [standard = standard.from(statistic_of(tile, row)),
              weight = read_parameter<Format, across>(tile.weight, row.index),
              bias = read_parameter<Format, across>(tile.bias, row.index)](auto d, int64_t i,
                                                                           auto lanes) {
        if constexpr (centred) {
          return affine<Math<Real>>(standard(d, i, lanes), weight(i, lanes), bias(i, lanes));
        } else {
          return affine(standard(d, i, lanes), weight(i, lanes));
        }
      };
    }
  }

  // Returns mean - centre, or zero for an infinite mean, where that would be NaN.
  static Doubles rest_of(Doubles mean, Doubles centre) {
    return centre == mean ? Doubles{} : mean - centre;
  }

  PerStatistic<Real, across> centre;
  Linear<Real, across, centred> standard;  // x̂
  Linear<Real, across, centred> folded;    // x̂ * weight + bias, for channel norms
  PerStatistic<Real, across> dy_factor;    // dx = g * dy_factor + correction
  Linear<Real, across, centred> correction;
};

template <class Format, bool across, Form form>
using CoefficientsOf = Coefficients<typename Format::Real, across, form>;

}  // namespace pynorm::cpu::PYNORM_ISA
