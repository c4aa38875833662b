// Loads and stores packs at any address, using aligned 16-byte instructions.
#pragma once

#include "integers.cuh"
#include "pack.cuh"

namespace pynorm::cuda {

constexpr unsigned all_lanes = 0xffffffff;

// How many bytes an address is past a multiple of 16.
PYNORM_INLINE unsigned misalignment(const void* address) {
  return reinterpret_cast<uintptr_t>(address) % pack_bytes;
}

// Of the 32 bytes of `low` and `high`, the 16 that start at `start`, which is under 16.
template <class T>
__device__ __forceinline__ uint4 splice(uint4 low, uint4 high, unsigned start) {
  uint32_t words[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
  for (int i = 0; i < 6; ++i) words[i] = start & 8 ? words[i + 2] : words[i];
#pragma unroll
  for (int i = 0; i < 5; ++i) words[i] = start & 4 ? words[i + 1] : words[i];
  if constexpr (sizeof(T) == 2) {
#pragma unroll
    for (int i = 0; i < 4; ++i) words[i] = __funnelshift_r(words[i], words[i + 1], 8 * start);
  }
  return {words[0], words[1], words[2], words[3]};
}

template <class T>
using BitsOf = std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>;

// The first `count` values of a pack, then zeros, with nothing else read.
template <class T, int N>
PYNORM_SLOW_PATH Pack<T, N> load_singly(const void* address, int count) {
  BitsOf<T> values[N];
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = i < count ? static_cast<const BitsOf<T>*>(address)[i] : 0;
  return bits_as<Pack<T, N>>(values);
}

// A load in two steps, so that several can be in flight. It reads the two aligned words that the
// pack lies in, unless those would reach past the `end` of the array.
template <class T>
struct UnalignedLoad {
  static constexpr int width = pack_bytes / sizeof(T);

  __device__ __forceinline__ void start(const char* address, const char* end) {
    if (!is_inside(address, end)) return;
    const auto* const words = reinterpret_cast<const uint4*>(address - misalignment(address));
    low = words[0], high = words[1];
  }

  // Slots from `count` on may hold anything.
  __device__ __forceinline__ Pack<T, width> finish(const char* address, const char* end,
                                                   int count) const {
    if (!is_inside(address, end)) return load_singly<T, width>(address, count);
    return bits_as<Pack<T, width>>(splice<T>(low, high, misalignment(address)));
  }

  __device__ __forceinline__ static bool is_inside(const char* address, const char* end) {
    return end - address >= 2 * pack_bytes;
  }

  uint4 low{}, high{};
};

// Stores the first `count` values of a pack. All lanes of a warp call it together. Where two
// neighbours' packs meet in an aligned word, the later lane stores that word for both. What is left
// over at either end goes value by value.
template <class T, int N>
__device__ __forceinline__ void store_unaligned(char* address, int count, const Pack<T, N>& pack) {
  const unsigned lane = threadIdx.x % warp_size, behind = misalignment(address);
  const int head = (pack_bytes - behind) / sizeof(T);  // values in the word where the pack starts
  const unsigned donor = behind ? lane - 1 : lane;
  const auto donors = [&](auto value) { return __shfl_sync(all_lanes, value, donor); };

  const auto start = reinterpret_cast<uint64_t>(address);
  const uint64_t donors_end = donors(count == N ? start + pack_bytes : 0);
  const bool joins = behind && lane > 0 && donors_end == start && count >= head;
  const bool stores_word = joins || (!behind && count == N);
  const bool next_joins = __ballot_sync(all_lanes, joins) >> 1 >> lane & 1;

  const auto mine = bits_as<uint4>(pack);
  const uint4 before{donors(mine.x), donors(mine.y), donors(mine.z), donors(mine.w)};
  const uint4 word = splice<T>(before, mine, -behind % pack_bytes);
  if (stores_word) store_global(reinterpret_cast<uint4*>(address - behind), word);

  const unsigned left_over = (1u << (next_joins ? head : count)) - (1u << (stores_word ? head : 0));
  const uint32_t words[] = {mine.x, mine.y, mine.z, mine.w};
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const auto value = static_cast<BitsOf<T>>(words[i * 4 / N] >> 8 * sizeof(T) * i % 32);
    if (left_over >> i & 1) reinterpret_cast<BitsOf<T>*>(address)[i] = value;
  }
}

}  // namespace pynorm::cuda
