// The bytes of a boolean array as a choice among the lanes of float64 vectors.
#pragma once

#include "vector.h"

namespace pynorm::cpu::PYNORM_ISA {

// Lane i is set unless byte `first + i` of a word is zero.
class Flags {
 public:
  Flags(uint64_t word, int first) {
    Vec<uint64_t> bytes;
    for (int lane = 0; lane < kLanes<double>; ++lane)
      bytes[lane] = uint64_t{0xff} << 8 * (first + lane);
#if defined(__AVX512F__)
    set_ = _mm512_test_epi64_mask(bits_as<__m512i>(bytes), _mm512_set1_epi64(word));
#elif defined(__SSE2__) && !defined(__AVX2__)  // which compares no 64-bit integers
    set_ = bits_as<Doubles>((bytes & word) >> 8 * first | bits_as<uint64_t>(1.0)) != 1;
#else
    set_ = (bytes & word) != 0;
#endif
  }

#if defined(__AVX512F__)
  Doubles keep(Doubles v) const { return _mm512_maskz_mov_pd(set_, v); }
  Doubles counted(Doubles count) const {
    return _mm512_mask_add_pd(count, set_, count, splat(1.0));
  }

 private:
  __mmask8 set_;
#else
  Doubles keep(Doubles v) const { return bits_as<Doubles>(bits_as<Mask>(v) & set_); }
  Doubles counted(Doubles count) const { return count + keep(splat(1.0)); }

 private:
  Mask set_;
#endif
};

}  // namespace pynorm::cpu::PYNORM_ISA
