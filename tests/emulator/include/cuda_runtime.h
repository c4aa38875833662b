// Stands in for the toolkit's header of this name, so that a host compiler can build CUDA sources.
// The runtime's types and prototypes are the toolkit's own; runtime.cpp defines those in use.
#pragma once

#include <cuda_runtime_api.h>
#include <math.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <functional>
#include <utility>

#undef __global__
#undef __device__
#undef __forceinline__
#undef __launch_bounds__
#undef __grid_constant__
#undef __shared__  // only dynamic shared memory is emulated: use shared_memory()
#define __global__
#define __device__
#define __forceinline__ inline
// The bound is kept in the kernel's code, as a leading no-op for each warp. See runtime.cpp.
#define __launch_bounds__(...) \
  __attribute__((patchable_function_entry(emulator::warps(__VA_ARGS__))))
#define __grid_constant__

extern __thread uint3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

extern __thread char* shared;

constexpr int warps(int threads, int /*resident_blocks*/ = 0) { return threads / 32; }

// Each of these suspends the calling CUDA thread until the others that take part have come.
const uint64_t* exchange_in_warp(unsigned mask, uint64_t value);  // returns all 32 values
bool block_barrier(bool vote);                                    // returns whether any voted
void cluster_barrier();

void start_copy(void* shared, const void* global);
void wait_for_copies(size_t groups_left_in_flight);
void send_word(uint32_t word, unsigned block, uint32_t* place, const void* mbarrier);
void wait_for_words(const void* mbarrier, size_t words, unsigned phase);
void wait_for_previous_kernel();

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

template <class T>
T __shfl_sync(unsigned mask, T value, unsigned lane) {
  return __shfl_xor_sync(mask, value, emulator::lane() ^ lane % 32);
}

inline unsigned __ballot_sync(unsigned mask, int vote) {
  const uint64_t* all = emulator::exchange_in_warp(mask, vote != 0);
  unsigned votes = 0;
  for (int lane = 0; lane < 32; ++lane) votes |= all[lane] << lane;
  return votes;
}

inline int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }

using std::max, std::min;
inline uint32_t __umulhi(uint32_t a, uint32_t b) { return (uint64_t{a} * b) >> 32; }
inline uint32_t __funnelshift_r(uint32_t low, uint32_t high, uint32_t shift) {
  return (uint64_t{high} << 32 | low) >> shift % 32;
}
inline float __uint_as_float(uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

inline int __float2int_rn(float value) { return isnan(value) ? 0 : static_cast<int>(rintf(value)); }

// Fibers take turns on one host thread, so nothing comes between the load and the store.
inline unsigned atomicMax(unsigned* address, unsigned value) {
  return std::exchange(*address, max(*address, value));
}

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Arguments&... arguments) {
  return emulator::launch(*config, reinterpret_cast<const void*>(kernel),
                          (sizeof(Parameters) + ... + 0), [&] { kernel(arguments...); });
}

// What native/cuda/device/intrinsics.cuh defines for nvcc alone.
namespace pynorm::cuda {

inline char* shared_memory() { return emulator::shared; }
inline void store_global(uint4* address, uint4 value) { *address = value; }
inline void forget_derived(uint32_t&) {}
inline char* computed_once(char* global) { return global; }
inline void prefetch_to_l1(const void*) {}
inline void prefetch_to_l2(const void*) {}

inline float flushed(float x) { return fpclassify(x) == FP_SUBNORMAL ? x * 0 : x; }
inline float quick_exp2(float x) { return flushed(exp2f(x)); }
inline float quick_reciprocal(float x) { return flushed(1 / flushed(x)); }
inline float quick_rsqrt(float x) { return 1 / sqrtf(flushed(x)); }

using emulator::send_word, emulator::start_copy, emulator::wait_for_previous_kernel,
    emulator::wait_for_words;
inline void start_cached_copy(void* shared, const void* global) { start_copy(shared, global); }
template <int GroupsLeftInFlight = 0>
void wait_for_copies() {
  emulator::wait_for_copies(GroupsLeftInFlight);
}

using Mbarrier = uint64_t;
inline void init_mbarriers(Mbarrier* first, Mbarrier* second) {
  if (threadIdx.x == 0) *first = *second = 0;  // their completed phases
  emulator::cluster_barrier();
}
inline void leave_cluster() { emulator::cluster_barrier(); }

}  // namespace pynorm::cuda
