// Index arithmetic.
#pragma once

#include "formulas.h"
#include "intrinsics.cuh"

// For the host's planning, which is then compiled once in a file and not once for each kernel.
#define PYNORM_PLANNING __attribute__((noinline))

namespace pynorm::cuda {

constexpr int warp_size = 32;

constexpr int64_t round_up(int64_t value, int64_t step) { return ceil_div(value, step) * step; }

// The exponent of the least power of two that is `value` or more.
constexpr int ceil_log2(int64_t value) { return value <= 1 ? 0 : 64 - __builtin_clzll(value - 1); }

constexpr int64_t next_power_of_two(int64_t value) { return int64_t{1} << ceil_log2(value); }

// Rounds a number of lanes up to one that shuffles can reduce: a power of two, or whole warps.
constexpr int64_t round_to_warps(int64_t lanes) {
  return lanes <= warp_size ? next_power_of_two(lanes) : round_up(lanes, warp_size);
}

__device__ __forceinline__ int64_t thread_in_grid() {
  return int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
}
__device__ __forceinline__ int64_t threads_in_grid() { return int64_t{gridDim.x} * blockDim.x; }

template <class Integer>
struct Division {
  Integer quotient, remainder;
};

PYNORM_SLOW_PATH int64_t wide_quotient(int64_t number, int64_t divisor) { return number / divisor; }

// Divides non-negative numbers by a multiplication that the host prepares (Granlund and
// Montgomery's method). A GPU has no divide instruction, and a thread's whole work is short.
class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(int64_t value) : value_(value), shift_(value >> 31 ? 0 : ceil_log2(value)) {
    multiplier_ = static_cast<uint32_t>((((uint64_t{1} << shift_) - value) << 32) / value + 1);
  }

  PYNORM_INLINE int64_t value() const { return value_; }

  // Where the number and the divisor are both under 2^31.
  __device__ __forceinline__ Division<unsigned> divide(unsigned number) const {
    const unsigned quotient = (__umulhi(number, multiplier_) + number) >> shift_;
    return {quotient, number - quotient * static_cast<unsigned>(value_)};
  }

  __device__ __forceinline__ Division<int64_t> divide(int64_t number) const {
    if ((number | value_) >> 31) {
      const int64_t quotient = wide_quotient(number, value_);
      return {quotient, number - quotient * value_};
    }
    const auto [quotient, remainder] = divide(static_cast<unsigned>(number));
    return {quotient, remainder};
  }

 private:
  int64_t value_ = 1;
  int shift_ = 0;
  uint32_t multiplier_ = 1;
};

}  // namespace pynorm::cuda
