#include "parameter_layout.h"

namespace pynorm {
namespace {

bool broadcasts(AxisSet own, const Array& parameter) {
  return parameter.ndim > __builtin_popcountll(own);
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

}  // namespace

Array with_axes_of(const Array& x, AxisSet own, const Array& array) {
  const bool takes_the_last = broadcasts(own, array);
  Array view;
  view.data = array.data, view.dtype = array.dtype, view.ndim = x.ndim;
  for (int axis = x.ndim - 1, left = array.ndim; axis >= 0; --axis) {
    const bool has = left > 0 && (takes_the_last || contains(own, axis));
    left -= has;
    view.shape[axis] = has ? array.shape[left] : 1;
    view.strides[axis] = has ? array.strides[left] : 0;
  }
  return view;
}

AxisSet varying_axes(const Array& x, AxisSet own, const Array& parameter) {
  return parameter ? long_axes(with_axes_of(x, own, parameter)) : 0;
}

bool ParameterLayout::repeat(Array& view, bool is_broadcast) const {
  if (is_broadcast) stretch(view, x_, values_);
  const AxisSet varying = long_axes(view);
  if (!(varying & ~own_)) return is_dense(view, values_.among(varying));
  stretch(view, x_, sets_);
  return is_dense(view, values_) && merged_stride(view, sets_);
}

Parameter ParameterLayout::read(const Array& parameter) const {
  if (!parameter) return {};
  Array view = with_axes_of(x_, own_, parameter);
  const bool usable = repeat(view, broadcasts(own_, parameter));
  const Order sets = sets_.among(long_axes(view));
  const Array& staged =
      staging_.whole_input(view, usable, sets.followed_by(values_.among(long_axes(view))));
  return {{staged.data, staged.dtype}, sets.size ? *merged_stride(staged, sets) : 0};
}

int64_t ParameterLayout::scratch_bytes(const Array& parameter, bool with_gradient) const {
  if (!parameter) return 0;
  Array view = with_axes_of(x_, own_, parameter);
  const int64_t copied = repeat(view, broadcasts(own_, parameter)) ? 0 : element_count(view);
  const int64_t sums = element_count(x_, sets_.followed_by(values_));
  const bool is_summed = with_gradient && sums > element_count(parameter);
  return copied * size_of(parameter.dtype) + is_summed * sums * int64_t{sizeof(double)};
}

ParameterGradient ParameterLayout::gradient(const Array& gradient, bool accumulate) const {
  if (!gradient) return {};
  const Order order = sets_.followed_by(values_);
  Array view = with_axes_of(x_, own_, gradient);
  const ParameterGradient total = staging_.gradient(view, order.among(long_axes(view)), accumulate);
  const AxisSet repeated = stretch(view, x_, broadcasts(own_, gradient) ? order : sets_);

  // Chains one sum per repeated axis, from the final gradient back to what the kernels write.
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
