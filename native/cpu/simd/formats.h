// Loads and stores between the four dtypes and the type that a kernel computes in.
#pragma once

#include "bundle.h"
#include "formulas.h"

namespace pynorm::cpu::PYNORM_ISA {

template <class Lanes>
auto load_floats(const void* from, DType dtype, Lanes lanes) {
  if (dtype == DType::float32) return load<Floats>(from, lanes);
  auto halves = load<Halves>(from, lanes);
  return dtype == DType::float16 ? partwise([](Halves v) { return from_float16(v); }, halves)
                                 : partwise([](Halves v) { return from_bfloat16(v); }, halves);
}

template <class Lanes>
void store_floats(void* to, DType dtype, Floats v, Lanes lanes, bool streaming) {
  if (dtype == DType::float32) return store(to, v, lanes, streaming);
  store(to, dtype == DType::float16 ? to_float16(v) : to_bfloat16(v), lanes, streaming);
}

template <int count>
void store_floats(void* to, DType dtype, Bundle<Floats, count> v, Several<count> lanes,
                  bool streaming) {
  if (dtype == DType::float32) return store(to, v, lanes, streaming);
  if (dtype == DType::float16) {
    return store(to, partwise([](Floats part) { return to_float16(part); }, v), lanes, streaming);
  }
  auto pair = [&](int k) { return to_bfloat16(v.parts[2 * k], v.parts[2 * k + 1]); };
  store(to, bundle_of(Several<count / 2>{}, pair), Several<count / 2>{}, streaming);
}

// A format is a kernel's view of memory: Real is what it computes in, kBundle the vectors that it
// takes at once, kFused whether it has the stages around a norm, and dtype() settles an operand's
// dtype at compile time where it can. This one is for a bare norm whose operands have one dtype.
template <DType stored, bool staged = false>
struct Plain {
  template <bool stage>
  using Seeing = Plain<stored, staged && stage>;
  static constexpr bool kStaged = staged;  // it always takes one stage

  using Real = std::conditional_t<stored == DType::float64, double, float>;
  static constexpr int kBundle = kVectorBytes == 32 && size_of(stored) >= 4 ? 2 : 4, kSumBundle = 4;
  static constexpr bool kFused = false;
  static constexpr DType dtype(DType) { return stored; }

  template <class Lanes>
  static auto read(const void* from, DType, Lanes lanes) {
    if constexpr (stored == DType::float64) {
      return load<Doubles>(from, lanes);
    } else {
      return load_floats(from, stored, lanes);
    }
  }
  template <class V, class Lanes>
  static void write(void* to, DType, V v, Lanes lanes, bool streaming = false) {
    if constexpr (stored == DType::float64) {
      store(to, v, lanes, streaming);
    } else {
      store_floats(to, stored, v, lanes, streaming);
    }
  }
};

// Any stages and dtypes, with x narrower than float64. A bundle shares the cost of each branch.
struct Fused {
  template <bool>
  using Seeing = Fused;
  using Real = float;
  static constexpr int kBundle = 4, kSumBundle = 4;
  static constexpr bool kFused = true;
  static constexpr DType dtype(DType actual) { return actual; }

  template <class Lanes>
  static auto read(const void* from, DType dtype, Lanes lanes) {
    alignas(kVectorBytes) float narrowed[vector_count(Lanes{}) * kLanes<float>];
    if (__builtin_expect(dtype != DType::float64, true)) return load_floats(from, dtype, lanes);
    convert(static_cast<const double*>(from), narrowed, lane_count<float>(lanes));
    return load<Floats>(narrowed, lanes);
  }
  template <class V, class Lanes>
  static void write(void* to, DType dtype, V v, Lanes lanes, bool streaming = false) {
    if (__builtin_expect(dtype != DType::float64, true)) {
      return store_floats(to, dtype, v, lanes, streaming);
    }
    alignas(kVectorBytes) float values[sizeof v / sizeof(float)];
    store(values, v, lanes);
    convert(values, static_cast<double*>(to), lane_count<float>(lanes));
  }

