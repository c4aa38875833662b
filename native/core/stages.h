// The pointwise stages around a norm and their derivatives, written once for every back end:
//
//   add → gate → statistics → affine → skip → activation or gate → quantize → store
//
// V is a number, or a vector of them. Math is the back end's, with the type Real of one number and
//
//   fma(a, b, c)                    a * b + c
//   exp(v)                          for v <= 0
//   sigmoid(v)                      1 / (1 + exp(-v))
//   normal_cdf(v)                   erfc(-v / sqrt(2)) / 2
//   at_least(v, limit)              NaN stays NaN
//   at_most(v, limit)               likewise
//   zero_unless_above(v, limit, w)  v <= limit ? 0 : w
#pragma once

#include "formulas.h"

// On the CPU each instruction set has types of its own, so a stage need not be forced inline. It
// must not be: GCC would reach it before the functions that it calls, fail to flatten those, and
// keep their vectors on the stack.
#ifdef __CUDACC__
#define PYNORM_STAGE PYNORM_INLINE
#else
#define PYNORM_STAGE inline
#endif

namespace pynorm {

// In the order of the enumerators. Checks, messages and the Python binding take them from here.
inline constexpr const char* kActivationNames[] = {"none", "relu", "silu", "gelu", "gelu_tanh"};
inline constexpr const char* kGateActivationNames[] = {"silu", "sigmoid"};

// ReLU passes a gradient where its stored result was positive, so not where the value before
// rounding was at or below this. For bfloat16 it is a float32 subnormal.
PYNORM_INLINE constexpr double relu_threshold(DType dtype) {
  return dtype == DType::float16    ? 0x1p-25
         : dtype == DType::bfloat16 ? 0x1p-134
         : dtype == DType::float32  ? 0x1p-150
                                    : 0;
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
                                   typename Math::Real relu_threshold) {
  using Real = typename Math::Real;
  switch (activation) {
    case Activation::none:
      break;
    case Activation::relu:
      return {Math::at_least(z, Real{0}), Math::zero_unless_above(z, relu_threshold, dy)};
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
          sigmoid * (Real{1} - sigmoid) * z;  // first, since it is zero where z² overflows
      return {z * sigmoid, dy * (sigmoid + Math::fma(bell * z, z * (3 * kCubic), bell * kLinear))};
    }
  }
  return {z, dy};
}

template <class Math, class V>
PYNORM_STAGE V activate(Activation activation, V z) {
  return activate<Math>(activation, z, z, 0).value;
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

PYNORM_INLINE constexpr float quantized_limit(DType dtype) {
  return dtype == DType::int8 ? 127 : 448;
}

// `peak` is the largest |y| of a block, or NaN if any is. A normal scale keeps y / scale finite.
PYNORM_INLINE float quantized_scale(float peak, DType dtype) {
  const float scale = peak / quantized_limit(dtype);
  return scale < 0x1p-126f ? 0x1p-126f : scale;
}

// What is left is to round, to nearest even. NaN becomes 0 in int8.
template <class Math, class V, class Scale>
PYNORM_STAGE V quantize(V y, Scale scale, DType dtype) {
  const typename Math::Real limit = quantized_limit(dtype);
  return Math::at_least(Math::at_most(y / scale, limit), -limit);
}

}  // namespace pynorm
