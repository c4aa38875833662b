// From statistics back to values: x̂ in both directions, and what dx needs besides.
#pragma once

#include <cfloat>

#include "pack.cuh"

namespace pynorm::cuda {

struct Statistic {
  double mean, rstd;
};

// A null `mean` stands for zeros.
__device__ __forceinline__ Statistic read_statistic(const double* mean, const double* rstd,
                                                    int64_t index) {
  return {mean ? mean[index] : 0, rstd[index]};
}

// x̂ = (x * scale - centre) * gain + shift. The mean is split between centre and shift, so that a
// large one costs no accuracy. The scale is a power of two, and usually 1.
template <class Real>
struct alignas(pack_bytes) Normalizer {
  Real scale = 1, centre = 0, gain = 1, shift = 0;

  __device__ __forceinline__ Real deviation(Real x) const { return fma(x, scale, -centre); }
  __device__ __forceinline__ Real operator()(Real x) const {
    return fma(deviation(x), gain, shift);
  }
  // x̂ of x * factor, for a norm without a mean. x is scaled first, since x * factor itself may be
  // out of range.
  __device__ __forceinline__ Real operator()(Real x, Real factor) const {
    return deviation(x) * factor * gain;
  }
  __device__ __forceinline__ Real times_rstd(Real value) const { return value * gain * scale; }

  // An equivalent Normalizer with deviations about as large as x̂ and a gain just under 1. Then a
  // weight can be folded into the gain, and dy multiplied by a deviation, whatever the size of
  // each.
  __device__ __forceinline__ Normalizer balanced() const {
    if constexpr (std::is_same_v<Real, float>) {
      const float power = 2 * bits_as<float>(bits_as<uint32_t>(gain) & 0x7f800000);
      if (scale == 1 && power > 0 && fabs(centre * power) < 0x1p126f) {
        const float mantissa = bits_as<float>((bits_as<uint32_t>(gain) & 0x007fffff) | 0x3f000000);
        return {power, centre * power, mantissa, shift};
      }
    }
    return *this;
  }
};

template <class Real>
__device__ __forceinline__ Normalizer<Real> split_mean(Real scale, double mean, Real gain) {
  const auto centre = static_cast<Real>(mean);
  return {scale, centre, gain, static_cast<Real>(centre - mean) * gain};
}

// If rstd or x - mean is out of float32's range, as large a power of two as possible moves from
// rstd into the scale.
PYNORM_SLOW_PATH Normalizer<float> rescaled_normalizer(Statistic statistic) {
  int exponent = 0, mean_exponent = 0;
  if (statistic.rstd <= DBL_MAX) frexp(statistic.rstd, &exponent);
  if (fabs(statistic.mean) >= 1 && fabs(statistic.mean) <= DBL_MAX) {
    frexp(statistic.mean, &mean_exponent);
  }
  const double scale = ldexp(1.0, max(min(exponent, 126 - mean_exponent), -126));
  double gain = statistic.rstd / scale;
  if (gain > FLT_MAX && gain <= DBL_MAX) gain = FLT_MAX;  // constant data with a tiny eps
  return split_mean<float>(scale, statistic.mean * scale, gain);
}

template <class Real>
__device__ __forceinline__ Normalizer<Real> normalizer_for(Statistic statistic) {
  const auto gain = static_cast<Real>(statistic.rstd);
  if constexpr (std::is_same_v<Real, float>) {
    if (!(gain >= 0x1p-64f && gain <= 0x1p64f)) return rescaled_normalizer(statistic);
  }
  return split_mean<Real>(1, statistic.mean, gain);
}

// Backward, dx = rstd * (g - offset - x̂ * slope) with g = dy * weight.
template <class Real>
struct alignas(2 * sizeof(Real)) Correction {
  Real offset = 0, slope = 0;

  // g is rounded before the offset is taken from it, so a lone value's dx is exactly zero.
  __device__ __forceinline__ Real operator()(Real g, Real normalized) const {
    return fma(-normalized, slope, g - offset);
  }
  __device__ __forceinline__ Correction times(Real weight) const {
    return {offset * weight, slope * weight};
  }
};

// Makes a Correction from the sums of g and of g * x̂, as Scaling says, with no float64.
template <class Real>
class Corrector {
 public:
  Corrector() = default;
  PYNORM_INLINE explicit Corrector(const Scaling& scaling)
      : clamped_rstd_(scaling.clamped ? 1 / scaling.eps : NAN),
        factor_(static_cast<Real>(scaling.factor)),
        centred_(scaling.centred) {}

  __device__ __forceinline__ bool is_clamped(double rstd) const { return rstd >= clamped_rstd_; }

  __device__ __forceinline__ Correction<Real> operator()(const Real (&sums)[2],
                                                         bool is_clamped = false) const {
    return {centred_ ? sums[0] * factor_ : 0, is_clamped ? 0 : sums[1] * factor_};
  }

 private:
  double clamped_rstd_;
  Real factor_;
  bool centred_;
};

}  // namespace pynorm::cuda
