#include "checks.h"

#include <cfloat>
#include <cmath>
#include <iterator>

#include "overlap.h"
#include "shapes.h"

namespace pynorm {
namespace {

struct Named {
  const char* name;
  const Array& array;
};

void check_view(Named given) {
  const Array& array = given.array;
  if (array.ndim > Array::max_dims) refuse(given.name, " has more than 64 axes");
  if (!name_of(array.dtype)) refuse(given.name, " has the unknown dtype ", int(array.dtype));
  int64_t bytes = size_of(array.dtype);
  for (int axis = 0; axis < array.ndim; ++axis) {
    if (array.shape[axis] < 0 || __builtin_mul_overflow(bytes, array.shape[axis], &bytes)) {
      refuse(given.name, " has the impossible shape ", Shape(array));
    }
  }
  if (bytes == 0) return;
  if (!array.data) refuse(given.name, " has elements but its data pointer is null");
  if (reinterpret_cast<uintptr_t>(array.data) & (size_of(array.dtype) - 1)) {
    refuse(given.name, " must be aligned to the size of ", name_of(array.dtype));
  }
}

void check_shape(Named given, const Shape& shape, const char* whose) {
  if (shape.describes(given.array)) return;
  refuse(given.name, " has shape ", Shape(given.array), ", but must have ", shape,
         ", the shape of ", whose);
}

// `plain` is the shape that needs no broadcast.
void check_broadcast(const Norm& norm, const Array& x, Named given, const Shape& plain) {
  const Array& array = given.array;
  const AxisSet free = free_parameter_axes(norm, x);
  for (int own = array.ndim - 1, axis = x.ndim - 1; own >= 0; --own, --axis) {
    if (axis < 0 || (array.shape[own] != 1 && array.shape[own] != x.shape[axis])) {
      refuse(given.name, " has shape ", Shape(array), ", but must have ", plain,
             ", or broadcast against x of shape ", Shape(x));
    }
    if (array.shape[own] == 1 || contains(free, axis)) continue;
    refuse(given.name, " of shape ", Shape(array), " varies along axis ", axis, " of x, ",
           axis == 0 ? "the samples" : "the positions", ", but may only along the channels",
           contains(free, 0) ? " and the samples" : "");
  }
}

void check_parameter(const Norm& norm, const Array& x, Named given) {
  const Shape plain(x, plain_parameter_axes(norm, x));
  if (given.array.ndim > plain.ndim) return check_broadcast(norm, x, given, plain);
  if (!is_channel_norm(norm.op)) return check_shape(given, plain, "x's normalized axes");
  const Shape per_group{group_count(norm, x)};
  if (plain.describes(given.array) || per_group.describes(given.array)) return;
  if (norm.op != Operator::group) return check_shape(given, plain, "x's channel axis");
  refuse(given.name, " has shape ", Shape(given.array), ", but must have ", plain,
         ", one per channel, or ", per_group, ", one per group");
}

template <class... Pieces>
void check_dtype(Named given, DType dtype, const Pieces&... whose) {
  if (given.array.dtype == dtype) return;
  refuse(given.name, " has dtype ", name_of(given.array.dtype), ", but must have ", name_of(dtype),
         ", the dtype ", whose...);
}

void check_against_model(Named result, Named model, std::optional<DType> chosen) {
  check_shape(result, Shape(model.array), model.name);
  if (chosen) return check_dtype(result, *chosen, "that was asked for");
  check_dtype(result, model.array.dtype, "of ", model.name);
}

void check_is_float(Named given) {
  const DType dtype = given.array.dtype;
  if (is_float(dtype)) return;
  refuse(given.name, " has dtype ", name_of(dtype),
         is_8_bit(dtype) ? ", which only a quantized y may" : ", but must be a float");
}

void check_mask(Named given, const Array& x) {
  const Array& mask = given.array;
  if (mask.dtype != DType::boolean) {
    refuse(given.name, " has dtype ", name_of(mask.dtype), ", but must be boolean");
  }
  for (int own = mask.ndim - 1, axis = x.ndim - 1; own >= 0; --own, --axis) {
    if (axis >= 0 && (mask.shape[own] == 1 || mask.shape[own] == x.shape[axis])) continue;
    refuse(given.name, " has shape ", Shape(mask), ", but must broadcast against x of shape ",
           Shape(x));
  }
}

// The offsets' shape is checked in shape_of_statistics(), and their values by the back end.
void check_offsets(Named given) {
  const DType dtype = given.array.dtype;
  if (dtype == DType::int32 || dtype == DType::int64) return;
  refuse(given.name, " has dtype ", name_of(dtype), ", but must be int32 or int64");
}

Named named(const Operands& operands, Member array) {
  return {operands.row(operands.index_of(array)).label, operands[array]};
}

void check_presence(const Norm& norm, const Operands& operands, const OperandRow& row,
                    Stages stages) {
  const bool is_given(operands[row.array]);
  if (is_given == operands.takes(norm, row)) return;
  if (!is_given) {
    if (row.is_required) refuse(row.label, " is required");
    if (row.role == Role::running && !norm.training && !has_any(stages, Stages::given_statistics)) {
      refuse(row.label, " is required with training=False");
    }
  } else if (row.source != kNoMember && !operands[row.source]) {
    refuse(row.label, " was given, but there is no ", named(operands, row.source).name);
  } else {
    refuse(row.label, " was given, but this operator has none");
  }
}

void check_operands(const Norm& norm, const Operands& operands, Stages stages) {
  const Array& x = operands.x();
  if (!x) refuse("x is required");
  check_view({"x", x});
  check_is_float({"x", x});
  if (operands.segments()) check_view({"segments", operands.segments()});
  const Shape statistics = shape_of_statistics(norm, x, operands.segments());
  if (is_quantized(norm)) check_quantization(norm, x);
  for (const OperandRow& row : operands) {
    const Named given{row.label, operands[row.array]};
    if (given.array || row.is_required || row.role == Role::running)
      check_presence(norm, operands, row, stages);
    if (!given.array || &given.array == &x) continue;
    check_view(given);
    if (row.model != kNoMember) {
      check_against_model(given, named(operands, row.model), chosen_dtype(norm, row));
      continue;
    }
    if (row.shape != ShapeRule::mask && row.shape != ShapeRule::offsets) check_is_float(given);
    switch (row.shape) {
      case ShapeRule::full:
        check_shape(given, Shape(x), "x");
        break;
      case ShapeRule::parameter:
        check_parameter(norm, x, given);
        if (!operands.segments() || given.array.ndim < 2 || given.array.shape[0] == 1) break;
        refuse(given.name, " of shape ", Shape(given.array),
               " varies along axis 0 of x, but with segments may only along the channels");
      case ShapeRule::mask:
        check_mask(given, x);
        break;
      case ShapeRule::offsets:
        check_offsets(given);
        break;
      case ShapeRule::statistic:
        check_shape(given, statistics, "this call's statistics");
        break;
      case ShapeRule::scales:
        check_shape(given, shape_of_scales(norm, x), "x with a value per block");
        check_dtype(given, DType::float32, "of scales");
        break;
      case ShapeRule::one_scale:
        if (element_count(given.array) == 1) break;
        refuse(given.name, " has shape ", Shape(given.array), ", but must be one value");
    }
  }
}

void check_disjoint(const Outputs& outputs, const Operands& operands) {
  for (const OperandRow* const& a : outputs) {
    if (overlaps_itself(operands[a->array])) {
      refuse(a->label, " is written, so its elements must not share memory as a broadcast's do");
    }
    for (auto b = outputs.begin(); b != &a; ++b) {
      if (!overlap(operands[a->array], operands[(*b)->array])) continue;
      refuse((*b)->label, " and ", a->label, " overlap; each output needs memory of its own");
    }
  }
}

// These switches have no default, so that the compiler reports a new enumerator.
bool is_known(Operator op) {
  switch (op) {
    case Operator::layer:
    case Operator::rms:
    case Operator::l2:
    case Operator::group:
    case Operator::instance:
    case Operator::batch:
      return true;
  }
  return false;
}

bool is_known(EpsMode mode) {
  switch (mode) {
    case EpsMode::add:
    case EpsMode::max:
      return true;
  }
  return false;
}

bool is_known(Activation value) { return static_cast<size_t>(value) < std::size(kActivationNames); }
bool is_known(GateActivation value) {
  return static_cast<size_t>(value) < std::size(kGateActivationNames);
}
bool is_known(DType dtype) { return name_of(dtype) && (is_float(dtype) || is_8_bit(dtype)); }

template <class Enum>
void check_enumerator(const char* name, Enum value) {
  if (!is_known(value)) refuse(name, " has the unknown value ", static_cast<int>(value));
}

template <class Arrays>
Stages check_either_direction(const Norm& norm, const Arrays& arrays) {
  check_enumerator("op", norm.op);
  check_enumerator("eps_mode", norm.eps_mode);
  check_enumerator("activation", norm.activation);
  check_enumerator("gate_activation", norm.gate_activation);
  if (norm.dtype) check_enumerator("dtype", *norm.dtype);
  if (norm.total_dtype) check_enumerator("total_dtype", *norm.total_dtype);
  if (norm.total_dtype && is_8_bit(*norm.total_dtype)) {
    refuse("total_dtype must be a float of 16 bits or more, got ", name_of(*norm.total_dtype));
  }
  if (!(std::isfinite(norm.eps) && norm.eps >= 0)) {
    refuse("eps must be finite and not negative, got ", norm.eps);
  }
  if (!std::isfinite(norm.weight_offset)) {
    refuse("weight_offset must be finite, got ", norm.weight_offset);
  }
  if (!(std::abs(norm.negative_slope) <= FLT_MAX)) {
    refuse("negative_slope must be finite in float32, got ", norm.negative_slope);
  }
  const Operands operands(arrays);
  const Stages stages = stages_of(norm, arrays);
  check_stages(norm.op, stages);
  if (norm.op == Operator::batch && norm.training && has_any(stages, Stages::given_statistics)) {
    refuse("stats that are given, and frozen=True, need training=False");
  }
  check_operands(norm, operands, stages);
  check_disjoint(Outputs(norm, operands), operands);
  return stages;
}

}  // namespace

std::vector<int64_t> statistics_shape(const Norm& norm, const Array& x, const Array& segments) {
  check_enumerator("op", norm.op);
  if (!x) refuse("x is required");
  check_view({"x", x});
  if (segments) check_view({"segments", segments});
  const Shape shape = shape_of_statistics(norm, x, segments);
  return {shape.lengths, shape.lengths + shape.ndim};
}

void check_running_variance(double count, bool unbiased) {
  if (count != 1 || !unbiased) return;
  refuse("x has one value per channel, which gives running_var no unbiased variance; ",
         "use a larger batch or unbiased=False");
}

Stages check(const Norm& norm, const Forward& a) {
  const Stages stages = check_either_direction(norm, a);
  if (!a.y && !a.count) refuse("out (y) is required");
  if (a.count && has_any(stages, Stages::frozen | Stages::given_statistics)) {
    refuse("count, as moments asks for it, cannot go with stats or training=False");
  }
  if (a.variance && !a.count && (norm.op != Operator::batch || a.given_rstd)) {
    refuse("variance was given, but ",
           a.given_rstd ? "stats have none" : "this operator has it only with count");
  }
  if (is_quantized(norm) && bool(a.scale) == bool(a.fixed_scale)) {
    refuse("a quantized y needs either a scale to write or a fixed one");
  }
  if (a.fixed_scale && norm.block) refuse("block cannot go with a given scale, which serves all");
  if (norm.op != Operator::batch) return stages;
  if (!(norm.momentum >= 0 && norm.momentum <= 1)) {
    refuse("momentum must be in [0, 1], got ", norm.momentum);
  }
  const int64_t channels = group_count(norm, a.x);
  if (norm.training && a.running_var && !norm.exchange && !a.where && channels > 0) {
    check_running_variance(static_cast<double>(element_count(a.x) / channels), norm.unbiased);
  }
  return stages;
}

Stages check(const Norm& norm, const Backward& a) {
  const Stages stages = check_either_direction(norm, a);
  if (is_quantized(norm)) refuse("dtype ", name_of(*norm.dtype), " quantizes, and has no gradient");
  return stages;
}

}  // namespace pynorm
