#include "parameter_layout.h"

namespace pynorm {
namespace {

bool broadcasts(AxisSet own, const Array& parameter) {
  return parameter.ndim > __builtin_popcountll(own);
}

// The parameter with as many axes as x has. Those that it lacks have length 1.
Array with_axes_of(const Array& x, AxisSet own, const Array& parameter) {
  const bool takes_the_last = broadcasts(own, parameter);
  Array view;
  view.data = parameter.data, view.dtype = parameter.dtype, view.ndim = x.ndim;
  for (int axis = x.ndim - 1, left = parameter.ndim; axis >= 0; --axis) {
    const bool has = left > 0 && (takes_the_last || contains(own, axis));
    left -= has;
    view.shape[axis] = has ? parameter.shape[left] : 1;
    view.strides[axis] = has ? parameter.strides[left] : 0;
  }
  return view;
}

// Repeats the view along those of `axes` that it lacks, and returns them.
AxisSet stretch(Array& view, const Array& x, const Order& axes) {
  AxisSet stretched = 0;
  for (int axis : axes) {
    if (view.shape[axis] != 1) continue;
    view.shape[axis] = x.shape[axis], view.strides[axis] = 0;
    stretched |= AxisSet{1} << axis;
  }
  return stretched;
}

AxisSet long_axes(const Array& array) {
  AxisSet axes = 0;
  for (int axis = 0; axis < array.ndim; ++axis) axes |= AxisSet{array.shape[axis] != 1} << axis;
  return axes;
}

}  // namespace

AxisSet set_axes(const Array& x, AxisSet own, const Array& parameter) {
  return broadcasts(own, parameter) ? long_axes(with_axes_of(x, own, parameter)) & ~own : 0;
}

Parameter ParameterLayout::read(const Array& parameter) const {
  if (!parameter) return {};
  Array view = with_axes_of(x_, own_, parameter);
  if (broadcasts(own_, parameter)) stretch(view, x_, values_);
  const AxisSet varying = long_axes(view);
  if (!(varying & ~own_)) return {staging_.parameter(view, values_.among(varying))};

  stretch(view, x_, sets_);
  const bool usable = is_dense(view, values_) && merged_stride(view, sets_);
  const Array& staged = staging_.whole_input(view, usable, sets_.followed_by(values_));
  return {{staged.data, staged.dtype}, *merged_stride(staged, sets_)};
}

ParameterGradient ParameterLayout::gradient(const Array& gradient, bool accumulate) const {
  if (!gradient) return {};
  const Order order = sets_.followed_by(values_);
  Array view = with_axes_of(x_, own_, gradient);
  const ParameterGradient total = staging_.gradient(view, order.among(long_axes(view)), accumulate);
  const AxisSet repeated = stretch(view, x_, broadcasts(own_, gradient) ? order : sets_);

  // From the last sum back to what the kernels write, each undoing one axis.
  ParameterGradient to = total;
  int64_t inner = 1;
  for (int place = order.size - 1; place >= 0; --place) {
    const int axis = order.axes[place];
    if (contains(repeated, axis)) {
      const int64_t outer = element_count(view, order.slice(0, place).among(~repeated));
      to = staging_.summed_into(to, outer, view.shape[axis], inner);
    }
    inner *= view.shape[axis];
  }
  return to;
}

}  // namespace pynorm
