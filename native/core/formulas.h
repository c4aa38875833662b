// The per-statistic arithmetic that every back end shares, in float64.
#pragma once

#include <math.h>

#include "pynorm.h"

// Always inlined, so that the linker cannot hand a copy built for one ISA to another's caller.
#ifdef __CUDACC__
#define PYNORM_INLINE __host__ __device__ __forceinline__
#else
#define PYNORM_INLINE inline __attribute__((always_inline))
#endif

namespace pynorm {

PYNORM_INLINE constexpr bool is_8_bit(DType dtype) {
  return dtype == DType::int8 || dtype == DType::float8_e4m3fn;
}

PYNORM_INLINE constexpr bool is_float(DType dtype) { return dtype <= DType::bfloat16; }

// A cheaper size_of(), for a dtype that is known to satisfy is_float().
PYNORM_INLINE constexpr int64_t size_of_float(DType dtype) {
  return dtype == DType::float64 ? 8 : dtype == DType::float32 ? 4 : 2;
}

PYNORM_INLINE constexpr int64_t size_of(DType dtype) {
  // One hex digit per dtype, from the right.
  return 0x841112284 >> 4 * static_cast<int>(dtype) & 15;
}

PYNORM_INLINE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// m2 is the sum of squared deviations from the mean. Operators that do not centre keep mean = 0.
struct Moments {
  double count, mean, m2;
};

// Chan's update, in the form that keeps the mean of a constant exact. Either side may be empty.
PYNORM_INLINE Moments merge(Moments a, Moments b) {
  const double count = a.count + b.count;
  const double share = count == 0 ? 0 : b.count / count;
  const double delta = b.mean - a.mean;
  return {count, a.mean + delta * share, a.m2 + b.m2 + (delta * share) * (delta * a.count)};
}

// How an operator turns m2 into rstd.
struct Scaling {
  bool centred;   // false for RMS and L2
  bool clamped;   // L2's eps_mode="max"
  double factor;  // 1 / count, or 1 for L2
  double eps;

  template <class V, class Root>
  PYNORM_INLINE V rstd(V m2, Root root) const {
    if (!clamped) return 1 / root(m2 * factor + eps);
    const V norm = root(m2);
    return 1 / (norm < eps ? eps - V{} : norm);
  }
  PYNORM_INLINE double rstd(double m2) const {
    return rstd(m2, [](double v) { return sqrt(v); });
  }

  // Backward, dx = rstd * (g - mean_g - x̂ * mean_gx) with g = dy * weight. These take the sum of g
  // and the sum of g * x̂, as doubles or vectors of them.
  template <class V>
  PYNORM_INLINE V mean_g(V sum) const {
    return centred ? sum * factor : V{};
  }
  // A clamped norm is a constant, so it has no mean_gx.
  template <class V>
  PYNORM_INLINE V mean_gx(V sum, V rstd) const {
    return !clamped ? sum * factor : rstd >= 1 / eps ? V{} : sum * factor;
  }
  // A lone value is its own mean: dx is exactly zero, which rounding would miss.
  template <class V>
  PYNORM_INLINE V dx_gain(V rstd) const {
    return centred && factor == 1 ? V{} : rstd;
  }
};

PYNORM_INLINE Scaling variance_scaling(double count, double eps) {
  return {true, false, count == 0 ? 0 : 1 / count, eps};
}

PYNORM_INLINE double batch_variance(Moments batch, bool unbiased) {
  return batch.m2 / (unbiased ? batch.count - 1 : batch.count);
}

PYNORM_INLINE double running_average(double running, double batch, double momentum) {
  return (1 - momentum) * running + momentum * batch;
}

}  // namespace pynorm
