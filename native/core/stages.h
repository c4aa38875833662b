// The pointwise stages around a norm and their adjoints, written once for every back end:
//
//   add → gate → statistics → affine → skip → activation or gate → quantize → store
//
// V is a number, or a vector of them. The back end supplies Math, which has the scalar type Real
// and these functions:
//
//   fma(a, b, c)                    a * b + c
//   exp(v)                          for v <= 0
//   sigmoid(v)                      1 / (1 + exp(-v))
//   normal_cdf(v)                   erfc(-v / sqrt(2)) / 2
//   at_least(v, limit)              NaN stays NaN
//   at_most(v, limit)               likewise
//   unless_above(v, limit, a, b)    v <= limit ? a : b
#pragma once

#include "stage_set.h"

// On the CPU each instruction set has types of its own, so a stage need not be forced inline. It
// must not be: GCC would reach it before the functions that it calls, fail to flatten those, and
// keep their vectors on the stack.
#ifdef __CUDACC__
#define PYNORM_STAGE PYNORM_INLINE
#else
#define PYNORM_STAGE inline
#endif

namespace pynorm {

// ReLU passes a gradient where its stored result was positive, and a value at or below this
// threshold rounds to zero in `dtype`. For bfloat16 the threshold is a float32 subnormal.
PYNORM_INLINE constexpr double relu_threshold(DType dtype) {
  return dtype == DType::float16    ? 0x1p-25
         : dtype == DType::bfloat16 ? 0x1p-134
         : dtype == DType::float32  ? 0x1p-150
                                    : 0;
}

// A call's stages, and the options of those that have some.
struct Pipeline {
  Stages stages = Stages::none;
  Activation activation = Activation::none;
  GateActivation gate_activation = GateActivation::silu;
  DType y_dtype = DType::float32;
  double negative_slope = 0;
};

inline Pipeline pipeline_of(const Norm& norm, const Array& x, Stages stages) {
  return {stages, norm.activation, norm.gate_activation, norm.dtype.value_or(x.dtype),
          norm.negative_slope};
}

// A residual or a skip. Each addend gets the sum's gradient as it is, and where the sum is also a
// result, its two gradients are added in turn.
template <class V>
PYNORM_STAGE V add(V value, V addend) {
  return value + addend;
}

template <class Math, class V, class Parameter>
PYNORM_STAGE V affine(V standard, Parameter weight, Parameter bias) {
  return Math::fma(standard, weight, bias);
}

template <class V, class Parameter>
PYNORM_STAGE V affine(V standard, Parameter weight) {
  return standard * weight;
}

// The gradient of x̂. The parameters' gradients, Σ dz * x̂ and Σ dz, are reductions, so the kernels
// compute those.
template <class V, class Parameter>
PYNORM_STAGE V affine_adjoint(V dz, Parameter weight) {
  return dz * weight;
}

// A function's value, and a gradient times its slope. What a kernel does not use is not computed.
template <class V>
struct Activated {
  V value, gradient;
};

template <class Math, class V>
PYNORM_STAGE V silu_slope(V z, V sigmoid) {
  return Math::fma(sigmoid * z, typename Math::Real{1} - sigmoid, sigmoid);
}

// The switch has no default, so that the compiler reports an activation that it lacks.
template <class Math, class V>
PYNORM_STAGE Activated<V> activate(Activation activation, V z, V dy,
                                   typename Math::Real negative_slope,
                                   typename Math::Real relu_threshold) {
  using Real = typename Math::Real;
  switch (activation) {
    case Activation::none:
      break;
    case Activation::relu:
      return {Math::at_least(z, Real{0}), Math::unless_above(z, relu_threshold, V{}, dy)};
    case Activation::leaky_relu:
      return {Math::unless_above(z, Real{0}, z * negative_slope, z),
              Math::unless_above(z, relu_threshold, dy * negative_slope, dy)};
    case Activation::silu: {
      const V sigmoid = Math::sigmoid(z);
      return {z * sigmoid, dy * silu_slope<Math>(z, sigmoid)};
    }
    case Activation::gelu: {
      const V cdf = Math::normal_cdf(z);
      const V density = Math::exp(z * Real(-0.5) * z) * Real(0.3989422804014326779);
      return {z * cdf, dy * Math::fma(z, density, cdf)};
    }
    case Activation::gelu_tanh: {  // (1 + tanh u) / 2 is the sigmoid of 2u
      constexpr Real kLinear = 1.5957691216057307118, kCubic = 0.044715 * kLinear;
      const V sigmoid = Math::sigmoid(z * (z * z * kCubic + kLinear));
      const V bell =
          sigmoid * (Real{1} - sigmoid) * z;  // computed first, since it is zero where z² overflows
      return {z * sigmoid, dy * (sigmoid + Math::fma(bell * z, z * (3 * kCubic), bell * kLinear))};
    }
  }
  return {z, dy};
}

// The stage v * activation(gate). It is linear in v, so apply() also takes a gradient back to v.
template <class V>
struct Gate {
  PYNORM_STAGE V apply(V v) const { return v * factor; }
  PYNORM_STAGE V gate_gradient(V v, V dy) const { return dy * (v * slope); }

