// The fused activations and their slopes.
#pragma once

#include "cpu/simd/vector.h"
#include "cpu/tile.h"

namespace pynorm::cpu::PYNORM_ISA {

// The series of e^r from the term of degree `from` to that of `to`, divided by r^from.
template <int from, int to, class V>
V exponential_series(V r) {
  constexpr Lane<V> coefficient = [] {
    double factorial = 1;
    for (int k = 2; k <= from; ++k) factorial *= k;
    return static_cast<Lane<V>>(1 / factorial);
  }();
  if constexpr (from == to) {
    return splat(coefficient);
  } else {
    return fma(exponential_series<from + 1, to>(r), r, splat(coefficient));
  }
}

// 1 + e^t, as 1 + 2^k * e^r with |r| <= ln(2) / 2. The largest k gives an infinite 2^k.
template <class V>
V one_plus_exponential(V t) {
  using Real = Lane<V>;
  constexpr bool single = sizeof(Real) == 4;
  using Bits = Vec<std::conditional_t<single, uint32_t, uint64_t>>;
  constexpr int kMantissaBits = single ? 23 : 52;
  // Adding this rounds to an integer, and leaves it in the low bits with the exponent's bias.
  constexpr Real kRounder = single ? 0x1.8p23 + 127 : 0x1.8p52 + 1023;
  constexpr double kLn2 = 0.6931471805599453094, kLn2Head = 0x1.62e4p-1;
  constexpr Real kLn2Tail = 1.4286068203094172321e-6;

  t = at_most(at_least(t, splat<Real>(-50)), splat<Real>(single ? 89 : 710));
  const V biased = fma(t, splat<Real>(1 / kLn2), splat(kRounder));
  const V k = biased - kRounder;
  const V r = fma(k, splat(-kLn2Tail), fma(k, splat<Real>(-kLn2Head), t));
  const V power = bits_as<V>(bits_as<Bits>(biased) << kMantissaBits);
  return fma(power, exponential_series<0, single ? 6 : 12>(r), splat<Real>(1));
}

template <Form form, class V>
V activate(V z) {
  if constexpr (form == Form::channel_relu) return at_least(z, V{});
  if constexpr (form == Form::channel_silu) return z / one_plus_exponential(-z);
  return z;
}

// dy times the activation's slope at z.
template <Form form, class V>
V activation_gradient(V dy, V z, Lane<V> relu_threshold) {
  if constexpr (form == Form::channel_relu) return z <= relu_threshold ? V{} : dy;
  const V sigmoid = 1 / one_plus_exponential(-z);
  return dy * fma(sigmoid * z, 1 - sigmoid, sigmoid);
}

}  // namespace pynorm::cpu::PYNORM_ISA
