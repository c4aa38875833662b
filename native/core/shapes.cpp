#include "shapes.h"

#include <algorithm>

namespace pynorm {
namespace {

int checked_axis(const char* name, int64_t axis, const Array& x) {
  if (axis < -x.ndim || axis >= x.ndim) {
    refuse(name, " ", axis, " is out of range for x of shape ", Shape(x), ", which has ", x.ndim,
           x.ndim == 1 ? " axis" : " axes");
  }
  return static_cast<int>(axis < 0 ? axis + x.ndim : axis);
}

// Calls visit(axis) as axes_in_x() describes.
template <class Visit>
void visit_statistics_axes(const Norm& norm, const Array& x, Visit visit) {
  if (is_channel_norm(norm.op)) {
    const int channels = channel_axis(norm, x);
    if (norm.op != Operator::batch) visit(0);
    return visit(norm.op == Operator::group ? kGroups : channels);
  }
  const AxisSet reduced = reduced_axes(norm, x);
  for (int axis = 0; axis < x.ndim; ++axis) {
    if (!contains(reduced, axis)) visit(axis);
  }
}

}  // namespace

AxisSet plain_parameter_axes(const Norm& norm, const Array& x) {
  return is_channel_norm(norm.op) ? AxisSet{1} << channel_axis(norm, x) : reduced_axes(norm, x);
}

AxisSet free_parameter_axes(const Norm& norm, const Array& x) {
  if (!is_channel_norm(norm.op)) return ~AxisSet{0};
  return plain_parameter_axes(norm, x) | AxisSet{norm.op != Operator::batch};
}

Shape shape_of_statistics(const Norm& norm, const Array& x, const Array& segments) {
  Shape shape;
  visit_statistics_axes(norm, x, [&](int axis) {
    shape.push(axis == kGroups ? group_count(norm, x) : x.shape[axis]);
  });
  if (!segments) return shape;
  if (!has_any(stages_taken_by(norm.op), Stages::segments)) {
    refuse("segments was given, but only group and instance norm have them");
  }
  if (x.ndim != 2)
    refuse("x has shape ", Shape(x), ", but with segments must be (total, channels)");
  if (segments.ndim != 1 || segments.shape[0] < (x.shape[0] == 0 ? 1 : 2)) {
    refuse("segments has shape ", Shape(segments), ", but must be the S + 1 offsets of S segments");
  }
  shape.lengths[0] = segments.shape[0] - 1;
  return shape;
}

Shape shape_of_scales(const Norm& norm, const Array& x) {
  Shape shape(x);
  int64_t& row = shape.lengths[x.ndim - 1];
  row = norm.block ? row / *norm.block : 1;
  return shape;
}

void check_quantization(const Norm& norm, const Array& x) {
  if (const AxisSet axes = reduced_axes(norm, x); axes != AxisSet{1} << (x.ndim - 1)) {
    refuse("axis must be the last one alone where y is quantized");
  }
  const int64_t row = x.shape[x.ndim - 1];
  if (norm.block && (*norm.block <= 0 || row % *norm.block != 0)) {
    refuse("block must be positive and divide the ", row, " values of a row, got ", *norm.block);
  }
}

const char* name_of(DType dtype) {
  switch (dtype) {
    case DType::float32:
      return "float32";
    case DType::float64:
      return "float64";
    case DType::float16:
      return "float16";
    case DType::bfloat16:
      return "bfloat16";
    case DType::int8:
      return "int8";
    case DType::float8_e4m3fn:
      return "float8_e4m3fn";
    case DType::boolean:
      return "bool";
    case DType::int32:
      return "int32";
    case DType::int64:
      return "int64";
  }
  return nullptr;
}

AxisSet reduced_axes(const Norm& norm, const Array& x) {
  if (norm.axes.empty()) refuse("axis is empty; it must name at least one axis of x");
  AxisSet set = 0;
  for (int64_t given : norm.axes) {
    const int axis = checked_axis("axis", given, x);
    if (contains(set, axis)) refuse("axis ", axis, " is repeated; name each axis once");
    set |= AxisSet{1} << axis;
  }
  return set;
}

int channel_axis(const Norm& norm, const Array& x) {
  if (x.ndim < 2) refuse("x has shape ", Shape(x), ", but needs a batch axis and a channel_axis");
  const int axis = checked_axis("channel_axis", norm.channel_axis, x);
  if (axis == 0) refuse("channel_axis ", norm.channel_axis, " is the batch; it may be any other");
  return axis;
}

int64_t group_count(const Norm& norm, const Array& x) {
  const int64_t channels = x.shape[channel_axis(norm, x)];
  if (norm.op != Operator::group) return channels;
  if (norm.num_groups <= 0 || channels % norm.num_groups != 0) {
    refuse("num_groups must be positive and divide the ", channels, " channels, got ",
           norm.num_groups);
  }
  return norm.num_groups;
}

std::vector<int> axes_in_x(const Norm& norm, const OperandRow& row, int x_ndim, int ndim) {
  if (x_ndim > Array::max_dims) refuse("x has more than 64 axes");
  Array x;
  std::fill_n(x.shape, x.ndim = x_ndim, 1);
  std::vector<int> axes;
  if (row.shape == ShapeRule::one_scale) return std::vector<int>(ndim, kNoAxis);
  if (row.shape == ShapeRule::offsets) return {kOffsets};
  if (row.shape == ShapeRule::mask) {
    for (int axis = std::max(x_ndim - ndim, 0); axis < x_ndim; ++axis) axes.push_back(axis);
    return axes;
  }
  if (row.shape == ShapeRule::statistic) {
    visit_statistics_axes(norm, x, [&](int axis) { axes.push_back(axis); });
    return axes;
  }
  const bool is_parameter = row.shape == ShapeRule::parameter;
  const AxisSet plain = is_parameter ? plain_parameter_axes(norm, x) : ~AxisSet{0};
  const bool broadcasts = is_parameter && ndim > __builtin_popcountll(plain) && ndim <= x_ndim;
  const AxisSet allowed = broadcasts ? free_parameter_axes(norm, x) : plain;
  for (int axis = broadcasts ? x_ndim - ndim : 0; axis < x_ndim; ++axis) {
    if (contains(allowed, axis) || broadcasts)
      axes.push_back(contains(allowed, axis) ? axis : kNoAxis);
  }
  return axes;
}

void describe_result(const Norm& norm, const Operands& operands, const OperandRow& row,
                     Array& result) {
  if (is_quantized(norm)) check_quantization(norm, operands.x());
  if (row.model != kNoMember) {
    make_dense_like(result, operands[row.model]);
    result.dtype = chosen_dtype(norm, row).value_or(result.dtype);
    if (is_8_bit(result.dtype)) make_dense(result, c_order(result));  // as matrix products want it
    return;
  }
  const bool is_scale = row.shape == ShapeRule::scales;
  const Shape shape = is_scale ? shape_of_scales(norm, operands.x())
                               : shape_of_statistics(norm, operands.x(), operands.segments());
  result.dtype = is_scale ? DType::float32 : DType::float64;
  std::copy_n(shape.lengths, result.ndim = shape.ndim, result.shape);
  make_dense(result, c_order(result));
}

}  // namespace pynorm
