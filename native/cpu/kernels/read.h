// Reading the rows of a tile.
#pragma once

#include "cpu/runtime/tile.h"
#include "cpu/simd/formats.h"

namespace pynorm::cpu::PYNORM_ISA {

struct Row {
  int64_t depth, index;
};

inline char* row_start(const Operand& operand, Row row) {
  return operand.data + row.depth * operand.depth_stride + row.index * operand.row_stride;
}

// Prefetches into the L2 cache. The address need not be valid.
inline void prefetch(const char* near, int64_t distance) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(near) + distance), 0,
                     2);
  asm volatile("");  // or GCC deletes the calls of a function that does nothing else
}

// Prefetches as much as `lanes` covers, `ahead` bytes on. Less than a line is left to the hardware.
template <class Format, class Lanes>
void prefetch_lines(const char* address, int64_t size, int64_t ahead, Lanes) {
  constexpr int kValues = vector_count(Lanes{}) * kLanes<typename Format::Real>;
  if (kValues * size < kCacheLine) return;
#pragma GCC unroll 16
  for (int line = 0; line < kValues * int{sizeof(typename Format::Real)}; line += kCacheLine) {
    if (line < kValues * size) prefetch(address + line, ahead);
  }
}

// A function of (column, lanes) that reads one row.
template <class Format>
auto read_row(const Operand& operand, Row row, bool prefetches = false) {
  return [prefetches, start = row_start(operand, row), dtype = operand.dtype,
          ahead = operand.ahead](int64_t i, auto lanes) {
    const int64_t size = size_of_float(Format::dtype(dtype));
    if (prefetches) prefetch_lines<Format>(start + i * size, size, ahead, lanes);
    return Format::read(start + i * size, dtype, lanes);
  };
}

// Like read_row(), for values that are one per column if `varies`, and otherwise one per row.
template <bool varies, class Real>
auto read_values(const Real* values, int64_t row) {
  if constexpr (varies) {
    return [values](int64_t i, auto lanes) { return load<Vec<Real>>(values + i, lanes); };
  } else {
    return [value = values[row]](int64_t, auto) { return splat(value); };
  }
}

// Reads a feature norm's weight or bias. The Wide format may be given float32 parameters, when it
// retries an x that is narrower than float64.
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
    return read_row<Format>({static_cast<char*>(parameter.data), parameter.dtype}, {});
  }
}

}  // namespace pynorm::cpu::PYNORM_ISA
