// What a call does besides the bare norm. The core finds a call's stages once. An operator or a
// kernel lists the stages that it has, so a stage that it does not implement cannot reach it.
#pragma once

#include "formulas.h"

namespace pynorm {

// A set, in the order of the pipeline.
enum class Stages : unsigned {
  none = 0,
  add = 1 << 0,       // a residual; backward, dtotal
  gate_x = 1 << 1,    // a gate before the statistics
  clamp = 1 << 2,     // eps_mode="max"
  frozen = 1 << 3,    // running statistics in place of the batch's
  exchange = 1 << 4,  // statistics over several ranks
  weight = 1 << 5,
  weight_offset = 1 << 6,
  bias = 1 << 7,
  broadcast = 1 << 8,  // a weight or bias with more axes than its plain shape
  skip = 1 << 9,
  gate_y = 1 << 10,       // a gate after the weight
  cast = 1 << 11,         // an array of x's shape in another dtype than x's
  quantize = 1 << 12,     // an 8-bit y
  from_output = 1 << 13,  // backward, x holds the forward call's y
  copy_dx = 1 << 14,

  // These follow from a call's shapes. See problem.h.
  parameter_sets = 1 << 15,
  parameters_per_statistic = 1 << 16,
  uncentred_groups = 1 << 17,

  // These decide what the statistics are. See general_problem.h.
  where = 1 << 18,
  segments = 1 << 19,
  given_statistics = 1 << 20,
  moments = 1 << 21,  // the call returns the statistics' counts, perhaps without y

  // The activations come last, in the order of their enumerators. See stage_of().
  first_activation = 1 << 24,
};

PYNORM_INLINE constexpr Stages operator|(Stages a, Stages b) {
  return static_cast<Stages>(static_cast<unsigned>(a) | static_cast<unsigned>(b));
}
PYNORM_INLINE constexpr Stages operator&(Stages a, Stages b) {
  return static_cast<Stages>(static_cast<unsigned>(a) & static_cast<unsigned>(b));
}
PYNORM_INLINE constexpr Stages without(Stages a, Stages b) {
  return static_cast<Stages>(static_cast<unsigned>(a) & ~static_cast<unsigned>(b));
}
PYNORM_INLINE constexpr bool has_any(Stages a, Stages b) { return (a & b) != Stages::none; }
PYNORM_INLINE constexpr bool is_within(Stages a, Stages b) { return (a & b) == a; }
PYNORM_INLINE constexpr Stages only_if(bool condition, Stages stages) {
  return condition ? stages : Stages::none;
}

// In the order of the enumerators. Checks, messages and the Python binding take them from here.
inline constexpr const char* kActivationNames[] = {"none", "relu",      "silu",
                                                   "gelu", "gelu_tanh", "leaky_relu"};
inline constexpr const char* kGateActivationNames[] = {"silu", "sigmoid"};
constexpr int kActivationCount = sizeof kActivationNames / sizeof *kActivationNames;

PYNORM_INLINE constexpr Stages stage_of(Activation activation) {
  const unsigned before_first = static_cast<unsigned>(Stages::first_activation) / 2;
  return only_if(activation != Activation::none,
                 static_cast<Stages>(before_first << static_cast<int>(activation)));
}

// A kernel that leaves the choice to the functions of stages.h has every gate, or every activation.
constexpr Stages kGates = Stages::gate_x | Stages::gate_y;
constexpr Stages kActivations = static_cast<Stages>(
    static_cast<unsigned>(Stages::first_activation) * ((1u << (kActivationCount - 1)) - 1));
constexpr Stages kAffine = Stages::weight | Stages::weight_offset | Stages::bias;
// Only the general kernels have these.
constexpr Stages kGeneralOnly =
    Stages::where | Stages::segments | Stages::given_statistics | Stages::moments;
// The slope of these jumps at zero, so forward and backward must compute bit-identical arguments.
constexpr Stages kKinkedActivations = stage_of(Activation::relu) | stage_of(Activation::leaky_relu);

Stages stages_of(const Norm& norm, const Forward& arrays);
Stages stages_of(const Norm& norm, const Backward& arrays);

// The stages that an operator takes in at least one combination.
Stages stages_taken_by(Operator op);

// These throw std::invalid_argument, naming a stage that cannot be honoured. refuse_stages() is for
// kernels that have no fallback.
void check_stages(Operator op, Stages stages);
[[noreturn]] void refuse_stages(Stages lacking, const char* kernels);

inline void require_stages(Stages stages, Stages declared, const char* kernels) {
  if (!is_within(stages, declared)) refuse_stages(without(stages, declared), kernels);
}

}  // namespace pynorm
