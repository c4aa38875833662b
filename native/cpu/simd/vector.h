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

// A loop body takes a lane count, so it is written once: Full, or an int for the first few lanes.
struct Full {};

// A row's last vector, loaded so that it ends where the row does and overlaps the one before it.
// Only its last `fresh` lanes are new.
struct Overlapping : Full {
  int fresh;
};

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

inline Floats magnitude(Floats v) { return bits_as<Floats>(bits_as<Words>(v) & INT32_MAX); }
inline Doubles magnitude(Doubles v) { return bits_as<Doubles>(bits_as<Mask>(v) & INT64_MAX); }

inline Doubles at_most(Doubles v, Doubles limit) { return v > limit ? limit : v; }
inline Doubles at_least(Doubles v, Doubles limit) { return v < limit ? limit : v; }

// With memcpy, GCC would move a vector as one long integer, and often by way of the stack.
template <class V>
struct [[gnu::packed, gnu::may_alias]] Unaligned {
  V value;
};

template <class V>
V load(const void* from, Full) {
  return static_cast<const Unaligned<V>*>(from)->value;
}

template <class V>
V load(const void* from, int lanes) {
  return load_first<V>(from, lanes * sizeof(Lane<V>));
}

template <class V>
void store(void* to, V v, Full, bool streaming = false) {
  if (streaming) return store_streaming(to, v);
  static_cast<Unaligned<V>*>(to)->value = v;
}

template <class V>
void store(void* to, V v, int lanes, bool = false) {
  store_first(to, v, lanes * sizeof(Lane<V>));
}

template <class V>
V zero_the_rest(V v, Full) {
  return v;
}

// All bits set in the first `lanes` lanes.
template <class V>
Words first_lanes(int lanes) {
  alignas(64) static constexpr int64_t kOnesThenZeros[16] = {-1, -1, -1, -1, -1, -1, -1, -1};
  const char* zeros = reinterpret_cast<const char*>(kOnesThenZeros + 8);
  return load<Words>(zeros - lanes * sizeof(Lane<V>), Full{});
}

template <class V>
V zero_the_rest(V v, int lanes) {
  return bits_as<V>(bits_as<Words>(v) & first_lanes<V>(lanes));
}

template <class V>
V zero_the_rest(V v, Overlapping lanes) {
  return bits_as<V>(bits_as<Words>(v) & ~first_lanes<V>(kLanes<Lane<V>> - lanes.fresh));
}

// Combines a vector's halves, then those of the result, down to one value.
template <class V, class Combine>
Lane<V> fold_lanes(V v, Combine combine) {
  if constexpr (sizeof v == 2 * sizeof v[0]) {
    return combine(v[0], v[1]);
  } else {
    using Halved = Pack<Lane<V>, sizeof v / sizeof v[0] / 2>;
    struct Both {
      Halved low, high;
    };
    const Both halves = bits_as<Both>(v);
    return fold_lanes(combine(halves.low, halves.high), combine);
  }
}

// Within each `span` of lanes: the sums of neighbouring runs of `run` lanes of a, then those of b.
template <int run, int span, class V, int... lane>
V add_pairs(V a, V b, std::integer_sequence<int, lane...>) {
  constexpr auto left = [](int i) {
    const int within = i % (span / 2);
    return (i % span < span / 2 ? 0 : kLanes<Lane<V>>)+i / span * span + 2 * within - i % run;
  };
#if defined(__clang__)
  return __builtin_shufflevector(a, b, left(lane)...) +
         __builtin_shufflevector(a, b, left(lane) + run...);
#else
  using Index = decltype(a < b);
  return __builtin_shuffle(a, b, Index{left(lane)...}) +
         __builtin_shuffle(a, b, Index{left(lane) + run...});
#endif
}

// Lane i of the result is the sum of the lanes of vectors[i], in the same order for every i. This
// costs three operations per vector, where one sum at a time would cost two per halving. Shuffles
// within 16 bytes are the cheap ones, so they come first.
template <class V, int count = kLanes<Lane<V>>>
V sum_each(const V* vectors) {
  if constexpr (count == 1) {
    return *vectors;
  } else {
    constexpr int kAll = kLanes<Lane<V>>, kNear = 16 / sizeof(Lane<V>);
    return add_pairs<(count > kNear ? kNear : 1), (count > kNear ? kAll : kNear)>(
        sum_each<V, count / 2>(vectors), sum_each<V, count / 2>(vectors + count / 2),
        std::make_integer_sequence<int, kAll>{});
  }
}

}  // namespace pynorm::cpu::PYNORM_ISA