  V factor, slope;
};

template <class Math, class V>
PYNORM_STAGE Gate<V> open_gate(GateActivation activation, V gate) {
  const V sigmoid = Math::sigmoid(gate);
  switch (activation) {
    case GateActivation::sigmoid:
      break;
    case GateActivation::silu:
      return {gate * sigmoid, silu_slope<Math>(gate, sigmoid)};
  }
  return {sigmoid, sigmoid * (typename Math::Real{1} - sigmoid)};
}

template <class V>
struct GateGradients {
  V dx, dgate;
};

// The stages before and after a norm, for a kernel that is compiled with the stages `kHas`.
// Run-time branches select those that the call has. Operands are passed as functions, so an operand
// is loaded only if its stage runs.
template <class Math, Stages kHas>
class Pointwise {
  using Real = typename Math::Real;

 public:
  static constexpr bool kGated = has_any(kHas, kGates), kActivated = has_any(kHas, kActivations);

  PYNORM_STAGE explicit Pointwise(const Pipeline& pipeline)
      : stages_(pipeline.stages),
        activation_(pipeline.activation),
        gate_activation_(pipeline.gate_activation),
        negative_slope_(static_cast<Real>(pipeline.negative_slope)),
        relu_threshold_(static_cast<Real>(relu_threshold(pipeline.y_dtype))) {}

  PYNORM_STAGE bool has(Stages stages) const {
    return has_any(kHas, stages) && has_any(stages_, stages);
  }

  PYNORM_STAGE Activation activation() const { return activation_; }
  // Returns a copy with a constant activation and with the stages `always` switched on, so that the
  // compiler can drop those branches.
  PYNORM_STAGE Pointwise with(Activation constant, Stages always = Stages::none) const {
    Pointwise known = *this;
    known.activation_ = constant, known.stages_ = stages_ | always;
    return known;
  }

  template <class V>
  PYNORM_STAGE Gate<V> open(V gate) const {
    return open_gate<Math>(gate_activation_, gate);
  }

  // What is normalized, from x or the total.
  template <class V, class GateOf>
  PYNORM_STAGE V prologue(V x, [[maybe_unused]] GateOf gate) const {
    if constexpr (kGated) {
      if (has(Stages::gate_x)) return gate().apply(x);
    }
    return x;
  }

  // y before it is rounded, from z = x̂ * weight + bias.
  template <class V, class SkipOf, class GateOf>
  PYNORM_STAGE V epilogue(V z, [[maybe_unused]] SkipOf skip, [[maybe_unused]] GateOf gate) const {
    z = with_skip(z, skip);
    if constexpr (kGated) {
      if (has(Stages::gate_y)) return gate().apply(z);
    }
    if constexpr (kActivated) {
      if (activation_ != Activation::none) return activated(z, z).value;
    }
    return z;
  }

  // From dy to the gradient of z, which is also dskip. z() must give the bits that it had forward.
  template <class V, class ZOf, class SkipOf, class GateOf>
  PYNORM_STAGE V epilogue_adjoint(V dy, [[maybe_unused]] ZOf z, [[maybe_unused]] SkipOf skip,
                                  [[maybe_unused]] GateOf gate) const {
    if constexpr (kGated) {
      if (has(Stages::gate_y)) return gate().apply(dy);
    }
    if constexpr (kActivated) {
      if (activation_ != Activation::none) return activated(with_skip<V>(z(), skip), dy).gradient;
    }
    return dy;
  }

  // Finishes the backward pass through a gate before or after the norm, given the gradient of the
  // values that were normalized.
  template <class V>
  PYNORM_STAGE GateGradients<V> gate_adjoint(Gate<V> gate, V x, V z, V dy, V dnormalized) const {
    const bool is_first = has(Stages::gate_x);
    return {is_first ? gate.apply(dnormalized) : dnormalized,
            gate.gate_gradient(is_first ? x : z, is_first ? dnormalized : dy)};
  }

 private:
  template <class V, class SkipOf>
  PYNORM_STAGE V with_skip(V z, [[maybe_unused]] SkipOf skip) const {
    if constexpr (has_any(kHas, Stages::skip)) {
      if (has(Stages::skip)) return add<V>(z, skip());
    }
    return z;
  }

  template <class V>
  PYNORM_STAGE Activated<V> activated(V z, V dy) const {
    constexpr bool is_relu = (kHas & kActivations) == stage_of(Activation::relu);
    return activate<Math>(is_relu ? Activation::relu : activation_, z, dy, negative_slope_,
                          relu_threshold_);
  }

  Stages stages_;
  Activation activation_;
  GateActivation gate_activation_;
  Real negative_slope_, relu_threshold_;
};

PYNORM_INLINE constexpr float quantized_limit(DType dtype) {
  return dtype == DType::int8 ? 127 : 448;
}

// `peak` is the largest |y| of a block, or NaN if any is. The scale is never subnormal, which keeps
// y / scale finite.
PYNORM_INLINE float quantized_scale(float peak, DType dtype) {
  const float scale = peak / quantized_limit(dtype);
  return scale < 0x1p-126f ? 0x1p-126f : scale;
}

// Scales and clips y. The caller then rounds to nearest even, and turns NaN into 0 for int8.
template <class Math, class V, class Scale>
PYNORM_STAGE V quantize(V y, Scale scale, DType dtype) {
  const typename Math::Real limit = quantized_limit(dtype);
  return Math::at_least(Math::at_most(y / scale, limit), -limit);
}

}  // namespace pynorm
