// The few operations that plain C++ cannot spell. The host emulator has its own versions of those
// under __CUDACC__.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace pynorm::cuda {

#ifdef __CUDACC__
__device__ __forceinline__ char* shared_memory() {
  extern __shared__ __align__(16) char bytes[];
  return bytes;
}

// Written as an assignment, nvcc 13 turns many of these into four 4-byte stores.
__device__ __forceinline__ void store_global(uint4* address, uint4 value) {
  asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(__cvta_generic_to_global(address)),
               "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w)
               : "memory");
}

// These hide a value from the optimizer. It would otherwise work out every address and bound of a
// tile once, for all arrays, and run out of registers keeping them.
__device__ __forceinline__ int opaque(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

template <class T>
__device__ __forceinline__ T* opaque(T* global) {
  asm volatile("" : "+l"(global));
  __builtin_assume(__isGlobal(global));
  return global;
}
#endif

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 900
// There are no clusters before Hopper, and the host asks for none.
__device__ __forceinline__ void cluster_barrier() {}
__device__ __forceinline__ void cluster_farewell() {}
__device__ __forceinline__ const void* in_cluster_block(const void* shared, int) { return shared; }
#else
__device__ __forceinline__ void cluster_barrier() {
  __cluster_barrier_arrive();
  __cluster_barrier_wait();
}

// Keeps a block's shared memory alive while others read it, without waiting for stores to land.
__device__ __forceinline__ void cluster_farewell() {
  __cluster_barrier_arrive_relaxed();
  __cluster_barrier_wait();
}

__device__ __forceinline__ const void* in_cluster_block(const void* shared, int rank) {
  return __cluster_map_shared_rank(shared, rank);
}
#endif

}  // namespace pynorm::cuda