 private:
  template <class From, class To>
  [[gnu::noinline]] static void convert(const From* __restrict from, To* __restrict to, int count) {
    for (int i = 0; i < count; ++i) to[i] = static_cast<To>(from[i]);
  }
};

// Like Fused, but computing in float64: for values past float32's range, and for an x of float64.
struct Wide {
  template <bool>
  using Seeing = Wide;
  using Real = double;
  static constexpr int kBundle = 1, kSumBundle = 1;
  static constexpr bool kFused = true;
  static constexpr DType dtype(DType actual) { return actual; }

  template <class Lanes>
  static Doubles read(const void* from, DType dtype, Lanes lanes) {
    if (dtype == DType::float64) return load<Doubles>(from, lanes);
    return widen(from, dtype, lane_count<double>(lanes));
  }
  template <class Lanes>
  static void write(void* to, DType dtype, Doubles v, Lanes lanes, bool streaming = false) {
    if (dtype == DType::float64) return store(to, v, lanes, streaming);
    narrow(to, dtype, v, lane_count<double>(lanes));
  }

 private:
  [[gnu::noinline]] static Doubles widen(const void* from, DType dtype, int lanes) {
    return to_doubles(low_half(load_floats(from, dtype, lanes)));
  }
  [[gnu::noinline]] static void narrow(void* to, DType dtype, Doubles v, int lanes) {
    store_floats(to, dtype, to_floats(v, v), lanes, false);
  }
};

// Calls body(first lane, values, lanes) on a vector's values in float64.
template <class Body>
void for_each_half(Floats v, Full, Body body) {
  body(0, to_doubles(low_half(v)), Full{});
  body(kLanes<double>, to_doubles(high_half(v)), Full{});
}

template <class Body>
void for_each_half(Floats v, int lanes, Body body) {
  if (lanes <= kLanes<double>) return body(0, to_doubles(low_half(v)), lanes);
  body(0, to_doubles(low_half(v)), Full{});
  body(kLanes<double>, to_doubles(high_half(v)), lanes - kLanes<double>);
}

// Adds to as many values in memory as `v` has.
template <class Real, class V>
void add_whole(Real* sums, V v) {
  if constexpr (kPartsOf<V> == 0) {
    store(sums, v + load<V>(sums, Full{}), Full{});
  } else {
    store(sums, v + load<Vec<Real>>(sums, Several<kPartsOf<V>>{}), Several<kPartsOf<V>>{});
  }
}

inline Bundle<Doubles, 1> widened(Doubles v) { return {{v}}; }
inline Bundle<Doubles, 2> widened(Floats v) {
  return {{to_doubles(low_half(v)), to_doubles(high_half(v))}};
}

// Adds float32 or float64 sums into float64 ones.
template <class Lanes>
void add_to(double* totals, Doubles v, Lanes lanes) {
  store(totals, load<Doubles>(totals, lanes) + v, lanes);
}

template <class Lanes>
void add_to(double* totals, Floats v, Lanes lanes) {
  for_each_half(v, lanes,
                [&](int first, Doubles half, auto some) { add_to(totals + first, half, some); });
}

// Hides a column index from the optimizer. Otherwise it would advance a pointer for every operand
// that a fused kernel might have, although most are absent.
template <class Format>
int64_t untracked(int64_t column) {
  if constexpr (Format::kFused) asm("" : "+r"(column));
  return column;
}

// Calls body(column, lanes) on bundles while they last, and then on whole vectors.
template <class Format, class Body>
void for_each_whole(int64_t begin, int64_t end, Body body) {
  constexpr int kOne = kLanes<typename Format::Real>, kAll = Format::kBundle * kOne;
  if constexpr (Format::kBundle > 1) {
    for (; begin <= end - kAll; begin += kAll)
      body(untracked<Format>(begin), Several<Format::kBundle>{});
  }
  for (; begin <= end - kOne; begin += kOne) body(untracked<Format>(begin), Full{});
}

}  // namespace pynorm::cpu::PYNORM_ISA
