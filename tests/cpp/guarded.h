// Arrays that touch an unmapped page, so that one element too many is a crash.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cmath>
#include <cstring>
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
    mapped_ = usable + 2 * page;
    mapping_ = mmap(nullptr, mapped_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    char* start = static_cast<char*>(mapping_) + page;
    if (mapping_ == MAP_FAILED || mprotect(start, usable, PROT_READ | PROT_WRITE) != 0) {
      throw std::bad_alloc();
    }
    std::memset(start, 0xff, usable);  // NaN in every dtype
    array.data = guard == Guard::before ? start : start + usable - bytes;
  }
  Guarded(const Guarded&) = delete;
  ~Guarded() { munmap(mapping_, mapped_); }

  double operator[](int64_t i) const {
    if (size() == 8) return static_cast<double*>(array.data)[i];
    if (size() == 4) return static_cast<float*>(array.data)[i];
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
    return array.dtype == pynorm::DType::float64   ? 8
           : array.dtype == pynorm::DType::float32 ? 4
                                                   : 2;
  }
  int mantissa_bits() const { return array.dtype == pynorm::DType::float16 ? 10 : 7; }
  int bias() const { return array.dtype == pynorm::DType::float16 ? 15 : 127; }

  void* mapping_;
  size_t mapped_;
};
