// The operations that the compiler's vector extensions cannot express, for AVX-512 (F, BW, DQ and
// VL). See portable.h.
#pragma once

// GCC 12 warns about the values that its own intrinsics leave undefined on purpose.
#if !defined(__clang__)
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif
#include <immintrin.h>

#include "pack.h"

namespace pynorm::cpu::PYNORM_ISA {

inline Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
inline Doubles fma(Doubles a, Doubles b, Doubles c) { return _mm512_fmadd_pd(a, b, c); }
inline Doubles square_root(Doubles v) { return _mm512_sqrt_pd(v); }
inline Floats at_most(Floats v, Floats limit) { return _mm512_min_ps(limit, v); }
inline Floats at_least(Floats v, Floats limit) { return _mm512_max_ps(limit, v); }

inline Doubles to_doubles(FewFloats v) { return _mm512_cvtps_pd(v); }
inline FewFloats low_half(Floats v) { return _mm512_castps512_ps256(v); }
inline FewFloats high_half(Floats v) { return _mm512_extractf32x8_ps(v, 1); }
inline Floats to_floats(Doubles low, Doubles high) {
  return _mm512_insertf32x8(_mm512_castps256_ps512(_mm512_cvtpd_ps(low)), _mm512_cvtpd_ps(high), 1);
}
inline bool any(Mask mask) { return _mm512_movepi64_mask(bits_as<__m512i>(mask)) != 0; }

inline Floats from_float16(Halves v) { return _mm512_cvtph_ps(bits_as<__m256i>(v)); }
inline Halves to_float16(Floats v) {
  return bits_as<Halves>(_mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}

inline Floats from_bfloat16(Halves v) {
  const Words into_upper_halves = Words{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} << 16;
  return bits_as<Floats>(
      _mm512_maskz_permutexvar_epi16(0xaaaaaaaa, bits_as<__m512i>(into_upper_halves),
                                     _mm512_castsi256_si512(bits_as<__m256i>(v))));
}
// Rounds to nearest even, leaving each bfloat16 in the upper half of its word.
inline __m512i round_to_bfloat16(Floats v) {
  // The fixup replaces every NaN by the canonical one, which rounding cannot turn into an infinity.
  const __m512i bits = bits_as<__m512i>(_mm512_fixupimm_ps(v, v, _mm512_set1_epi32(0x33), 0));
  const __mmask16 odd = _mm512_test_epi32_mask(bits, _mm512_set1_epi32(0x10000));
  return _mm512_mask_add_epi32(_mm512_add_epi32(bits, _mm512_set1_epi32(0x7fff)), odd, bits,
                               _mm512_set1_epi32(0x8000));
}
inline Vec<uint16_t> to_bfloat16(Floats a, Floats b) {
  const Words upper_halves = Words{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 0x40004;
  return bits_as<Vec<uint16_t>>(_mm512_permutex2var_epi16(
      round_to_bfloat16(a), bits_as<__m512i>(upper_halves + 0x30001), round_to_bfloat16(b)));
}
inline Halves to_bfloat16(Floats v) {
  return bits_as<Halves>(_mm512_castsi512_si256(bits_as<__m512i>(to_bfloat16(v, v))));
}

inline Bytes low_bytes(Words v) {
  return bits_as<Bytes>(_mm512_cvtepi32_epi8(bits_as<__m512i>(v)));
}

template <class V>
V load_first(const void* from, int bytes) {
  const uint32_t mask = _bzhi_u32(~0u, bytes / 2);
  if constexpr (sizeof(V) == 64) {
    return bits_as<V>(_mm512_maskz_loadu_epi16(mask, from));
  } else {
    return bits_as<V>(_mm256_maskz_loadu_epi16(static_cast<__mmask16>(mask), from));
  }
}

template <class V>
void store_first(void* to, V v, int bytes) {
  const uint32_t mask = _bzhi_u32(~0u, bytes / 2);
  if constexpr (sizeof(V) == 64) {
    _mm512_mask_storeu_epi16(to, mask, bits_as<__m512i>(v));
  } else {
    _mm256_mask_storeu_epi16(to, static_cast<__mmask16>(mask), bits_as<__m256i>(v));
  }
}

template <class V>
void store_streaming(void* to, V v) {
  if constexpr (sizeof(V) == 64) {
    _mm512_stream_si512(static_cast<__m512i*>(to), bits_as<__m512i>(v));
  } else {
    _mm256_stream_si256(static_cast<__m256i*>(to), bits_as<__m256i>(v));
  }
}

}  // namespace pynorm::cpu::PYNORM_ISA
