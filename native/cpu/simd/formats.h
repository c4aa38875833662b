// Loads and stores between the four dtypes and the type that a kernel computes in.
#pragma once

#include "formulas.h"
#include "vector.h"

namespace pynorm::cpu::PYNORM_ISA {

template <class Lanes>
Floats load_floats(const void* from, DType dtype, Lanes lanes) {
  if (dtype == DType::float32) return load<Floats>(from, lanes);
  const Halves halves = load<Halves>(from, lanes);
  return dtype == DType::float16 ? from_float16(halves) : from_bfloat16(halves);
}

template <class Lanes>
void store_floats(void* to, DType dtype, Floats v, Lanes lanes, bool streaming) {
  if (dtype == DType::float32) return store(to, v, lanes, streaming);
  store(to, dtype == DType::float16 ? to_float16(v) : to_bfloat16(v), lanes, streaming);
}

// A format is a kernel's view of memory: Real is what it computes in, and dtype() settles an
// operand's dtype at compile time where it can. This one is for operands that all have one dtype.
template <DType stored>
struct Uniform {
  using Real = float;
  static constexpr DType dtype(DType) { return stored; }

  template <class Lanes>
  static Floats read(const void* from, DType, Lanes lanes) {
    return load_floats(from, stored, lanes);
  }
  template <class Lanes>
  static void write(void* to, DType, Floats v, Lanes lanes, bool streaming = false) {
    store_floats(to, stored, v, lanes, streaming);
  }
};

// Operands of different dtypes, with x and the result narrower than float64.
struct Mixed {
  using Real = float;
  static constexpr DType dtype(DType actual) { return actual; }

  template <class Lanes>
  static Floats read(const void* from, DType dtype, Lanes lanes) {
    if (dtype != DType::float64) return load_floats(from, dtype, lanes);
    return narrow(static_cast<const double*>(from), lane_count<float>(lanes));
  }
  template <class Lanes>
  static void write(void* to, DType dtype, Floats v, Lanes lanes, bool streaming = false) {
    store_floats(to, dtype, v, lanes, streaming);
  }

 private:
  [[gnu::noinline]] static Floats narrow(const double* from, int lanes) {
    constexpr int half = kLanes<double>;
    if (lanes <= half) return to_floats(load<Doubles>(from, lanes), Doubles{});
    return to_floats(load<Doubles>(from, Full{}), load<Doubles>(from + half, lanes - half));
  }
};

// Float64 arithmetic on any dtype: for float64 arrays, and for values past float32's range.
struct Wide {
  using Real = double;
  static constexpr DType dtype(DType actual) { return actual; }

  template <class Lanes>
  static Doubles read(const void* from, DType dtype, Lanes lanes) {
    if (__builtin_expect(dtype == DType::float64, 1)) return load<Doubles>(from, lanes);
    return to_doubles(low_half(load_floats(from, dtype, lane_count<double>(lanes))));
  }
  template <class Lanes>
  static void write(void* to, DType dtype, Doubles v, Lanes lanes, bool streaming = false) {
    if (__builtin_expect(dtype == DType::float64, 1)) return store(to, v, lanes, streaming);
    store_floats(to, dtype, to_floats(v, v), lane_count<double>(lanes), false);
  }
};

}  // namespace pynorm::cpu::PYNORM_ISA
