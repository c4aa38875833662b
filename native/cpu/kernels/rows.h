// Reading and writing the rows of a tile.
#pragma once

#include "cpu/simd/formats.h"
#include "cpu/tile.h"

namespace pynorm::cpu::PYNORM_ISA {

inline char* row_start(const Operand& operand, int64_t depth, int64_t row) {
  return operand.data + depth * operand.depth_stride + row * operand.row_stride;
}

// A function of (column, lanes) that reads one row.
template <class Format>
auto read_row(const Operand& operand, int64_t depth, int64_t row) {
  return [start = row_start(operand, depth, row), dtype = operand.dtype, ahead = operand.ahead](
             int64_t i, auto lanes) {
    const char* address = start + i * size_of(Format::dtype(dtype));
    __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(address) + ahead));
    return Format::read(address, dtype, lanes);
  };
}

// Likewise for values that are either one per column or, if not `varies`, one per row.
template <bool varies, class Real>
auto read_values(const Real* values, int64_t row) {
  if constexpr (varies) {
    return [values](int64_t i, auto lanes) { return load<Vec<Real>>(values + i, lanes); };
  } else {
    return [value = splat(values[row])](int64_t, auto) { return value; };
  }
}

// A feature norm's weight or bias. The wide path also meets the float32 ones of narrower arrays.
template <class Format, bool across>
auto read_parameter(Vector parameter, int64_t row) {
  if constexpr (std::is_same_v<typename Format::Real, float>) {
    return read_values<!across>(static_cast<const float*>(parameter.data), row);
  } else if constexpr (across) {
    const double value = parameter.dtype == DType::float64
                             ? static_cast<const double*>(parameter.data)[row]
                             : static_cast<const float*>(parameter.data)[row];
    return read_values<false>(&value, 0);
  } else {
    return read_row<Format>({static_cast<char*>(parameter.data), parameter.dtype}, 0, 0);
  }
}

// Streaming stores pay only on whole cache lines. Rows that do not start and end on one are
// gathered here, at the offset within a line that they have in memory.
class LineBuffer {
 public:
  static constexpr int64_t kMaxAppend = 1024;

  // Where to put the bytes that belong at `target`.
  char* append(char* target, int64_t bytes) {
    if (target != next_ || end_ + bytes > 2 * kMaxAppend) make_room(target);
    next_ += bytes;
    end_ += bytes;
    return lines_ + end_ - bytes;
  }

  void finish() {
    if (next_) make_room(nullptr);
  }

 private:
  [[gnu::noinline]] void make_room(char* target) {
    auto in_memory = [&](int64_t offset) { return next_ - (end_ - offset); };
    auto copy_until = [&](int64_t stop) {
      if (stop > begin_) memcpy(in_memory(begin_), lines_ + begin_, stop - begin_);
      begin_ = stop;
    };
    if (begin_ % kCacheLine) copy_until(smaller(kCacheLine, end_));
    for (; begin_ < end_ / kCacheLine * kCacheLine; begin_ += kVectorBytes) {
      store_streaming(in_memory(begin_), load<Floats>(lines_ + begin_, Full{}));
    }
    if (target == next_) {
      memcpy(lines_, lines_ + begin_, kCacheLine);
      end_ -= begin_;
      begin_ = 0;
    } else {
      copy_until(end_);
      begin_ = end_ = reinterpret_cast<uintptr_t>(target) % kCacheLine;
      next_ = target;
    }
  }

  alignas(kCacheLine) char lines_[2 * kMaxAppend + kCacheLine];
  int64_t begin_ = 0, end_ = 0;
  char* next_ = nullptr;
};

// Writes tile.out. `row(depth, index)` gives a function of (column, lanes) with a row's values.
template <class Format, class Rows>
void write_rows(const Tile& tile, const Rows& row) {
  const Operand out = tile.out;
  const int64_t width = tile.width, size = size_of(Format::dtype(out.dtype));
  const bool whole_lines =
      (reinterpret_cast<uintptr_t>(out.data) | out.depth_stride | out.row_stride | width * size) %
          kCacheLine ==
      0;
  const int64_t run = (out.row_stride == width * size ? tile.rows : 1) * width * size;
  const bool direct = tile.streaming && whole_lines;
  const bool buffered = tile.streaming && !whole_lines && run >= 8 * kCacheLine;
  const int64_t piece = buffered ? LineBuffer::kMaxAppend / size : width;
  LineBuffer buffer;
  for (int64_t depth = 0; depth < tile.depth; ++depth) {
    for (int64_t r = 0; r < tile.rows; ++r) {
      const auto value = row(depth, r);
      for (int64_t begin = 0; begin < width; begin += piece) {
        const int64_t count = smaller(piece, width - begin);
        char* to = row_start(out, depth, r) + begin * size;
        if (buffered) to = buffer.append(to, count * size);
        for_each_vector<typename Format::Real>(0, count, [&](int64_t i, auto lanes) {
          Format::write(to + i * size, out.dtype, value(begin + i, lanes), lanes, direct);
        });
      }
    }
  }
  buffer.finish();
}

}  // namespace pynorm::cpu::PYNORM_ISA
