// Reading the rows of a tile.
#pragma once

#include "cpu/runtime/tile.h"
#include "cpu/simd/formats.h"

namespace pynorm::cpu::PYNORM_ISA {

inline char* row_start(const Operand& operand, int64_t depth, int64_t row) {
  return operand.data + depth * operand.depth_stride + row * operand.row_stride;
}

// Into the second-level cache. The address need not be valid.
inline void prefetch(const char* near, int64_t distance) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(near) + distance), 0,
                     2);
}

// Prefetches as much as `lanes` covers, `ahead` bytes on. Less than a line is left to the hardware.
template <class Format, class Lanes>
void prefetch_lines(const char* address, int64_t size, int64_t ahead, Lanes) {
  constexpr int kValues = vector_count(Lanes{}) * kLanes<typename Format::Real>;
  if (kValues * size < kCacheLine || !ahead) return;
#pragma GCC unroll 4
  for (int line = 0; line < kValues * int{sizeof(typename Format::Real)}; line += kCacheLine) {
    if (line < kValues * size) prefetch(address + line, ahead);
  }
}

// A function of (column, lanes) that reads one row.
template <class Format, bool prefetches = true>
auto read_row(const Operand& operand, int64_t depth, int64_t row) {
  return [start = row_start(operand, depth, row), dtype = operand.dtype, ahead = operand.ahead](
             int64_t i, auto lanes) {
    const int64_t size = size_of_float(Format::dtype(dtype));
    prefetch_lines<Format>(start + i * size, size, prefetches ? ahead : 0, lanes);
    return Format::read(start + i * size, dtype, lanes);
  };
}

// Likewise for values that are either one per column or, if not `varies`, one per row.
template <bool varies, class Real>
auto read_values(const Real* values, int64_t row) {
  if constexpr (varies) {
    return [values](int64_t i, auto lanes) { return load<Vec<Real>>(values + i, lanes); };
  } else {
    return [value = values[row]](int64_t, auto) { return splat(value); };
  }
}

// A feature norm's weight or bias. The wide path also meets the float32 ones of narrower arrays.
template <class Format, bool across>
auto read_parameter(Vector parameter, int64_t row) {
  if constexpr (!std::is_same_v<Format, Wide>) {
    return read_values<!across>(static_cast<const typename Format::Real*>(parameter.data), row);
  } else if constexpr (across) {
    const double value = parameter.dtype == DType::float64
                             ? static_cast<const double*>(parameter.data)[row]
                             : static_cast<const float*>(parameter.data)[row];
    return read_values<false>(&value, 0);
  } else {
    return read_row<Format>({static_cast<char*>(parameter.data), parameter.dtype}, 0, 0);
  }
}

}  // namespace pynorm::cpu::PYNORM_ISA
