// The fused activations and their slopes.
#pragma once

#include "cpu/simd/bundle.h"
#include "cpu/tile.h"
#include "stages.h"

namespace pynorm::cpu::PYNORM_ISA {

// The polynomials with the least relative error from e^-r for |r| <= ln(2) / 2: 9e-8 and 2e-16.
template <class Real>
struct Decay {
  static constexpr float kTerms[6] = {
      1, -0.999999707f, 0.499991495f, -0.166676363f, 0.0418979332f, -8.29030653e-3f};
};
template <>
struct Decay<double> {
  static constexpr double kTerms[11] = {1,
                                        -1.0000000000000056,
                                        0.4999999999999798,
                                        -0.16666666666564628,
                                        0.04166666666820291,
                                        -0.008333333382944955,
                                        0.0013888888529057512,
                                        -0.00019841173084537224,
                                        2.4801900280945013e-05,
                                        -2.7639188275048597e-06,
                                        2.749198581973762e-07};
};

template <class Real, size_t degree = 0, class V>
auto decay(V r) {
  constexpr Real term = Decay<Real>::kTerms[degree];
  if constexpr (degree + 1 == sizeof Decay<Real>::kTerms / sizeof(Real)) {
    return splat(term);
  } else {
    return fma(decay<Real, degree + 1>(r), r, splat(term));
  }
}

// 1 + e^-z, as 1 + 2^k * e^-r with a whole k. The largest k gives an infinite 2^k.
template <class Real, class V>
V inverse_sigmoid(V z) {
  constexpr bool single = sizeof(Real) == 4;
  using Bits = Vec<std::conditional_t<single, uint32_t, uint64_t>>;
  // Adding this rounds to an integer, and leaves it in the low bits with the exponent's bias.
  constexpr Real kRounder = single ? 0x1.8p23 + 127 : 0x1.8p52 + 1023;
  constexpr double kLn2 = 0.6931471805599453094;
  constexpr Real kLn2Head = 0x1.62e4p-1, kLn2Tail = 1.4286068203094172321e-6;
  auto clamp = [](Vec<Real> v) {
    return at_least(at_most(v, splat<Real>(50)), splat<Real>(single ? -89 : -710));
  };
  auto to_exponent = [](Vec<Real> v) {
    return bits_as<Vec<Real>>(bits_as<Bits>(v) << (single ? 23 : 52));
  };

  z = partwise(clamp, z);
  V biased = fma(z, splat<Real>(-1 / kLn2), splat(kRounder));
  V k = biased - kRounder;
  V r = fma(k, splat(kLn2Tail), fma(k, splat(kLn2Head), z));
  return fma(partwise(to_exponent, biased), decay<Real>(r), splat<Real>(1));
}

template <Form form, class Real, class V>
V activate(V z) {
  if constexpr (form == Form::channel_relu) {
    return partwise([](Vec<Real> v) { return at_least(v, Vec<Real>{}); }, z);
  } else if constexpr (form == Form::channel_silu) {
    return z / inverse_sigmoid<Real>(z);
  } else {
    static_assert(form == Form::channel);
    return z;
  }
}

// dy times the activation's slope at z.
template <Form form, class Real, class V>
V activation_gradient(V dy, V z, Real relu_threshold) {
  if constexpr (form == Form::channel_relu) {
    auto gate = [=](Vec<Real> g, Vec<Real> v) { return v <= relu_threshold ? Vec<Real>{} : g; };
    return partwise(gate, dy, z);
  } else {
    static_assert(form == Form::channel_silu);
    V sigmoid = Real{1} / inverse_sigmoid<Real>(z);
    return dy * fma(sigmoid * z, Real{1} - sigmoid, sigmoid);
  }
}

}  // namespace pynorm::cpu::PYNORM_ISA
