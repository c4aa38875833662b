#include "layout.h"

#include <algorithm>
#include <cstdlib>

namespace pynorm {

Array::Array(const void* data, DType dtype, std::initializer_list<int64_t> shape,
             std::initializer_list<int64_t> strides)
    : data(const_cast<void*>(data)), dtype(dtype), ndim(static_cast<int>(shape.size())) {
  if (shape.size() > max_dims) throw std::invalid_argument("shape may have 64 axes at most");
  if (strides.size() != 0 && strides.size() != shape.size()) {
    throw std::invalid_argument("strides must be empty or as long as shape");
  }
  std::copy(shape.begin(), shape.end(), this->shape);
  std::copy(strides.begin(), strides.end(), this->strides);
  if (strides.size() == 0) make_dense(*this, c_order(*this));
}

void make_dense_like(Array& array, const Array& model) {
  array.dtype = model.dtype;
  array.ndim = model.ndim;
  std::copy_n(model.shape, std::max(model.ndim, 0), array.shape);
  make_dense(array, memory_order(model));
}

Array dense_like(const Array& model, void* data) {
  Array result;
  result.data = data;
  make_dense_like(result, model);
  return result;
}

Order Order::slice(int first, int last) const {
  Order result;
  for (int i = first; i < last; ++i) result.push(axes[i]);
  return result;
}

Order Order::among(AxisSet set) const {
  Order result;
  for (int axis : *this) {
    if (contains(set, axis)) result.push(axis);
  }
  return result;
}

Order Order::followed_by(const Order& inner) const {
  Order result = *this;
  for (int axis : inner) result.push(axis);
  return result;
}

Order Order::restricted_to(AxisSet set) const {
  Order result;
  for (int axis : *this) {
    if (contains(set, axis)) result.push(__builtin_popcountll(set & ((AxisSet{1} << axis) - 1)));
  }
  return result;
}

Order c_order(const Array& array) {
  Order order;
  for (int axis = 0; axis < array.ndim; ++axis) {
    if (array.shape[axis] != 1) order.push(axis);
  }
  return order;
}

Order memory_order(const Array& array) {
  Order order = c_order(array);
  auto step = [&](int place) { return std::abs(array.strides[order.axes[place]]); };
  for (int next = 1; next < order.size; ++next) {  // a stable insertion sort around zero strides
    for (int place = next, before = next - 1; before >= 0; --before) {
      if (step(before) == 0) continue;
      if (step(before) >= step(place)) break;
      std::swap(order.axes[before], order.axes[place]);
      place = before;
    }
  }
  return order;
}

void make_dense(Array& array, const Order& order) {
  int64_t stride = 1;
  for (int i = order.size - 1; i >= 0; --i) {
    array.strides[order.axes[i]] = stride;
    stride *= std::max<int64_t>(array.shape[order.axes[i]], 1);
  }
  // Any stride serves an axis of length 1. This is the one that C order would give it.
  for (int axis = array.ndim - 1; axis >= 0; --axis) {
    if (array.shape[axis] != 1) continue;
    const int next = axis + 1;
    array.strides[axis] = next == array.ndim ? 1 : array.strides[next] * array.shape[next];
  }
}

}  // namespace pynorm
