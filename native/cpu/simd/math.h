// The functions that stages.h asks of a back end, on vectors and bundles.
#pragma once

#include "bundle.h"

namespace pynorm::cpu::PYNORM_ISA {

// Polynomials, from the constant term up, and their relative errors.
//   kDecay  e^-r for |r| <= ln(2) / 2: 9e-8 and 2e-16.
//   kTail   (a + kPivot) * e^(a²/2) * P(N > a), in u = (a - kPivot) / (a + kPivot), for every a at
//           which that probability is in range: 1e-7 and 8e-15.
template <class Real>
struct Fits {
  static constexpr float kDecay[] = {
      1, -0.999999707f, 0.499991495f, -0.166676363f, 0.0418979332f, -8.29030653e-3f};
  static constexpr float kPivot = 3;
  static constexpr float kTail[] = {0.729083663f,   -0.5093319f,      0.230019617f,
                                    -0.047262585f,  -0.0104833721f,   0.00695129793f,
                                    0.00109366593f, -0.000936934286f, -0.000293699355f};
};

template <>
struct Fits<double> {
  // clang-format off
  static constexpr double kDecay[] = {
      1, -1.0000000000000056, 0.4999999999999798, -0.16666666666564628, 0.04166666666820291,
      -0.008333333382944955, 0.0013888888529057512, -0.00019841173084537224,
      2.4801900280945013e-05, -2.7639188275048597e-06, 2.749198581973762e-07};
  static constexpr double kPivot = 5;
  static constexpr double kTail[] = {
      0.7691930497500601, -0.6653825028899704, 0.49530561597065015, -0.3135331566780592,
      0.1650203661436177, -0.06911863855411204, 0.02079506722696241, -0.0029933782946562114,
      -0.0007978729466501475, 0.0005449070650789027, -5.935859105756054e-05,
      -4.978616726439532e-05, 1.6631003356385666e-05, 4.0179351604745525e-06,
      -2.680282551120693e-06, -3.62989463628825e-07, 3.426332331727725e-07,
      4.136582004281757e-08, -2.0115092548534826e-08};
  // clang-format on
};

template <class Number>
struct Math {
  using Real = Number;

  template <class A, class B, class C>
  static auto fma(A a, B b, C c) {
    return PYNORM_ISA::fma(a, b, c);
  }

  template <class V>
  static V at_least(V v, Real limit) {
    return partwise([=](One part) { return PYNORM_ISA::at_least(part, splat(limit)); }, v);
  }

  template <class V>
  static V at_most(V v, Real limit) {
    return partwise([=](One part) { return PYNORM_ISA::at_most(part, splat(limit)); }, v);
  }

  template <class V>
  static V unless_above(V v, Real limit, V below, V above) {
    return partwise([=](One test, One a, One b) { return test <= limit ? a : b; }, v, below, above);
  }

  template <class V>
  static V exp(V v) {
    return decay_plus(Real{0} - v, 0);
  }

  template <class V>
  static V sigmoid(V v) {
    return Real{1} / decay_plus(at_least(v, kSingle ? -89 : -710), 1);
  }

  template <class V>
  static V normal_cdf(V v) {
    constexpr Real kPivot = Fits<Real>::kPivot;
    const V t = Real{1} / (partwise([](One part) { return magnitude(part); }, v) + kPivot);
    const V u = fma(t, splat(-2 * kPivot), splat<Real>(1));
    const V tail = exp(v * Real(-0.5) * v) * (t * polynomial(Fits<Real>::kTail, u));
    return partwise([](One side, One p) { return side > 0 ? 1 - p : p; }, v, tail);
  }

 private:
  using One = Vec<Real>;
  static constexpr bool kSingle = sizeof(Real) == 4;

  template <size_t degree = 0, size_t count, class V>
  static auto polynomial(const Real (&terms)[count], V r) {
    if constexpr (degree + 1 == count) {
      return splat(terms[degree]);
    } else {
      return fma(polynomial<degree + 1>(terms, r), r, splat(terms[degree]));
    }
  }

  // e^-z + addend, as 2^k * e^-r with a whole k. The least k gives zero, and the largest infinity.
  template <class V>
  static V decay_plus(V z, Real addend) {
    using Bits = Vec<std::conditional_t<kSingle, uint32_t, uint64_t>>;
    // Adding this rounds to an integer, and leaves it in the low bits with the exponent's bias.
    constexpr Real kRounder = kSingle ? 0x1.8p23 + 127 : 0x1.8p52 + 1023;
    constexpr double kLn2 = 0.6931471805599453094;
    // In float32, ln(2) is not split in two. That is off by 2e-9 * k, which shows only where the
    // result is negligible.
    constexpr Real kLn2Head = kSingle ? kLn2 : 0x1.62e4p-1, kLn2Tail = 1.4286068203094172321e-6;
    auto to_exponent = [](One v) { return bits_as<One>(bits_as<Bits>(v) << (kSingle ? 23 : 52)); };

    z = at_most(z, kSingle ? 88 : 709);
    const V biased = fma(z, splat<Real>(-1 / kLn2), splat(kRounder));
    const V k = biased - kRounder;
    V r = fma(k, splat(kLn2Head), z);
    if constexpr (!kSingle) r = fma(k, splat(kLn2Tail), r);
    return fma(partwise(to_exponent, biased), polynomial(Fits<Real>::kDecay, r), splat(addend));
  }
};

}  // namespace pynorm::cpu::PYNORM_ISA
