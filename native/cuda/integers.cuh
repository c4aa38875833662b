// Index arithmetic.
#pragma once

#include <cuda_runtime.h>

#include "formulas.h"

namespace pynorm::cuda {

constexpr int64_t round_up(int64_t value, int64_t step) { return ceil_div(value, step) * step; }

constexpr int64_t next_power_of_two(int64_t value) {
  int64_t power = 1;
  while (power < value) power *= 2;
  return power;
}

struct Division {
  int64_t quotient, remainder;
};

// Divides non-negative numbers by a multiplication that the host prepares (Granlund and
// Montgomery's method). A GPU has no divide instruction, and a thread's whole work is short.
class Divisor {
 public:
  explicit Divisor(int64_t value = 1) : value_(value) {
    while ((uint64_t{1} << shift_) < uint64_t(value)) ++shift_;
    const __uint128_t excess = (uint64_t{1} << shift_) - value;
    multiplier_ = static_cast<uint64_t>((excess << 64) / value) + 1;
  }

  PYNORM_INLINE int64_t value() const { return value_; }

  __device__ __forceinline__ Division divide(int64_t number) const {
    const int64_t quotient = (__umul64hi(number, multiplier_) + number) >> shift_;
    return {quotient, number - quotient * value_};
  }

 private:
  int64_t value_;
  uint64_t multiplier_;
  int shift_ = 0;
};

}  // namespace pynorm::cuda
