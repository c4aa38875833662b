// Small kernels with a fault that can be switched on, to show that the emulator catches each kind.
#include <string_view>

#include "pack.cuh"
#include "queue.h"

using namespace pynorm::cuda;

// Reverses 64 values through shared memory.
__global__ void reverse_in_block(float* data, bool skip_barrier) {
  float* const shared = reinterpret_cast<float*>(shared_memory());
  shared[threadIdx.x] = data[threadIdx.x];
  if (!skip_barrier) __syncthreads();
  data[threadIdx.x] = shared[63 - threadIdx.x];
}

// Reverses 64 values between two blocks.
__global__ void reverse_in_cluster(float* data, bool leave_early) {
  float* const shared = reinterpret_cast<float*>(shared_memory());
  shared[threadIdx.x] = data[32 * blockIdx.x + threadIdx.x];
  cluster_barrier();
  data[32 * blockIdx.x + threadIdx.x] =
      static_cast<const float*>(in_cluster_block(shared, 1 - blockIdx.x))[31 - threadIdx.x];
  if (!leave_early) cluster_farewell();
}

__global__ void copy_pack(float* data, int from, int to) {
  store_pack<true>(data + to, load_pack<4, true>(data + from));
}

__global__ void write_global(float* data, int index) { data[index] = 1; }

__global__ void write_shared(int index) { shared_memory()[index] = 1; }

__global__ void barrier_below(unsigned threads) {
  if (threadIdx.x < threads) __syncthreads();
}

__global__ void shuffle_below(unsigned threads) {
  if (threadIdx.x < threads) __shfl_xor_sync(0xffffffff, 1, 1);
}

// Gives each thread the next number, which shows the order that they ran in.
__global__ void take_numbers(float* data, int* next) {
  data[blockIdx.x * blockDim.x + threadIdx.x] = (*next)++;
}

__global__ void do_nothing() {}

static void launch_named(std::string_view name, float* data, int value) {
  const pynorm::Context context;
  const Queue queue(context);
  int next = 0;
  if (name == "reverse_in_block") queue.launch(reverse_in_block, {1, 64, 1, 256}, data, value);
  if (name == "reverse_in_cluster") queue.launch(reverse_in_cluster, {2, 32, 2, 128}, data, value);
  if (name == "load_pack") queue.launch(copy_pack, {1, 1}, data, value, 0);
  if (name == "store_pack") queue.launch(copy_pack, {1, 1}, data, 0, value);
  if (name == "write_global") queue.launch(write_global, {1, 1}, data, value);
  if (name == "write_shared") queue.launch(write_shared, {1, 1, 1, 100}, value);
  if (name == "barrier_below") queue.launch(barrier_below, {1, 64}, value);
  if (name == "shuffle_below") queue.launch(shuffle_below, {1, 32}, value);
  if (name == "take_numbers") queue.launch(take_numbers, {8, 8}, data, &next);
  if (name == "block_size") queue.launch(do_nothing, {1, unsigned(value)});
  if (name == "cluster_size") queue.launch(do_nothing, {value, 32, value});
  if (name == "shared_size") queue.launch(do_nothing, {1, 32, 1, size_t(value)});
}

// Returns the error's text, which is empty if there was none.
extern "C" const char* emulator_try(const char* name, float* data, int value) {
  static thread_local std::string error;
  try {
    error.clear();
    launch_named(name, data, value);
  } catch (const std::runtime_error& failure) {
    error = failure.what();
  }
  return error.c_str();
}
