// Questions about where an array's elements lie in memory.
#pragma once

#include <optional>

#include "formulas.h"

namespace pynorm {

using AxisSet = uint64_t;  // bit i stands for axis i

constexpr bool contains(AxisSet axes, int axis) { return (axes >> axis) & 1; }

// Axes from the outermost in memory to the innermost. Those of length 1 are left out.
struct Order {
  Order() {}
  // Copies byte by byte. A wide load of bytes that were just stored one at a time stalls store
  // forwarding, which is measurable in a small call.
  Order(const Order& other) { *this = other; }
  Order& operator=(const Order& other) {
    const int count = other.size;
    for (size = 0; size < count; ++size) axes[size] = other.axes[size];
    return *this;
  }

  void push(int axis) { axes[size++] = static_cast<int8_t>(axis); }
  const int8_t* begin() const { return axes; }
  const int8_t* end() const { return axes + size; }

  Order slice(int first, int last) const;
  Order among(AxisSet set) const;
  Order followed_by(const Order& inner) const;
  // The members of `set` moved to the inner end, all else as it was.
  Order with_innermost(AxisSet set) const { return among(~set).followed_by(among(set)); }
  // The same order for an array that has only the axes in `set`.
  Order restricted_to(AxisSet set) const;

  int8_t axes[Array::max_dims];
  int size = 0;
};

Order c_order(const Array& array);
// A broadcast axis has no place in memory, so it keeps the one it has in C order.
Order memory_order(const Array& array);

// These are inline because a small call calls them dozens of times.
inline int64_t element_count(const Array& array) {
  int64_t count = 1;
  for (int axis = 0; axis < array.ndim; ++axis) count *= array.shape[axis];
  return count;
}

inline int64_t element_count(const Array& array, const Order& axes) {
  int64_t count = 1;
  for (int axis : axes) count *= array.shape[axis];
  return count;
}

inline AxisSet long_axes(const Array& array) {
  AxisSet axes = 0;
  for (int axis = 0; axis < array.ndim; ++axis) axes |= AxisSet{array.shape[axis] != 1} << axis;
  return axes;
}

// The one stride that steps through all of `axes`, if there is one.
inline std::optional<int64_t> merged_stride(const Array& array, const Order& axes) {
  if (axes.size == 0) return 1;
  for (int i = 1; i < axes.size; ++i) {
    const int outer = axes.axes[i - 1], inner = axes.axes[i];
    if (array.strides[outer] != array.strides[inner] * array.shape[inner]) return std::nullopt;
  }
  return array.strides[axes.axes[axes.size - 1]];
}

inline bool is_dense(const Array& array, const Order& order) {
  return merged_stride(array, order) == 1;
}

void make_dense(Array& array, const Order& order);
void make_dense_like(Array& array, const Array& model);

}  // namespace pynorm
