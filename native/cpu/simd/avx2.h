// The operations that the compiler's vector extensions cannot express, for AVX2 with FMA and F16C.
// See portable.h.
#pragma once

#include <immintrin.h>

#include "pack.h"

namespace pynorm::cpu::PYNORM_ISA {

inline Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
inline Doubles fma(Doubles a, Doubles b, Doubles c) { return _mm256_fmadd_pd(a, b, c); }
inline Doubles square_root(Doubles v) { return _mm256_sqrt_pd(v); }
inline Floats at_most(Floats v, Floats limit) { return _mm256_min_ps(limit, v); }
inline Floats at_least(Floats v, Floats limit) { return _mm256_max_ps(limit, v); }

inline Doubles to_doubles(FewFloats v) { return _mm256_cvtps_pd(v); }
inline FewFloats low_half(Floats v) { return _mm256_castps256_ps128(v); }
inline FewFloats high_half(Floats v) { return _mm256_extractf128_ps(v, 1); }
inline Floats to_floats(Doubles low, Doubles high) {
  return _mm256_set_m128(_mm256_cvtpd_ps(high), _mm256_cvtpd_ps(low));
}
inline bool any(Mask mask) { return _mm256_movemask_pd(bits_as<Doubles>(mask)) != 0; }

inline Floats from_float16(Halves v) { return _mm256_cvtph_ps(bits_as<__m128i>(v)); }
inline Halves to_float16(Floats v) {
  return bits_as<Halves>(_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}

inline Floats from_bfloat16(Halves v) {
  // Byte indices, from the copy of v in each half of the register; 0x80 gives a zero.
  const Words spread = Words{0, 1, 2, 3, 4, 5, 6, 7} * 0x02020000 + 0x01008080;
  return bits_as<Floats>(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(bits_as<__m128i>(v)),
                                             bits_as<__m256i>(spread)));
}
// Splits sixteen words into their halves, so that rounding takes 16-bit lanes. NaNs must be quiet.
inline Vec<uint16_t> to_bfloat16(Floats a, Floats b) {
  const Vec<uint64_t> order{0x0d0c090805040100, 0x0f0e0b0a07060302, 0x0d0c090805040100,
                            0x0f0e0b0a07060302};
  const __m256i first = _mm256_shuffle_epi8(bits_as<__m256i>(a), bits_as<__m256i>(order));
  const __m256i second = _mm256_shuffle_epi8(bits_as<__m256i>(b), bits_as<__m256i>(order));
  const __m256i lower = _mm256_unpacklo_epi64(first, second);
  const __m256i upper = _mm256_unpackhi_epi64(first, second);
  const __m256i is_even = _mm256_andnot_si256(upper, _mm256_set1_epi16(1));
  const __m256i carry = _mm256_srli_epi16(_mm256_subs_epu16(lower, is_even), 15);
  // The minimum and the saturation keep the carry from wrapping a NaN around to zero.
  const __m256i rounded = _mm256_adds_epi16(_mm256_min_epu16(upper, _mm256_set1_epi16(-2)), carry);
  return bits_as<Vec<uint16_t>>(_mm256_permute4x64_epi64(rounded, 0b11011000));
}
inline Halves to_bfloat16(Floats v) {
  return bits_as<Halves>(_mm256_castsi256_si128(bits_as<__m256i>(to_bfloat16(v, v))));
}

inline Bytes low_bytes(Words v) {
  const __m256i fours = _mm256_shuffle_epi8(bits_as<__m256i>(v), _mm256_set1_epi32(0x0c080400));
  return bits_as<Bytes>(_mm_cvtsi128_si64(
      _mm_unpacklo_epi32(_mm256_castsi256_si128(fours), _mm256_extracti128_si256(fours, 1))));
}

template <class V>
V load_first(const void* from, int bytes) {
  using Mask = Pack<int32_t, 8>;
  const __m256i words = bits_as<__m256i>(Mask{0, 1, 2, 3, 4, 5, 6, 7} < bytes / 4);
  if constexpr (sizeof(V) == 32) {
    return bits_as<V>(_mm256_maskload_epi32(static_cast<const int*>(from), words));
  } else {
    V v = bits_as<V>(
        _mm_maskload_epi32(static_cast<const int*>(from), _mm256_castsi256_si128(words)));
    if constexpr (std::is_same_v<V, Halves>) {  // an odd last value is half a word
      const uint16_t last = static_cast<uint16_t>(bytes / 2 - 1);
      v = Halves{0, 1, 2, 3, 4, 5, 6, 7} == last ? static_cast<const uint16_t*>(from)[last] + V{}
                                                 : v;
    }
    return v;
  }
}

// In pieces, since a masked store takes dozens of cycles on AMD cores.
template <class V>
void store_first(void* to, V v, int bytes) {
  char* next = static_cast<char*>(to);
  auto put = [&](__m128i piece, size_t size) { memcpy(next, &piece, size), next += size; };
  __m128i rest;
  memcpy(&rest, &v, sizeof rest);
  if (bytes >= 16) put(rest, 16);
  if constexpr (sizeof(V) == 32) {
    if (bytes >= 16) rest = _mm256_extracti128_si256(bits_as<__m256i>(v), 1);
    if (bytes == 32) put(rest, 16);
  }
  if (bytes & 8) put(rest, 8), rest = _mm_srli_si128(rest, 8);
  if (bytes & 4) put(rest, 4), rest = _mm_srli_si128(rest, 4);
  if (bytes & 2) put(rest, 2);
}

template <class V>
void store_streaming(void* to, V v) {
  if constexpr (sizeof(V) == 32) {
    _mm256_stream_si256(static_cast<__m256i*>(to), bits_as<__m256i>(v));
  } else {
    _mm_stream_si128(static_cast<__m128i*>(to), bits_as<__m128i>(v));
  }
}

}  // namespace pynorm::cpu::PYNORM_ISA
