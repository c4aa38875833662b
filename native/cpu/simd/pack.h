// Vector types for the instruction set that this unit is compiled for. Everything under simd/ and
// kernels/ lives in that instruction set's namespace, so that code for another instruction set
// cannot link to it.
#pragma once

#include <stdint.h>
#include <string.h>

#include <type_traits>

namespace pynorm::cpu::PYNORM_ISA {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

template <class T, int count>
struct PackOf {
  typedef T type __attribute__((vector_size(count * sizeof(T))));
};
template <class T, int count>
using Pack = typename PackOf<T, count>::type;

template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);
template <class T>
using Vec = Pack<T, kLanes<T>>;
template <class V>
using Lane = std::decay_t<decltype(V{}[0])>;

using Floats = Vec<float>;
using Doubles = Vec<double>;
using Words = Vec<uint32_t>;
using Halves = Pack<uint16_t, kLanes<float>>;  // the bits of as many 16-bit floats as Floats holds
using Bytes = Pack<uint8_t, kLanes<float>>;
using FewFloats = Pack<float, kLanes<double>>;
using Mask = decltype(Doubles{} < Doubles{});

template <class To, class From>
To bits_as(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

}  // namespace pynorm::cpu::PYNORM_ISA
