// Transposes a block of elements.
#include "dispatch.h"

namespace pynorm::cpu::PYNORM_ISA {
namespace {

#ifdef __clang__
#define PYNORM_INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define PYNORM_INDEPENDENT _Pragma("GCC ivdep")
#endif

struct Region {
  const char* from;
  char* to;
  int64_t from_stride, to_stride, rows, columns;
};

template <class T>
struct Quad {
  typedef T Lanes __attribute__((vector_size(4 * sizeof(T))));

  typedef T Pair __attribute__((vector_size(2 * sizeof(T))));

  // Loads `count` elements with as few instructions as possible.
  template <int count>
  void load(const char* from) {
    if (count == 4) return static_cast<void>(memcpy(&v, from, sizeof v));
    Pair pair{};
    T odd = 0;
    if (count >= 2) memcpy(&pair, from, sizeof pair);
    if (count % 2) memcpy(&odd, from + (count - 1) * sizeof(T), sizeof odd);
    v = count == 1 ? Lanes{odd} : Lanes{pair[0], pair[1], odd, 0};
  }

  template <int count>
  void store(char* to) const {
    if (count == 4) return static_cast<void>(memcpy(to, &v, sizeof v));
    const Pair pair{v[0], v[1]};
    const T odd = v[count - 1];
    if (count >= 2) memcpy(to, &pair, sizeof pair);
    if (count % 2) memcpy(to + (count - 1) * sizeof(T), &odd, sizeof odd);
  }

  Lanes v{};
};

// Interleaves the first and last two quads. Doing that twice transposes the four.
template <class T>
void interleave(Quad<T> (&q)[4]) {
  using Lanes = typename Quad<T>::Lanes;
  const Lanes a = q[0].v, b = q[1].v, c = q[2].v, d = q[3].v;
  q[0].v = Lanes{a[0], c[0], a[1], c[1]}, q[1].v = Lanes{a[2], c[2], a[3], c[3]};
  q[2].v = Lanes{b[0], d[0], b[1], d[1]}, q[3].v = Lanes{b[2], d[2], b[3], d[3]};
}

// The region is a whole number of blocks of `height` x `width`.
template <class T, int height, int width>
[[gnu::flatten]] void transpose_blocks(Region region) {
  auto block = [&](int64_t top, int64_t left) {
    const char* from = region.from + top * region.from_stride + left * sizeof(T);
    char* to = region.to + left * region.to_stride + top * sizeof(T);
    Quad<T> quads[4];
    for (int i = 0; i < height; ++i) quads[i].template load<width>(from + i * region.from_stride);
    interleave(quads), interleave(quads);
    for (int i = 0; i < width; ++i) quads[i].template store<height>(to + i * region.to_stride);
  };
  if (region.rows > region.columns) {  // the longer loop goes inside
    for (int64_t left = 0; left < region.columns; left += width) {
      for (int64_t top = 0; top < region.rows; top += height) block(top, left);
    }
  } else {
    for (int64_t top = 0; top < region.rows; top += height) {
      for (int64_t left = 0; left < region.columns; left += width) block(top, left);
    }
  }
}

template <class T, int height>
constexpr void (*kByWidth[])(Region) = {
    transpose_blocks<T, height, 4>, transpose_blocks<T, height, 1>, transpose_blocks<T, height, 2>,
    transpose_blocks<T, height, 3>};

// Narrow contiguous rows are transposed with whole vectors, for the widths that compilers know how
// to shuffle.
template <class T, int width>
bool transpose_dense(Region region) {
  typedef T Element __attribute__((may_alias));
  const Element* __restrict from = reinterpret_cast<const Element*>(region.from);
  Element* __restrict to = reinterpret_cast<Element*>(region.to);
  const int64_t from_stride = region.from_stride / int64_t{sizeof(T)},
                to_stride = region.to_stride / int64_t{sizeof(T)};
  if (region.columns == width && from_stride == width) {
    PYNORM_INDEPENDENT
    for (int64_t i = 0; i < region.rows; ++i) {
      for (int k = 0; k < width; ++k) to[k * to_stride + i] = from[i * width + k];
    }
  } else if (region.rows == width && to_stride == width) {
    PYNORM_INDEPENDENT
    for (int64_t i = 0; i < region.columns; ++i) {
      for (int k = 0; k < width; ++k) to[i * width + k] = from[k * from_stride + i];
    }
  } else {
    return false;
  }
  return true;
}

template <class T>
void transpose_elements(const Region& all) {
  if (transpose_dense<T, 2>(all) || transpose_dense<T, 3>(all) || transpose_dense<T, 4>(all) ||
      transpose_dense<T, 8>(all))
    return;
  constexpr const auto* kByHeight = kByWidth<T, 4>;
  constexpr decltype(kByHeight) kBlocks[] = {kByHeight, kByWidth<T, 1>, kByWidth<T, 2>,
                                             kByWidth<T, 3>};
  auto part = [&](int64_t top, int64_t rows, int64_t left, int64_t columns) {
    if (rows == 0 || columns == 0) return;
    kBlocks[rows % 4][columns % 4]({all.from + top * all.from_stride + left * sizeof(T),
                                    all.to + left * all.to_stride + top * sizeof(T),
                                    all.from_stride, all.to_stride, rows, columns});
  };
  const int64_t rows = all.rows / 4 * 4, columns = all.columns / 4 * 4;
  part(0, rows, 0, columns), part(0, rows, columns, all.columns % 4);
  part(rows, all.rows % 4, 0, columns), part(rows, all.rows % 4, columns, all.columns % 4);
}

}  // namespace

void transpose(const char* from, int64_t from_stride, char* to, int64_t to_stride, int64_t rows,
               int64_t columns, int64_t size) {
  if ((columns == 1 && from_stride == size) || (rows == 1 && to_stride == size)) {
    return static_cast<void>(memcpy(to, from, rows * columns * size));
  }
  const Region all{from, to, from_stride, to_stride, rows, columns};
  size == 2   ? transpose_elements<uint16_t>(all)
  : size == 4 ? transpose_elements<uint32_t>(all)
              : transpose_elements<uint64_t>(all);
}

}  // namespace pynorm::cpu::PYNORM_ISA
