#include "stage_set.h"

#include "shapes.h"

namespace pynorm {
namespace {

constexpr Stages kUsual = kAffine | Stages::broadcast | kActivations | Stages::cast;
constexpr Stages kWithResidual = kUsual | Stages::add | Stages::copy_dx | Stages::quantize;
constexpr Stages kWithGate = without(kUsual, Stages::bias | kActivations) | kGates;
constexpr Stages kAnyStatistics = without(kGeneralOnly, Stages::segments);

// What each operator takes. A call's stages must all be in one row.
constexpr struct {
  Operator op;
  Stages stages;
} kTaken[] = {
    {Operator::layer, kUsual | kAnyStatistics},
    {Operator::layer, kWithResidual},
    {Operator::rms, kUsual | kAnyStatistics},
    {Operator::rms, kWithResidual},
    {Operator::rms, kWithGate},
    {Operator::l2, Stages::clamp | Stages::cast | Stages::from_output | kAnyStatistics},
    {Operator::group, kUsual | Stages::skip | kGeneralOnly},
    {Operator::instance, kUsual | Stages::skip | kGeneralOnly},
    {Operator::batch, kUsual | Stages::skip | Stages::frozen | Stages::exchange | kAnyStatistics},
};

// The stages' names as the caller knows them, for error messages.
constexpr struct {
  Stages stages;
  const char* name;
} kNames[] = {
    {Stages::add, "residual"},
    {kGates, "gate"},
    {Stages::clamp, "eps_mode max"},
    {Stages::frozen, "training=False"},
    {Stages::exchange, "exchange"},
    {Stages::weight, "weight"},
    {Stages::weight_offset, "weight_offset"},
    {Stages::bias, "bias"},
    {Stages::skip, "skip"},
    {kActivations, "activation"},
    {Stages::quantize, "8-bit dtype"},
    {Stages::cast, "dtype"},
    {Stages::from_output, "from_output"},
    {Stages::copy_dx, "dx_copy"},
    {Stages::where, "where"},
    {Stages::segments, "segments"},
    {Stages::given_statistics, "stats"},
    {Stages::moments, "count"},
};

const char* name_of_first(Stages stages) {
  for (const auto& row : kNames) {
    if (has_any(stages, row.stages)) return row.name;
  }
  return "a parameter that broadcasts";
}

template <class Arrays>
Stages in_either_direction(const Norm& norm, const Arrays& arrays) {
  const Operands operands(arrays);
  const int plain_axes = is_channel_norm(norm.op) ? 1 : static_cast<int>(norm.axes.size());
  const bool is_frozen = norm.op == Operator::batch && !norm.training;
  Stages stages = stage_of(norm.activation);
  for (const OperandRow& row : operands) {
    const Array& array = operands[row.array];
    if (!array) continue;
    stages =
        stages | row.stages |
        only_if(row.shape == ShapeRule::full && array.dtype != arrays.x.dtype, Stages::cast) |
        only_if(row.shape == ShapeRule::parameter && array.ndim > plain_axes, Stages::broadcast);
  }
  return without(stages, norm.gate_first ? Stages::gate_y : Stages::gate_x) |
         only_if(arrays.weight && norm.weight_offset != 0, Stages::weight_offset) |
         only_if(norm.eps_mode == EpsMode::max, Stages::clamp) |
         only_if(is_frozen, Stages::frozen) |
         only_if(norm.exchange && !is_frozen, Stages::exchange) |
         only_if(is_quantized(norm), Stages::quantize);
}

}  // namespace

Stages stages_of(const Norm& norm, const Forward& arrays) {
  return in_either_direction(norm, arrays);
}

Stages stages_of(const Norm& norm, const Backward& arrays) {
  return in_either_direction(norm, arrays) | only_if(arrays.from_output, Stages::from_output) |
         only_if(arrays.frozen, Stages::given_statistics);
}

Stages stages_taken_by(Operator op) {
  Stages all = Stages::none;
  for (const auto& row : kTaken) all = all | only_if(row.op == op, row.stages);
  return all;
}

void check_stages(Operator op, Stages stages) {
  for (const auto& row : kTaken) {
    if (row.op == op && is_within(stages, row.stages)) return;
  }
  if (const Stages unknown = without(stages, stages_taken_by(op)); unknown != Stages::none) {
    refuse(name_of_first(unknown), " was given, but this operator has none");
  }
  for (const auto& first : kNames) {
    const Stages one = stages & first.stages;
    Stages companions = Stages::none;
    for (const auto& row : kTaken) {
      companions = companions | only_if(row.op == op && is_within(one, row.stages), row.stages);
    }
    if (is_within(stages, companions)) continue;
    refuse(name_of_first(without(stages, companions)), " cannot go with a given ", first.name);
  }
  refuse("this operator does not take these stages together");
}

void refuse_stages(Stages lacking, const char* kernels) {
  refuse(name_of_first(lacking), " was given, but ", kernels, " lack that stage");
}

}  // namespace pynorm
