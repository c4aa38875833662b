// The few operations that differ between instruction sets, for 16-byte vectors: NEON, SSE2, and
// whatever else the compiler knows.
#pragma once

#if defined(__aarch64__)
#include <arm_neon.h>
#elif defined(__SSE2__)
#include <emmintrin.h>
#endif

#include "pack.h"

namespace pynorm::cpu::PYNORM_ISA {

inline Doubles square_root(Doubles v) {
  return Doubles{__builtin_sqrt(v[0]), __builtin_sqrt(v[1])};
}

// NaN stays NaN.
inline Floats at_most(Floats v, Floats limit) { return v > limit ? limit : v; }
inline Floats at_least(Floats v, Floats limit) { return v < limit ? limit : v; }

inline Doubles to_doubles(FewFloats v) { return __builtin_convertvector(v, Doubles); }
inline FewFloats low_half(Floats v) { return FewFloats{v[0], v[1]}; }
inline FewFloats high_half(Floats v) { return FewFloats{v[2], v[3]}; }
inline Floats to_floats(Doubles low, Doubles high) {
  return __builtin_convertvector(Pack<double, 4>{low[0], low[1], high[0], high[1]}, Floats);
}
inline bool any(Mask mask) { return (mask[0] | mask[1]) != 0; }

inline Floats from_bfloat16(Halves v) {
  return bits_as<Floats>(__builtin_convertvector(v, Words) << 16);
}
inline Halves to_bfloat16(Floats v) {
  const Words bits = bits_as<Words>(v);
  const Words rounded = v == v ? bits + 0x7fff + ((bits >> 16) & 1) : ~Words{};
  return __builtin_convertvector(rounded >> 16, Halves);
}
inline Vec<uint16_t> to_bfloat16(Floats a, Floats b) {
  return bits_as<Vec<uint16_t>>(
      Vec<uint64_t>{bits_as<uint64_t>(to_bfloat16(a)), bits_as<uint64_t>(to_bfloat16(b))});
}

inline Bytes low_bytes(Words v) { return __builtin_convertvector(v, Bytes); }

#if defined(__aarch64__)

inline Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
inline Doubles fma(Doubles a, Doubles b, Doubles c) { return vfmaq_f64(c, a, b); }
inline Floats from_float16(Halves v) { return vcvt_f32_f16(bits_as<float16x4_t>(v)); }
inline Halves to_float16(Floats v) { return bits_as<Halves>(vcvt_f16_f32(v)); }

#else

// Rounds twice, which the error bounds allow for.
template <class V>
V fma(V a, V b, V c) {
  return a * b + c;
}

constexpr uint32_t kExponentShift = (127 - 15) << 23;  // between the biases of float32 and float16

inline Floats from_float16(Halves v) {
  const Words bits = __builtin_convertvector(v, Words);
  const Vec<int32_t> magnitude = bits_as<Vec<int32_t>>(bits & 0x7fff);
  const Words subnormal = bits_as<Words>(__builtin_convertvector(magnitude, Floats) * 0x1p-24f);
  const Words normal = ((bits & 0x7fff) << 13) + kExponentShift;
  const Words result = magnitude < 0x0400   ? subnormal
                       : magnitude < 0x7c00 ? normal
                                            : normal | 0xff << 23;
  return bits_as<Floats>(result | (bits & 0x8000) << 16);
}

inline Halves to_float16(Floats v) {
  const Words bits = bits_as<Words>(v) & 0x7fffffff;
  const Floats magnitude = bits_as<Floats>(bits);
  // Between 0.5 and 1, a float32 has the spacing of float16's subnormals, so the addition rounds to
  // it.
  const Words subnormal = bits_as<Words>(magnitude + 0.5f) & 0x7ff;
  const Words normal = (bits - kExponentShift + 0xfff + ((bits >> 13) & 1)) >> 13;
  const Words special = v == v ? Words{} + 0x7c00 : Words{} + 0x7e00;
  const Words result = magnitude < 0x1p-14f ? subnormal : magnitude < 0x1p16f ? normal : special;
  return __builtin_convertvector(result | ((bits_as<Words>(v) >> 16) & 0x8000), Halves);
}

#endif

// These two touch nothing past `bytes`, which is positive. The other lanes load as zero.
template <class V>
[[gnu::noinline]] V load_first(const void* from, int bytes) {
  V v{};
  memcpy(&v, from, bytes);
  return v;
}

template <class V>
[[gnu::noinline]] void store_first(void* to, V v, int bytes) {
  memcpy(to, &v, bytes);
}

// Bypasses the cache where the instruction set can. `to` is aligned to the vector.
template <class V>
void store_streaming(void* to, V v) {
#if defined(__SSE2__) && defined(__x86_64__)
  if constexpr (sizeof(V) == 16) {
    _mm_stream_si128(static_cast<__m128i*>(to), bits_as<__m128i>(v));
  } else {
    _mm_stream_si64(static_cast<long long*>(to), bits_as<long long>(v));
  }
#else
  memcpy(to, &v, sizeof v);
#endif
}

}  // namespace pynorm::cpu::PYNORM_ISA
