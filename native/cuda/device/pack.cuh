// The four float dtypes in device memory, and packs of them that move in one instruction.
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

template <class T>
constexpr DType dtype_of = std::is_same_v<T, double>   ? DType::float64
                           : std::is_same_v<T, float>  ? DType::float32
                           : std::is_same_v<T, __half> ? DType::float16
                                                       : DType::bfloat16;

// The type that arithmetic on a stored T is done in.
template <class T>
using Widened = std::conditional_t<sizeof(T) == 2, float, T>;

template <class Function>
__device__ __forceinline__ void with_dtype(DType dtype, Function function) {
  switch (dtype) {
    case DType::float32:
      return function(Tag<float>{});
    case DType::bfloat16:
      return function(Tag<__nv_bfloat16>{});
    case DType::float16:
      return function(Tag<__half>{});
    case DType::float64:
      return function(Tag<double>{});
    default:  // no kernel does arithmetic on 8 bits
      return;
  }
}

// N values of T. Indexing widens one without loss, and from() rounds to nearest.
template <class T, int N, bool Paired = sizeof(T) == 2 && N % 2 == 0>
struct alignas(sizeof(T) * N < pack_bytes ? sizeof(T) * N : pack_bytes) Pack {
  T values[N];

  __device__ __forceinline__ auto operator[](int i) const {
    return static_cast<Widened<T>>(values[i]);
  }

  template <class Real>
  __device__ __forceinline__ static Pack from(const Real* source) {
    Pack pack;
#pragma unroll
    for (int i = 0; i < N; ++i) pack.values[i] = static_cast<T>(source[i]);
    return pack;
  }

  __device__ __forceinline__ void keep_packed() {}
};

// 16-bit values stay two to a register, and are rounded two to an instruction.
template <class T, int N>
struct alignas(pack_bytes) Pack<T, N, true> {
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

  // Stops the compiler from keeping the widened values of one pass for the next.
  __device__ __forceinline__ void keep_packed() {
#pragma unroll
    for (int i = 0; i < N / 2; ++i) forget_derived(pairs[i]);
  }
};

template <class To, class From>
__device__ __forceinline__ To bits_as(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof to);
  return to;
}

template <class T, int N>
__device__ __forceinline__ Pack<Widened<T>, N> widen(const Pack<T, N>& pack) {
  Pack<Widened<T>, N> wide;
#pragma unroll
  for (int i = 0; i < N; ++i) wide.values[i] = pack[i];
  return wide;
}

template <class Values, class Real>
__device__ __forceinline__ Values pack_of_all(Real value) {
  Real source[pack_bytes];
#pragma unroll
  for (int i = 0; i < pack_bytes; ++i) source[i] = value;
  return Values::from(source);
}

// Moves a pack, or any other value whose size is a multiple of 16 bytes, in 16-byte words.
template <class T>
__device__ __forceinline__ T load_whole(const void* address) {
  if constexpr (sizeof(T) < pack_bytes) {
    return *static_cast<const T*>(address);
  } else {
    uint4 words[sizeof(T) / pack_bytes];
#pragma unroll
    for (size_t i = 0; i < sizeof(T) / pack_bytes; ++i) {
      words[i] = static_cast<const uint4*>(address)[i];
    }
    return bits_as<T>(words);
  }
}

__device__ __forceinline__ void write(Vector vector, int64_t index, double value) {
  with_dtype(vector.dtype, [&](auto tag) {
    using One = Pack<typename decltype(tag)::type, 1>;
    static_cast<One*>(vector.data)[index] = One::from(&value);
  });
}

// One value of any dtype, or of an absent array. The constructor starts the load and as() waits for
// it, so several can be in flight together.
class Scalar {
 public:
  Scalar() = default;
  __device__ __forceinline__ Scalar(Vector vector, int64_t index)
      : dtype_(vector.dtype), exists_(vector.data) {
    if (!exists_) return;
    const int64_t size = size_of_float(dtype_);
    const void* const address = static_cast<const char*>(vector.data) + index * size;
    if (size == 2) low_ = *static_cast<const uint16_t*>(address);
    if (size >= 4) low_ = static_cast<const uint32_t*>(address)[0];
    if (size == 8) high_ = static_cast<const uint32_t*>(address)[1];
  }

  template <class Real>
  __device__ __forceinline__ Real as(Real if_absent = 0) const {
    Real value = if_absent;
    if (!exists_) return value;
    with_dtype(dtype_, [&](auto tag) {
      value = static_cast<Real>(widened<typename decltype(tag)::type>());
    });
    return value;
  }

  __device__ __forceinline__ void store(Vector to, int64_t index) const {
    if (to.dtype != dtype_) return write(to, index, as<double>());
    const int64_t size = size_of_float(dtype_);
    void* const address = static_cast<char*>(to.data) + index * size;
    if (size == 2) *static_cast<uint16_t*>(address) = low_;
    if (size == 4) *static_cast<uint32_t*>(address) = low_;
    if (size == 8) *static_cast<uint64_t*>(address) = uint64_t{high_} << 32 | low_;
  }

 private:
  // The value is kept as whole words until here. Otherwise the compiler would unpack it right after
  // the load, and so wait for the load.
  template <class T>
  __device__ __forceinline__ Widened<T> widened() const {
    if constexpr (sizeof(T) == 2) {
      return Pack<T, 2>{{low_}}[0];
    } else if constexpr (sizeof(T) == 4) {
      return __uint_as_float(low_);
    } else {
      return bits_as<double>(uint64_t{high_} << 32 | low_);
    }
  }

  uint32_t low_ = 0, high_ = 0;
  DType dtype_ = DType::float32;
  bool exists_ = false;
};

template <class Real>
__device__ __forceinline__ Real read(Vector vector, int64_t index) {
  return Scalar(vector, index).as<Real>();
}

}  // namespace pynorm::cuda
