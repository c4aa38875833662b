// The accesses of the fused kernels. Those are compiled once for all dtypes: which stages a call
// has, and the dtype of each array, are branches that every thread takes the same way.
#pragma once

#include "tile.cuh"

namespace pynorm::cuda {

// Whole packs of eight values: a 16-byte word of a 16-bit array, or two of a float32 one.
struct FusedPacks {
  static constexpr int width = 8;
  using Real = float;
  using Held = Pack<float, width>;
  using Stored = float;
  static constexpr bool aligned = false, unaligned = false, fused = true;
};

template <class Real>
struct FusedOneByOne : OneByOne<Real> {
  static constexpr bool fused = true;
};

// The launch bound that gives each thread this many registers. Two resident blocks of the largest
// size would leave it 64, which is too few for a kernel with every stage.
constexpr int threads_with(int registers) { return 65536 / registers / 128 * 128; }

// Calls function(Tag<Access>{}) for arithmetic that suits `dtype`.
template <class Function>
void with_fused_access(DType dtype, bool in_packs, Function function) {
  if (dtype == DType::float64) return function(Tag<FusedOneByOne<double>>{});
  if (in_packs) return function(Tag<FusedPacks>{});
  function(Tag<FusedOneByOne<float>>{});
}

// The values of a pack whose 16-byte words are at `first` and, in float32, at `second`.
__device__ __forceinline__ FusedPacks::Held unpack(DType dtype, const void* first,
                                                   const void* second) {
  const auto word = load_whole<uint4>(first);
  if (dtype == DType::float32) {
    const uint4 words[] = {word, load_whole<uint4>(second)};
    return bits_as<FusedPacks::Held>(words);
  }
  return dtype == DType::bfloat16 ? widen(bits_as<Pack<__nv_bfloat16, FusedPacks::width>>(word))
                                  : widen(bits_as<Pack<__half, FusedPacks::width>>(word));
}

// Moves a pack's values down a slot, so that a loop needs no index into registers.
__device__ __forceinline__ void shift_in(FusedPacks::Held& pack, float value) {
#pragma unroll
  for (int i = 1; i < FusedPacks::width; ++i) pack.values[i - 1] = pack.values[i];
  pack.values[FusedPacks::width - 1] = value;
}

// Slow paths for a pack that is misaligned, or that belongs to a float64 parameter. Their registers
// add to the caller's, so they use as few as possible.
PYNORM_SLOW_PATH FusedPacks::Held read_singly(Vector from) {
  FusedPacks::Held pack{};
#pragma unroll 1
  for (int i = 0; i < FusedPacks::width; ++i) shift_in(pack, read<float>(from, i));
  return pack;
}

PYNORM_SLOW_PATH FusedPacks::Held write_singly(Vector to, FusedPacks::Held pack) {
  with_dtype(to.dtype, [&](auto tag) {
    using One = Pack<typename decltype(tag)::type, 1>;
#pragma unroll 1
    for (int i = 0; i < FusedPacks::width; ++i) {
      const One rounded = static_cast<One*>(to.data)[i] = One::from(pack.values);
      shift_in(pack, static_cast<float>(rounded[0]));
    }
  });
  return pack;
}

template <>
class Line<FusedPacks> {
  static constexpr int width = FusedPacks::width;

 public:
  using Held = FusedPacks::Held;

  __device__ __forceinline__ Line(Vector array, int64_t first, int64_t step, int64_t /*end*/)
      : dtype(array.dtype),
        first_(computed_once(static_cast<char*>(array.data) + first * size_of_float(dtype))),
        step_(step * size_of_float(dtype)) {}

  __device__ __forceinline__ char* address(int round) const { return first_ + round * step_; }

  __device__ __forceinline__ void skip_rounds(int rounds) { first_ = address(rounds); }

  __device__ __forceinline__ Held operator[](int round) const {
    char* const at = address(round);
    return is_in_words(at) ? unpack(dtype, at, at + pack_bytes) : read_singly({at, dtype});
  }

  __device__ __forceinline__ void add_to(const Share&, int round, float (&values)[width]) const {
    const Held pack = (*this)[round];
#pragma unroll
    for (int i = 0; i < width; ++i) values[i] += pack[i];
  }

