// Several vectors that a formula treats as one. Each operation is issued for all of them before the
// next, which hides its latency, and a loop's branches and prefetches are paid once per bundle.
#pragma once

#include "vector.h"

namespace pynorm::cpu::PYNORM_ISA {

template <class V, int count>
struct Bundle {
  V parts[count];
};

// The `lanes` argument for a bundle, as Full is for one vector and int for part of one.
template <int count>
struct Several {};

template <class Lanes>
constexpr int vector_count(Lanes) {
  return 1;
}
template <int count>
constexpr int vector_count(Several<count>) {
  return count;
}

template <class Real, int count>
constexpr int lane_count(Several<count>) {
  return count * kLanes<Real>;
}

template <class T>
constexpr int kPartsOf = 0;
template <class V, int count>
constexpr int kPartsOf<Bundle<V, count>> = count;

// Part k of a bundle. Any other value is broadcast to all parts.
template <class T>
auto part_of(T value, [[maybe_unused]] int k) {
  if constexpr (kPartsOf<T> > 0) {
    return value.parts[k];
  } else {
    return value;
  }
}

template <class Make, int... k>
auto bundle_of(Make make, std::integer_sequence<int, k...>) {
  return Bundle<decltype(make(0)), sizeof...(k)>{{make(k)...}};
}

// make(0), make(1), ...
template <int count, class Make>
auto bundle_of(Several<count>, Make make) {
  return bundle_of(make, std::make_integer_sequence<int, count>{});
}

// Applies a function of vectors to each part of values that may be bundles.
template <class Function, class... Values>
auto partwise(Function function, Values... values) {
  constexpr int count = (kPartsOf<Values> | ...);
  if constexpr (count == 0) {
    return function(values...);
  } else {
    return bundle_of(Several<count>{}, [&](int k) { return function(part_of(values, k)...); });
  }
}

template <class... Values>
using IfBundled = std::enable_if_t<(kPartsOf<Values> | ...) != 0, int>;

template <class A, class B, IfBundled<A, B> = 0>
auto operator+(A a, B b) {
  return partwise([](auto x, auto y) { return x + y; }, a, b);
}
template <class A, class B, IfBundled<A, B> = 0>
auto operator-(A a, B b) {
  return partwise([](auto x, auto y) { return x - y; }, a, b);
}
template <class A, class B, IfBundled<A, B> = 0>
auto operator*(A a, B b) {
  return partwise([](auto x, auto y) { return x * y; }, a, b);
}
template <class A, class B, IfBundled<A, B> = 0>
auto operator/(A a, B b) {
  return partwise([](auto x, auto y) { return x / y; }, a, b);
}
template <class A, class B, class C, IfBundled<A, B, C> = 0>
auto fma(A a, B b, C c) {
  return partwise([](auto x, auto y, auto z) { return fma(x, y, z); }, a, b, c);
}

template <class V, int count>
V sum_of_parts(Bundle<V, count> v) {
  if constexpr (count == 1) {
    return v.parts[0];
  } else {
    auto pair = [&](int k) { return v.parts[2 * k] + v.parts[2 * k + 1]; };
    return sum_of_parts(bundle_of(Several<count / 2>{}, pair));
  }
}

template <class V, int count>
Bundle<V, count> zero_the_rest(Bundle<V, count> v, Several<count>) {
  return v;
}

template <class V, int count>
Bundle<V, count> load(const void* from, Several<count> lanes) {
  return bundle_of(lanes, [&](int k) {
    return load<V>(static_cast<const char*>(from) + k * sizeof(V), Full{});
  });
}

template <class V, int count>
void store(void* to, Bundle<V, count> v, Several<count>, bool streaming = false) {
  auto store_all = [&](bool past_cache) {
#pragma GCC unroll 4
    for (int k = 0; k < count; ++k) {
      store(static_cast<char*>(to) + k * sizeof(V), v.parts[k], Full{}, past_cache);
    }
  };
  streaming ? store_all(true) : store_all(false);
}

}  // namespace pynorm::cpu::PYNORM_ISA
