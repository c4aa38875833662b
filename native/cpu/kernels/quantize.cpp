// From a normalized row in float32 to 8 bits.
#include "cpu/simd/math.h"
#include "dispatch.h"
#include "stages.h"

namespace pynorm::cpu::PYNORM_ISA {
namespace {

using Integers = Vec<int32_t>;

// These two conversions take values within the dtype's limit, or NaN, and leave their bits in the
// low byte of each word.
Words to_int8(Floats v) { return bits_as<Words>((v == v ? v : Floats{}) + 0x1.8p23f); }

Words to_float8(Floats v) {
  // Adding 2^20 times a value's own power of two rounds it to three fraction bits. Subnormals have
  // the same spacing as values of exponent -6.
  constexpr int32_t kLeastExponent = 127 - 6;
  const Integers own = bits_as<Integers>(v) & 0x7f800000;
  const Words power = bits_as<Words>(own < kLeastExponent << 23 ? kLeastExponent << 23 : own);
  const Words fraction = bits_as<Words>(magnitude(v) + bits_as<Floats>(power + (20 << 23)));
  const Words code = fraction + (power >> 20) - (kLeastExponent << 3);
  return (v == v ? code : 0x7f) | (bits_as<Words>(v) >> 24 & 0x80);
}

template <class Convert>
void store_quantized(const float* y, int64_t count, float scale, DType dtype, char* to,
                     Convert convert) {
  for_each_vector<float>(0, count, [&](int64_t i, auto lanes) {
    const Floats v = pynorm::quantize<Math<float>>(load<Floats>(y + i, lanes), scale, dtype);
    const Bytes bytes = low_bytes(convert(v));
    memcpy(to + i, &bytes, lane_count<float>(lanes));
  });
}

}  // namespace

// As integers, magnitudes keep their order, and NaN is the largest.
[[gnu::flatten]] float find_peak(const float* y, int64_t count, float so_far) {
  auto larger = [](auto a, auto b) { return a > b ? a : b; };
  auto bits_at = [&](int64_t i, auto lanes) {
    return bits_as<Integers>(magnitude(load<Floats>(y + i, lanes)));
  };
  constexpr int kOne = kLanes<float>;
  Integers peaks = bits_as<Integers>(splat(so_far));
  int64_t i = 0;
  for (; i + 2 * kOne <= count; i += 2 * kOne) {
    peaks = larger(peaks, larger(bits_at(i, Full{}), bits_at(i + kOne, Full{})));
  }
  for (; i < count; i += kOne)
    peaks = larger(peaks, bits_at(i, static_cast<int>(smaller(kOne, count - i))));
  return bits_as<float>(fold_lanes(peaks, larger));
}

[[gnu::flatten]] void quantize(const float* y, int64_t count, float scale, Vector to) {
  char* bytes = static_cast<char*>(to.data);
  if (to.dtype == DType::int8) {
    store_quantized(y, count, scale, DType::int8, bytes, [](Floats v) { return to_int8(v); });
  } else {
    store_quantized(y, count, scale, DType::float8_e4m3fn, bytes,
                    [](Floats v) { return to_float8(v); });
  }
}

}  // namespace pynorm::cpu::PYNORM_ISA
