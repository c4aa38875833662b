// Arrays that touch an unmapped page, so that one element too many is a crash, and their error.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <memory>
#include <vector>

#include "pynorm.h"

enum class Guard { before, after };

class Guarded {
 public:
  Guarded(const std::vector<int64_t>& shape, pynorm::DType dtype, Guard guard) {
    array.dtype = dtype;
    array.ndim = static_cast<int>(shape.size());
    for (int axis = array.ndim - 1; axis >= 0; --axis) {
      array.shape[axis] = shape[axis];
      array.strides[axis] = count;
      count *= shape[axis];
    }
    const size_t page = sysconf(_SC_PAGESIZE), bytes = count * size();
    const size_t usable = (bytes + page - 1) / page * page;
    const size_t mapped = usable + 2 * page;
    void* mapping = mmap(nullptr, mapped, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mapping_.reset(mapping, [mapped](void* each) { munmap(each, mapped); });
    char* start = static_cast<char*>(mapping) + page;
    if (mapping == MAP_FAILED || mprotect(start, usable, PROT_READ | PROT_WRITE) != 0) {
      throw std::bad_alloc();
    }
    std::memset(start, 0xff, usable);  // NaN in every float dtype
    array.data = guard == Guard::before ? start : start + usable - bytes;
  }

  double operator[](int64_t i) const {
    if (size() == 8) return static_cast<double*>(array.data)[i];
    if (size() == 4) return static_cast<float*>(array.data)[i];
    if (size() == 1) return quantized(static_cast<int8_t*>(array.data)[i]);
    const int bits = static_cast<uint16_t*>(array.data)[i], unit = 1 << mantissa_bits();
    const int exponent = (bits & 0x7fff) / unit, mantissa = bits % unit;
    if (exponent == 2 * bias() + 1) return NAN;
    const double magnitude =
        std::ldexp(exponent ? unit + mantissa : 2 * mantissa, exponent - bias() - mantissa_bits());
    return bits & 0x8000 ? -magnitude : magnitude;
  }

  // Stores something near `value`.
  void set(int64_t i, double value) {
    if (size() == 8) return static_cast<void>(static_cast<double*>(array.data)[i] = value);
    if (size() == 4) return static_cast<void>(static_cast<float*>(array.data)[i] = value);
    int exponent;
    const double fraction = 2 * std::frexp(std::abs(value), &exponent) - 1;
    const double magnitude = std::ldexp(exponent - 1 + bias() + fraction, mantissa_bits());
    static_cast<uint16_t*>(array.data)[i] =
        (value < 0 ? 0x8000 : 0) | (value != 0 && magnitude > 0 ? static_cast<int>(magnitude) : 0);
  }

  pynorm::Array array;
  int64_t count = 1;

 private:
  int size() const {
    constexpr int sizes[] = {4, 8, 2, 2, 1, 1, 1, 4, 8};
    return sizes[static_cast<int>(array.dtype)];
  }
  double quantized(int8_t bits) const {
    if (array.dtype == pynorm::DType::int8) return bits;
    const int exponent = bits >> 3 & 15, mantissa = bits & 7;
    if ((bits & 127) == 127) return NAN;
    return std::copysign(std::ldexp(exponent ? 8 + mantissa : 2 * mantissa, exponent - 10), bits);
  }
  int mantissa_bits() const { return array.dtype == pynorm::DType::float16 ? 10 : 7; }
  int bias() const { return array.dtype == pynorm::DType::float16 ? 15 : 127; }

  std::shared_ptr<void> mapping_;
};

// max|result - exact| over the largest of |exact| and `divisor`, as a share of the bound for
// the narrower of the result and x.
template <class Real>
double miss(const Guarded& result, const std::vector<Real>& exact, double least_divisor,
            bool is_gradient, pynorm::DType of_x = pynorm::DType::float64) {
  constexpr double bounds[][2] = {{2e-6, 1e-5}, {1e-13, 1e-12}, {6e-4, 1e-3}, {4.5e-3, 8e-3}};
  Real worst = 0, divisor = least_divisor;
  for (int64_t i = 0; i < result.count; ++i) {
    if (std::isnan(result[i])) return INFINITY;
    worst = std::max(worst, std::abs(result[i] - exact[i]));
    divisor = std::max(divisor, std::abs(exact[i]));
  }
  if (result.array.dtype == pynorm::DType::float16) worst -= 0x1p-24;  // one subnormal step is free
  auto bound = [&](pynorm::DType dtype) { return bounds[static_cast<int>(dtype)][is_gradient]; };
  return worst <= 0 ? 0 : worst / divisor / std::max(bound(result.array.dtype), bound(of_x));
}
