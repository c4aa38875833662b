// The last stage of a quantized norm: from a tile of y to scales, and to 8-bit values.
//
// A scale grows with its peak, and floats that are not negative are ordered as their bits are, with
// NaN above all. So the scale of a quantization block is an integer maximum, which no order of
// threads can change.
#pragma once

#include <cuda_fp8.h>

#include "cuda/device/stage_math.cuh"
#include "feature.cuh"

namespace pynorm::cuda {

// A team in one block finds its scales on chip. Separate blocks find them in global memory in one
// launch, and read them in another.
enum class Scales { fixed, on_chip, find, read };

struct QuantizePlan {
  Scales scales;
  Divisor block;
  int64_t blocks_per_row;
};

__device__ __forceinline__ uint8_t round_to_int8(float value) { return __float2int_rn(value); }
__device__ __forceinline__ uint8_t round_to_int8(double value) {
  return round_to_int8(static_cast<float>(rint(value)));
}

__device__ __forceinline__ uint16_t round_to_float8(float first, float second) {
  return __nv_cvt_float2_to_fp8x2({first, second}, __NV_SATFINITE, __NV_E4M3);
}
// Rounding to odd first keeps a second rounding from making a tie.
__device__ __forceinline__ uint16_t round_to_float8(double first, double) {
  const auto nearest = static_cast<float>(first);
  const uint32_t truncated = bits_as<uint32_t>(nearest) - (fabs(nearest) > fabs(first));
  return round_to_float8(bits_as<float>(truncated | (nearest != first)), 0.f);
}

template <class A, class Real = typename A::Real>
class Quantizer {
  static constexpr int width = A::width;

 public:
  // A row has no more quantization blocks than packs, so room for one scale per pack is enough.
  static constexpr size_t bytes_per_round = sizeof(unsigned);

  __device__ __forceinline__ Quantizer(const FeatureForward& problem, const QuantizePlan& plan,
                                       const FeaturePlace<A, false>& place)
      : problem_(problem), plan_(plan), place_(place) {}

  // All threads of a block call this together.
  template <class Team>
  __device__ __forceinline__ void run(const SharedTile<A>& y, const Team& team,
                                      const FeaturePlan& features, unsigned* shared) const {
    const Quantization& given = problem_.quantization;
    unsigned* const in_memory =
        reinterpret_cast<unsigned*>(given.scale) + place_.owned.first * plan_.blocks_per_row;
    const int members = features.teams.members;
    const bool on_chip = plan_.scales == Scales::on_chip;
    unsigned* const scales =
        on_chip ? shared + team.span * members * features.rounds.count : in_memory;
    if (on_chip) {
      y.template each<true>([&](int round, int) { scales[round * members + team.member()] = 0; });
      __syncthreads();
    }
    if (on_chip || plan_.scales == Scales::find) {
      find_scales(y, min(members, warp_size), team.member() % warp_size, scales);
      if (!on_chip) return;
      __syncthreads();
    }
    y.each([&](int round, int) {
      const auto [block, offset] = block_of(round);
      const float scale =
          plan_.scales == Scales::fixed ? *given.fixed_scale : bits_as<float>(scales[block]);
      if (on_chip && offset == 0) in_memory[block] = scales[block];
      store(round, y[round], scale);
    });
  }

 private:
  __device__ __forceinline__ Division<int64_t> block_of(int round) const {
    return plan_.block.divide(place_.position + round * place_.step);
  }

  // `lanes` is the number of the team's threads in this warp. Those that share a quantization block
  // pass their peaks to the first of them.
  __device__ __forceinline__ void find_scales(const SharedTile<A>& y, int lanes, int lane,
                                              unsigned* scales) const {
    y.template each<true>([&](int round, int count) {
      const auto pack = y[round];
      unsigned peak = 0;
#pragma unroll
      for (int i = 0; i < width; ++i) {
        peak = max(peak, bits_as<unsigned>(static_cast<float>(pack[i])) & 0x7fffffff);
      }
      const auto [block, offset] = block_of(round);
      const int reach = min((plan_.block.value() - offset) / width, int64_t{lanes - lane});
#pragma unroll
      for (int distance = 1; distance < warp_size; distance *= 2) {
        const unsigned other = __shfl_sync(all_lanes, peak, threadIdx.x + distance);
        if (distance < reach) peak = max(peak, other);
      }
      if (!count || (offset != 0 && lane != 0)) return;
      atomicMax(scales + block,
                bits_as<unsigned>(quantized_scale(bits_as<float>(peak), problem_.y.dtype)));
    });
  }

  __device__ __forceinline__ void store(int round, const typename A::Held& y, float scale) const {
    const FeatureOperand& to = problem_.y;
    Real values[width];
#pragma unroll
    for (int i = 0; i < width; ++i) values[i] = quantize<MathOf<A>>(y[i], scale, to.dtype);
    Pack<uint8_t, width> bytes;
    if (to.dtype == DType::int8) {
#pragma unroll
      for (int i = 0; i < width; ++i) bytes.values[i] = round_to_int8(values[i]);
    } else {
#pragma unroll
      for (int i = 0; i < width; i += 2) {
        const uint16_t pair = round_to_float8(values[i], values[(i + 1) % width]);
        memcpy(bytes.values + i, &pair, width == 1 ? 1 : 2);
      }
    }
    uint8_t* const address =
        static_cast<uint8_t*>(to.data) + place_.first_in(to) + round * place_.step;
    if (reinterpret_cast<uintptr_t>(address) % width == 0) {
      using Word = std::conditional_t<width == 1, uint8_t, uint64_t>;
      *reinterpret_cast<Word*>(address) = bits_as<Word>(bytes);
    } else {
#pragma unroll
      for (int i = 0; i < width; ++i) address[i] = bytes.values[i];
    }
  }

  const FeatureForward& problem_;
  const QuantizePlan& plan_;
  const FeaturePlace<A, false>& place_;
};

}  // namespace pynorm::cuda
