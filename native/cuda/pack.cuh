// The four dtypes in device memory, and packs of them that move in one instruction.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstring>
#include <type_traits>

#include "intrinsics.cuh"
#include "problem.h"

namespace pynorm::cuda {

constexpr int pack_bytes = 16;

template <class T>
struct Tag {
  using type = T;
};

template <class Function>
__device__ __forceinline__ void with_dtype(DType dtype, Function function) {
  if (dtype == DType::float32) {
    function(Tag<float>{});
  } else if (dtype == DType::bfloat16) {
    function(Tag<__nv_bfloat16>{});
  } else if (dtype == DType::float16) {
    function(Tag<__half>{});
  } else {
    function(Tag<double>{});
  }
}

// N values of T. Indexing widens one without loss, and from() rounds to nearest.
template <class T, int N, bool Paired = sizeof(T) == 2 && N % 2 == 0>
struct alignas(sizeof(T) * N < pack_bytes ? sizeof(T) * N : pack_bytes) Pack {
  T values[N];

  __device__ __forceinline__ auto operator[](int i) const {
    return static_cast<std::conditional_t<sizeof(T) == 2, float, T>>(values[i]);
  }

  template <class Real>
  __device__ __forceinline__ static Pack from(const Real* source) {
    Pack pack;
#pragma unroll
    for (int i = 0; i < N; ++i) pack.values[i] = static_cast<T>(source[i]);
    return pack;
  }
};

// 16-bit values stay two to a register, and are rounded two to an instruction.
template <class T, int N>
struct alignas(sizeof(T) * N) Pack<T, N, true> {
  static constexpr bool is_half = std::is_same_v<T, __half>;
  uint32_t pairs[N / 2];

  __device__ __forceinline__ float operator[](int i) const {
    const uint32_t pair = pairs[i / 2];
    if constexpr (is_half) {
      return __half2float(__ushort_as_half(static_cast<uint16_t>(i % 2 ? pair >> 16 : pair)));
    } else {
      return __uint_as_float(i % 2 ? pair & 0xffff0000u : pair << 16);
    }
  }

  __device__ __forceinline__ static Pack from(const float* source) {
    Pack pack;
#pragma unroll
    for (int i = 0; i < N / 2; ++i) {
      if constexpr (is_half) {
        const __half2_raw pair = __floats2half2_rn(source[2 * i], source[2 * i + 1]);
        memcpy(&pack.pairs[i], &pair, sizeof pair);
      } else {
        const __nv_bfloat162_raw pair = __floats2bfloat162_rn(source[2 * i], source[2 * i + 1]);
        memcpy(&pack.pairs[i], &pair, sizeof pair);
      }
    }
    return pack;
  }
};

// What a pack of this many bytes moves as.
template <int Bytes>
using Word = std::conditional_t<
    Bytes >= 16, uint4,
    std::conditional_t<Bytes == 8, uint64_t, std::conditional_t<Bytes == 4, uint32_t, uint16_t>>>;

// Unless `Aligned`, the address need only suit one value.
template <int N, bool Aligned, class T>
__device__ __forceinline__ Pack<T, N> load_pack(const T* address) {
  using Moved = Word<Aligned ? sizeof(T) * N : sizeof(T)>;
  Moved words[sizeof(T) * N / sizeof(Moved)];
#pragma unroll
  for (size_t i = 0; i < sizeof words / sizeof(Moved); ++i) {
    words[i] = reinterpret_cast<const Moved*>(address)[i];
  }
  Pack<T, N> pack;
  memcpy(&pack, words, sizeof pack);
  return pack;
}

template <bool Aligned, class T, int N>
__device__ __forceinline__ void store_pack(T* address, const Pack<T, N>& pack) {
  using Moved = Word<Aligned ? sizeof(T) * N : sizeof(T)>;
  Moved words[sizeof pack / sizeof(Moved)];
  memcpy(words, &pack, sizeof pack);
#pragma unroll
  for (size_t i = 0; i < sizeof words / sizeof(Moved); ++i) {
    Moved* const to = reinterpret_cast<Moved*>(address) + i;
    if constexpr (std::is_same_v<Moved, uint4>) {
      store_global(to, words[i]);
    } else {
      *to = words[i];
    }
  }
}

template <class Real>
__device__ __forceinline__ Real read(Vector vector, int64_t index) {
  Real value;
  with_dtype(vector.dtype, [&](auto tag) {
    using One = Pack<typename decltype(tag)::type, 1>;
    value = static_cast<Real>(static_cast<const One*>(vector.data)[index][0]);
  });
  return value;
}

__device__ __forceinline__ void write(Vector vector, int64_t index, double value) {
  with_dtype(vector.dtype, [&](auto tag) {
    using One = Pack<typename decltype(tag)::type, 1>;
    static_cast<One*>(vector.data)[index] = One::from(&value);
  });
}

}  // namespace pynorm::cuda
