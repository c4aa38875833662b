// Stands in for the toolkit's header of this name, so that a host compiler can build CUDA sources.
// The runtime's types and prototypes are the toolkit's own; runtime.cpp defines those in use.
#pragma once

#include <cuda_runtime_api.h>
#include <math.h>

#include <cstdint>
#include <cstring>
#include <functional>

#undef __global__
#undef __device__
#undef __forceinline__
#undef __launch_bounds__
#undef __grid_constant__
#undef __shared__  // only dynamic shared memory is emulated: use shared_memory()
#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __grid_constant__

extern __thread uint3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

extern __thread char* shared;

// Each of these suspends the calling CUDA thread until the others that take part have come.
const uint64_t* exchange_in_warp(unsigned mask, uint64_t value);  // returns all 32 values
bool block_barrier(bool vote);                                    // returns whether any voted
void cluster_barrier();

void* in_cluster_block(const void* address, unsigned rank);
cudaError_t launch(const cudaLaunchConfig_t&, const void* kernel, size_t parameter_bytes,
                   const std::function<void()>& thread);

inline unsigned lane() {
  return (threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z)) % 32;
}

}  // namespace emulator

inline void __syncthreads() { emulator::block_barrier(false); }
inline void __threadfence_system() { __sync_synchronize(); }
inline int __syncthreads_or(int vote) { return emulator::block_barrier(vote); }

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance) {
  uint64_t bits = 0;
  memcpy(&bits, &value, sizeof value);
  const uint64_t* all = emulator::exchange_in_warp(mask, bits);
  memcpy(&value, all + (emulator::lane() ^ distance) % 32, sizeof value);
  return value;
}

inline int __any_sync(unsigned mask, int vote) {
  const uint64_t* all = emulator::exchange_in_warp(mask, vote != 0);
  for (int lane = 0; lane < 32; ++lane) vote |= all[lane];
  return vote != 0;
}

// Arriving and waiting happen together, at the wait.
inline void __cluster_barrier_arrive() {}
inline void __cluster_barrier_arrive_relaxed() {}
inline void __cluster_barrier_wait() { emulator::cluster_barrier(); }
inline void* __cluster_map_shared_rank(const void* address, unsigned rank) {
  return emulator::in_cluster_block(address, rank);
}

inline uint64_t __umul64hi(uint64_t a, uint64_t b) { return (__uint128_t{a} * b) >> 64; }
inline float __fdividef(float a, float b) { return a / b; }
inline float __uint_as_float(uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Arguments&... arguments) {
  return emulator::launch(*config, reinterpret_cast<const void*>(kernel),
                          (sizeof(Parameters) + ... + 0), [&] { kernel(arguments...); });
}

// What native/cuda/intrinsics.cuh defines for nvcc alone.
namespace pynorm::cuda {

inline char* shared_memory() { return emulator::shared; }
inline void store_global(uint4* address, uint4 value) { *address = value; }
template <class T>
T opaque(T value) {
  return value;
}

}  // namespace pynorm::cuda
