// The shapes and dtypes that follow from x and the options, and how a message shows them.
#pragma once

#include <sstream>

#include "checks.h"

namespace pynorm {

struct Shape {
  Shape() = default;
  Shape(std::initializer_list<int64_t> lengths) {
    for (int64_t length : lengths) push(length);
  }
  explicit Shape(const Array& array, AxisSet axes = ~AxisSet{0}) {
    for (int axis = 0; axis < array.ndim; ++axis) {
      if (contains(axes, axis)) push(array.shape[axis]);
    }
  }
  void push(int64_t length) { lengths[ndim++] = length; }
  bool describes(const Array& array) const {
    bool is_same = array.ndim == ndim;
    for (int axis = 0; is_same && axis < ndim; ++axis) is_same = lengths[axis] == array.shape[axis];
    return is_same;
  }

  int64_t lengths[Array::max_dims];
  int ndim = 0;
};

inline std::ostream& operator<<(std::ostream& text, const Shape& shape) {
  text << '(';
  for (int i = 0; i < shape.ndim; ++i) text << (i ? ", " : "") << shape.lengths[i];
  return text << (shape.ndim == 1 ? ",)" : ")");
}

template <class... Pieces>
[[noreturn, gnu::cold]] void refuse(const Pieces&... pieces) {
  std::ostringstream text;
  (text << ... << pieces);
  throw std::invalid_argument(text.str());
}

inline std::optional<DType> chosen_dtype(const Norm& norm, const OperandRow& row) {
  return row.dtype ? norm.*row.dtype : std::nullopt;
}

// The axes of x that a parameter has if it does not broadcast (plain), and the axes along which it
// may vary if it does (free).
AxisSet plain_parameter_axes(const Norm& norm, const Array& x);
AxisSet free_parameter_axes(const Norm& norm, const Array& x);

Shape shape_of_statistics(const Norm& norm, const Array& x, const Array& segments);
Shape shape_of_scales(const Norm& norm, const Array& x);
void check_quantization(const Norm& norm, const Array& x);

}  // namespace pynorm
