// Copies between layouts and dtypes, for arrays that the kernels cannot use directly.
#include <cstdlib>
#include <cstring>

#include "drivers.h"
#include "split.h"
#include "threads.h"
#include "tile.h"

namespace pynorm::cpu {
namespace {

constexpr int64_t kLongestRun = 512;

struct Run {
  char* data;
  DType dtype;
  int64_t stride;  // in elements
};

template <size_t size>
void move_elements(const Run& from, const Run& to, int64_t count) {
  const char* source = from.data;
  char* target = to.data;
  const int64_t source_step = from.stride * size, target_step = to.stride * size;
  if (from.stride == 0 && to.stride == 1) {  // a loop that the compiler can vectorize
    char value[size];
    std::memcpy(value, source, size);
    for (int64_t i = 0; i < count; ++i) std::memcpy(target + i * size, value, size);
    return;
  }
#pragma GCC unroll 4
  for (int64_t i = 0; i < count; ++i) {
    std::memcpy(target + i * target_step, source + i * source_step, size);
  }
}

void move_run(const Run& from, const Run& to, int64_t count) {
  const int64_t size = size_of(to.dtype);
  (size == 1   ? move_elements<1>
   : size == 2 ? move_elements<2>
   : size == 4 ? move_elements<4>
               : move_elements<8>)(from, to, count);
}

// Only dense runs are converted, so one with a stride passes through a buffer.
void copy_run(const Run& from, const Run& to, int64_t count) {
  const bool gathers = from.stride != 1, scatters = to.stride != 1;
  if (from.dtype == to.dtype && (gathers || scatters)) return move_run(from, to, count);
  alignas(kCacheLine) char buffers[2][kLongestRun * sizeof(double)];
  const Run source = gathers ? Run{buffers[0], from.dtype, 1} : from;
  const Run target = scatters ? Run{buffers[1], to.dtype, 1} : to;
  if (gathers) move_run(from, source, count);
  kernels().convert({source.data, source.dtype}, {target.data, target.dtype}, count);
  if (scatters) move_run(target, to, count);
}

}  // namespace

// The work is cut into blocks of runs along the target's innermost axis. A block's runs are
// neighbours along the source's innermost other axis, so a transpose uses each line that it reads.
void copy(const Array& from, const Array& to) {
  const int last = to.ndim - 1;
  int side = -1;
  int64_t elements = 1;
  for (int axis = 0; axis <= last; ++axis) {
    elements *= to.shape[axis];
    if (axis < last && (side < 0 || std::abs(from.strides[axis]) <= std::abs(from.strides[side]))) {
      side = axis;
    }
  }
  auto length = [&](int axis) { return axis < 0 ? 1 : to.shape[axis]; };
  auto stride = [](const Array& array, int axis) { return axis < 0 ? 1 : array.strides[axis]; };
  const bool transposes = side >= 0 && std::abs(from.strides[last]) > 1;
  const Split runs = Split::into(length(last), transposes ? 64 : kLongestRun, 32);
  const Split sides = Split::into(length(side), 64, 32);
  const int64_t blocks = elements / runs.total / sides.total * runs.pieces * sides.pieces;

  parallel_for(threads_for(elements * size_of(to.dtype)), blocks, [&](int, int64_t block) {
    const Span run = runs[block % runs.pieces], rows = sides[block / runs.pieces % sides.pieces];
    auto run_of = [&](const Array& array) {
      int64_t offset = run.begin * stride(array, last) + rows.begin * stride(array, side);
      int64_t rest = block / runs.pieces / sides.pieces;
      for (int axis = last - 1; axis >= 0; --axis) {
        if (axis == side) continue;
        offset += rest % to.shape[axis] * array.strides[axis];
        rest /= to.shape[axis];
      }
      return Run{static_cast<char*>(array.data) + offset * size_of(array.dtype), array.dtype,
                 stride(array, last)};
    };
    Run source = run_of(from), target = run_of(to);
    for (int64_t row = 1;; ++row) {
      copy_run(source, target, run.count);
      if (row == rows.count) break;
      source.data += stride(from, side) * size_of(from.dtype);
      target.data += stride(to, side) * size_of(to.dtype);
    }
  });
}

}  // namespace pynorm::cpu
