// The operations that plain C++ cannot express. The host emulator has its own version of each.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

// For rare cases. Keeping them out of line keeps their code and registers off the usual path.
#define PYNORM_SLOW_PATH inline __device__ __attribute__((noinline))

#ifdef __CUDACC__
namespace pynorm::cuda {

__device__ __forceinline__ char* shared_memory() {
  extern __shared__ __align__(16) char bytes[];
  return bytes;
}

__device__ __forceinline__ unsigned shared_address(const void* address) {
  return static_cast<unsigned>(__cvta_generic_to_shared(address));
}

// Inline PTX, because nvcc 13 often splits a plain assignment into four 4-byte stores.
__device__ __forceinline__ void store_global(uint4* address, uint4 value) {
  asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(value.x),
               "r"(value.y), "r"(value.z), "r"(value.w)
               : "memory");
}

// Hides a value from the optimizer, which then keeps nothing that it had derived from it.
__device__ __forceinline__ void forget_derived(uint32_t& value) { asm volatile("" : "+r"(value)); }

// Keeps the optimizer from working out an address again for each of its uses.
__device__ __forceinline__ char* computed_once(char* global) {
  asm("" : "+l"(global));
  __builtin_assume(__isGlobal(global));
  return global;
}

__device__ __forceinline__ void prefetch_to_l1(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}
__device__ __forceinline__ void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// One instruction each, right to within two units in the last place, with subnormals as zero.
__device__ __forceinline__ float quick_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
__device__ __forceinline__ float quick_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
__device__ __forceinline__ float quick_rsqrt(float x) {
  asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Starts an asynchronous copy of 16 bytes to shared memory, which uses no register. It completes at
// some time before the thread's wait_for_copies() returns. Before Ampere it is synchronous.
__device__ __forceinline__ void start_copy(void* shared, const void* global) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(shared)),
               "l"(global)
               : "memory");
#else
  *static_cast<uint4*>(shared) = *static_cast<const uint4*>(global);
#endif
}

// Like start_copy(), but through the L1 cache, for copies that each take half of a 32-byte sector.
__device__ __forceinline__ void start_cached_copy(void* shared, const void* global) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.ca.shared.global [%0], [%1], 16;" ::"r"(shared_address(shared)),
               "l"(global)
               : "memory");
#else
  start_copy(shared, global);
#endif
}

// Makes a group of the copies started since the last call, and waits for all but the newest groups.
template <int GroupsLeftInFlight = 0>
__device__ __forceinline__ void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group; cp.async.wait_group %0;" ::"n"(GroupsLeftInFlight)
               : "memory");
#endif
}

// The rest needs Hopper. For older cards the host asks for no early launch and no cluster.

// A kernel may start while the one before it on the stream drains. So every thread of every kernel
// calls this before it touches global memory.
__device__ __forceinline__ void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// An mbarrier in shared memory completes a phase when a number of bytes has come from the blocks of
// a cluster. Unlike a cluster barrier, it does not wait for the threads' loads and stores to global
// memory.
using Mbarrier = uint64_t;

// All threads of the cluster call this, before any sends.
__device__ __forceinline__ void init_mbarriers(Mbarrier* first, Mbarrier* second) {
#if __CUDA_ARCH__ >= 900
  if (threadIdx.x == 0) {
    asm volatile(
        "mbarrier.init.shared::cta.b64 [%0], 1; mbarrier.init.shared::cta.b64 [%1], 1;"
        "fence.mbarrier_init.release.cluster;" ::"r"(shared_address(first)),
        "r"(shared_address(second))
        : "memory");
  }
  __syncthreads();
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
#endif
}

// All threads of the cluster call this last, so that no block exits while a word is in flight. The
// mbarriers ensure that too, but compute-sanitizer's racecheck cannot tell.
__device__ __forceinline__ void leave_cluster() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
#endif
}

// Writes a word where `place` is in another block's shared memory, and tells that block's mbarrier.
__device__ __forceinline__ void send_word(uint32_t word, int block, uint32_t* place,
                                          Mbarrier* mbarrier) {
#if __CUDA_ARCH__ >= 900
  unsigned there[] = {shared_address(place), shared_address(mbarrier)};
  for (unsigned& address : there) {
    asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(block));
  }
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(
          there[0]),
      "r"(word), "r"(there[1])
      : "memory");
#endif
}

// All threads of a block call this. `phase` counts the waits on this mbarrier so far. The wait has
// block scope: cluster scope would only add a flush of the L1 cache, which never holds the words.
__device__ __forceinline__ void wait_for_words(Mbarrier* mbarrier, int words, unsigned phase) {
#if __CUDA_ARCH__ >= 900
  const unsigned address = shared_address(mbarrier);
  if (threadIdx.x == 0) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address),
                 "r"(4 * words)
                 : "memory");
  }
  for (unsigned is_complete = 0; !is_complete;) {
    asm volatile(
        "{ .reg .pred done; mbarrier.try_wait.parity.shared::cta.b64 done, [%1], "
        "%2;"
        "selp.u32 %0, 1, 0, done; }"
        : "=r"(is_complete)
        : "r"(address), "r"(phase % 2)
        : "memory");
  }
#endif
}

}  // namespace pynorm::cuda
#endif
