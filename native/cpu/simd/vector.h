// Vector operations that read the same on every instruction set.
#pragma once

#include <utility>

#if defined(__AVX512F__)
#include "avx512.h"
#elif defined(__AVX2__)
#include "avx2.h"
#else
#include "portable.h"
#endif

namespace pynorm::cpu::PYNORM_ISA {

// A loop body takes a lane count: Full, or an int for the tail. So it is written once.
struct Full {};

template <class Real>
constexpr int lane_count(Full) {
  return kLanes<Real>;
}
template <class Real>
constexpr int lane_count(int lanes) {
  return lanes;
}

template <class Real, class Body>
void for_each_vector(int64_t begin, int64_t end, Body body) {
  int64_t i = begin;
  for (; i + kLanes<Real> <= end; i += kLanes<Real>) body(i, Full{});
  if (i < end) body(i, static_cast<int>(end - i));
}

constexpr int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

template <class Real>
Vec<Real> splat(Real value) {
  return value - Vec<Real>{};
}

inline Doubles at_most(Doubles v, Doubles limit) { return v > limit ? limit : v; }
inline Doubles at_least(Doubles v, Doubles limit) { return v < limit ? limit : v; }

template <class V>
V load(const void* from, Full) {
  V v;
  memcpy(&v, from, sizeof v);
  return v;
}

template <class V>
V load(const void* from, int lanes) {
  return load_first<V>(from, lanes * sizeof(Lane<V>));
}

template <class V>
void store(void* to, V v, Full, bool streaming = false) {
  if (streaming) return store_streaming(to, v);
  memcpy(to, &v, sizeof v);
}

template <class V>
void store(void* to, V v, int lanes, bool = false) {
  store_first(to, v, lanes * sizeof(Lane<V>));
}

template <class V>
V zero_the_rest(V v, Full) {
  return v;
}

template <class V>
V zero_the_rest(V v, int lanes) {
  V index{};
  for (int i = 0; i < kLanes<Lane<V>>; ++i) index[i] = static_cast<Lane<V>>(i);
  return index < static_cast<Lane<V>>(lanes) ? v : V{};
}

// The sums of neighbouring lanes of a, then those of b.
template <class V, int... lane>
V add_pairs(V a, V b, std::integer_sequence<int, lane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, 2 * lane...) +
         __builtin_shufflevector(a, b, 2 * lane + 1 ...);
#else
  using Index = decltype(a < b);
  return __builtin_shuffle(a, b, Index{2 * lane...}) +
         __builtin_shuffle(a, b, Index{2 * lane + 1 ...});
#endif
}

// Lane i of the result is the sum of the lanes of vectors[i], in the same order for every i. This
// costs three operations per vector, where one sum at a time would cost two per halving.
template <class V, int count = kLanes<Lane<V>>>
V sum_each(const V* vectors) {
  if constexpr (count == 1) {
    return *vectors;
  } else {
    return add_pairs(sum_each<V, count / 2>(vectors), sum_each<V, count / 2>(vectors + count / 2),
                     std::make_integer_sequence<int, kLanes<Lane<V>>>{});
  }
}

}  // namespace pynorm::cpu::PYNORM_ISA