  // Returns the values as they were rounded.
  __device__ __forceinline__ Held store(int round, int /*count*/,
                                        const float (&values)[width]) const {
    char* const at = address(round);
    const auto store_words = [&](const auto& pack) {
      constexpr int count = sizeof pack / pack_bytes;
      const auto words = bits_as<Pack<uint4, count>>(pack);
#pragma unroll
      for (int n = 0; n < count; ++n)
        store_global(reinterpret_cast<uint4*>(at) + n, words.values[n]);
      return widen(pack);
    };
    if (!is_in_words(at)) return write_singly({at, dtype}, Held::from(values));
    if (dtype == DType::float32) return store_words(Held::from(values));
    if (dtype == DType::bfloat16) return store_words(Pack<__nv_bfloat16, width>::from(values));
    return store_words(Pack<__half, width>::from(values));
  }

  const DType dtype;

 private:
  __device__ __forceinline__ bool is_in_words(const char* at) const {
    return !misalignment(at) && dtype != DType::float64;
  }

  char* first_;
  int64_t step_;
};

// A pack stays as it is in memory, in one word or two, and is unpacked each time it is read.
template <>
class SharedTile<FusedPacks> {
 public:
  using Access = FusedPacks;
  using Held = FusedPacks::Held;
  static constexpr bool in_registers = false;

  PYNORM_INLINE static constexpr size_t bytes_per_round(DType dtype) {
    return dtype == DType::float32 ? 2 * pack_bytes : pack_bytes;
  }

  // The tile has room for an array of dtype `room`, which must be float32 if set() is to be called.
  __device__ __forceinline__ SharedTile(const Share& share, int rounds, char*& shared, DType room)
      : share(share),
        rounds_(rounds),
        slots_(reinterpret_cast<uint4*>(shared) + threadIdx.x),
        dtype_(room) {
    shared += rounds * blockDim.x * bytes_per_round(room);
  }

  __device__ __forceinline__ void request(const Line<FusedPacks>& line) {
    dtype_ = line.dtype;
    each([&](int round, int) {
      const char* const at = line.address(round);
      if (misalignment(at)) {
        copy_singly(slot(round, 0), slot(round, 1), at, dtype_);
      } else if (dtype_ == DType::float32) {
        start_cached_copy(slot(round, 0), at), start_cached_copy(slot(round, 1), at + pack_bytes);
      } else {
        start_copy(slot(round, 0), at);
      }
    });
  }
  __device__ __forceinline__ void await() const { wait_for_copies(); }

  __device__ __forceinline__ Held operator[](int round) const {
    return unpack(dtype_, slot(round, 0), slot(round, 1));
  }

  // The same slots, for values of another dtype. Only a tile that holds float32 can be set.
  __device__ __forceinline__ SharedTile holding(DType dtype) const {
    SharedTile other = *this;
    other.dtype_ = dtype;
    return other;
  }
  __device__ __forceinline__ void set(int round, const Held& pack) {
    const auto words = bits_as<Pack<uint4, 2>>(pack);
    *slot(round, 0) = words.values[0], *slot(round, 1) = words.values[1];
  }

  // With `Together`, whole warps go through every round.
  template <bool Together = false, class Visit>
  __device__ __forceinline__ void each(Visit visit) const {
#pragma unroll 1
    for (int round = 0; round < (Together ? rounds_ : share.packs); ++round) {
      visit(round, Together ? share.count<Access>(round) : Access::width);
    }
  }

  Share share;

 private:
  PYNORM_SLOW_PATH static void copy_singly(uint4* first, uint4* second, const char* from,
                                           DType dtype) {
    const auto word = [](const char* at) { return bits_as<uint4>(load_singly<__half, 8>(at, 8)); };
    *first = word(from);
    if (dtype == DType::float32) *second = word(from + pack_bytes);
  }

  __device__ __forceinline__ uint4* slot(int round, int word) const {
    return slots_ + (word * rounds_ + round) * blockDim.x;
  }

  int rounds_;
  uint4* slots_;
  DType dtype_;
};

// The shared memory that a thread needs per round, for those arrays that are not null.
template <class A, class... Arrays>
size_t bytes_per_round(const Arrays&... arrays) {
  return ((arrays.data ? SharedTile<A>::bytes_per_round(arrays.dtype) : 0) + ...);
}

}  // namespace pynorm::cuda
