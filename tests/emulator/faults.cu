// Small kernels with a fault that can be switched on, to show that the emulator catches each kind.
#include <string_view>

#include "cuda/device/pack.cuh"
#include "cuda/runtime/queue.h"

using namespace pynorm::cuda;

// Reverses 64 values through shared memory.
__global__ void reverse_in_block(float* data, bool skip_barrier) {
  float* const shared = reinterpret_cast<float*>(shared_memory());
  shared[threadIdx.x] = data[threadIdx.x];
  if (!skip_barrier) __syncthreads();
  data[threadIdx.x] = shared[63 - threadIdx.x];
}

// Reverses 64 values between two blocks, which wait for so many words.
__global__ void reverse_in_cluster(float* data, int words) {
  auto* const mbarrier = reinterpret_cast<Mbarrier*>(shared_memory());
  auto* const places = reinterpret_cast<uint32_t*>(mbarrier + 2);
  init_mbarriers(mbarrier, mbarrier + 1);
  float& mine = data[32 * blockIdx.x + threadIdx.x];
  send_word(bits_as<uint32_t>(mine), 1 - blockIdx.x, places + 31 - threadIdx.x, mbarrier);
  if (words) wait_for_words(mbarrier, words, 0);
  mine = bits_as<float>(places[threadIdx.x]);
}

// Swaps the first two packs by asynchronous copies, and may read the second before it has landed.
__global__ void swap_by_copies(float* data, bool read_early) {
  auto *const slots = reinterpret_cast<uint4*>(shared_memory()), *const packs =
                                                                     reinterpret_cast<uint4*>(data);
  start_copy(slots, packs);
  wait_for_copies<1>();
  start_copy(slots + 1, packs + 1);
  read_early ? wait_for_copies<1>() : wait_for_copies<0>();
  const uint4 first = slots[0], second = slots[1];
  wait_for_copies();
  packs[0] = second, packs[1] = first;
}

__global__ void copy_at(float* data, int from, bool wait) {
  start_copy(shared_memory(), data + from);
  if (wait) wait_for_copies();
}

__global__ void copy_pack(float* data, int from, int to) {
  store_global(reinterpret_cast<uint4*>(data + to), load_whole<uint4>(data + from));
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

__global__ void __launch_bounds__(96, 2) bounded() { wait_for_previous_kernel(); }

// Runs one of the above as a kernel must, after waiting for the one before.
template <class... Parameters>
__global__ void in_turn(void (*body)(Parameters...), Parameters... arguments) {
  wait_for_previous_kernel();
  body(arguments...);
}

__global__ void wait_below(unsigned threads) {
  if (threadIdx.x < threads) wait_for_previous_kernel();
}

template <class... Parameters, class... Arguments>
static void launch(void (*body)(Parameters...), const Grid& grid, Arguments... arguments) {
  const pynorm::Context context;
  Queue(context).launch(in_turn<Parameters...>, grid, body, arguments...);
}

static void launch_named(std::string_view name, float* data, int value) {
  int next = 0;
  if (name == "reverse_in_block") launch(reverse_in_block, {1, 64, 1, 256}, data, value);
  if (name == "reverse_in_cluster") launch(reverse_in_cluster, {2, 32, 2, 144}, data, value);
  if (name == "swap_by_copies") launch(swap_by_copies, {1, 1, 1, 32}, data, value);
  if (name == "copy_from") launch(copy_at, {1, 1, 1, 16}, data, value, true);
  if (name == "wait_for_copy") launch(copy_at, {1, 1, 1, 16}, data, 0, value);
  if (name == "wait_below") Queue(pynorm::Context{}).launch(wait_below, {1, 64}, value);
  if (name == "load_pack") launch(copy_pack, {1, 1}, data, value, 0);
  if (name == "store_pack") launch(copy_pack, {1, 1}, data, 0, value);
  if (name == "write_global") launch(write_global, {1, 1}, data, value);
  if (name == "write_shared") launch(write_shared, {1, 1, 1, 100}, value);
  if (name == "barrier_below") launch(barrier_below, {1, 64}, value);
  if (name == "shuffle_below") launch(shuffle_below, {1, 32}, value);
  if (name == "take_numbers") launch(take_numbers, {8, 8}, data, &next);
  if (name == "block_size") launch(do_nothing, {1, value});
  if (name == "bounded") Queue(pynorm::Context{}).launch(bounded, {1, value});
  if (name == "cluster_size") launch(do_nothing, {value, 32, value});
  if (name == "shared_size") launch(do_nothing, {1, 32, 1, size_t(value)});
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
