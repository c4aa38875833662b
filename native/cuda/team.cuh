// A team is the threads that share one statistic: part of a warp, several warps, a cluster of
// blocks, or as many separate blocks as it takes. Every kernel reduces through one.
//
// threadIdx.y is the member of a team. threadIdx.x picks one of several teams that are interleaved
// lane by lane, so that neighbouring statistics in memory are read by neighbouring lanes. Together
// those are a crew, and threadIdx.z picks one of the block's crews.
#pragma once

#include <algorithm>

#include "integers.cuh"
#include "pack.cuh"
#include "queue.h"

namespace pynorm::cuda {

constexpr int warp_size = 32;
constexpr unsigned all_lanes = 0xffffffff;
// Several blocks of the usual size fit on a multiprocessor, so one loads while another adds.
constexpr int usual_block = 256;
constexpr int largest_block = 512;

// A team in one block or cluster does a whole operator in one launch. Separate blocks reduce in
// one launch and, after their results are merged, apply in another.
enum class Step { whole, reduce, apply };

// Lanes in a number that shuffles can reduce.
constexpr int64_t round_to_warps(int64_t lanes) {
  return lanes <= warp_size ? next_power_of_two(lanes) : round_up(lanes, warp_size);
}

struct TeamLimits {
  int block = usual_block, cluster = 1;
};

struct Teams {
  Teams() = default;
  // `count` teams of `lanes` threads or a few more. The size of a team never depends on `count`,
  // and so neither do the bits of its sums. `interleaved` is a power of two up to a warp.
  Teams(int64_t count, int64_t lanes, int interleaved, TeamLimits limits) : count(count) {
    int64_t crew = round_to_warps(lanes * interleaved);
    int64_t blocks = ceil_div(crew, std::min(usual_block, limits.block));
    split = crew > limits.block * limits.cluster;
    if (!split) blocks = cluster = std::min<int64_t>(next_power_of_two(blocks), limits.cluster);
    crew = round_to_warps(ceil_div(crew, blocks));

    constexpr int64_t max_block_depth = 64;
    const int64_t room = blocks > 1 ? 1 : std::min(usual_block, limits.block) / crew;
    const int64_t wanted = round_up(ceil_div(count, interleaved) * crew, warp_size) / crew;
    const int64_t crews = std::max<int64_t>(std::min({room, wanted, max_block_depth}), 1);
    block = dim3(interleaved, unsigned(crew / interleaved), unsigned(crews));
    parts = Divisor(blocks);
    batches = ceil_div(count, interleaved * crews);

    if (crew <= warp_size) return;
    crew_entries = crew / warp_size * interleaved;
    buffer_entries = crew_entries * crews + (cluster > 1 ? interleaved : 0);
    readers = std::min<int64_t>(next_power_of_two(crew_entries), warp_size);
  }

  int64_t lanes() const { return parts.value() * block.y; }
  int threads() const { return block.x * block.y * block.z; }

  int64_t count;
  int64_t batches;  // a batch is the teams that share a block
  Divisor parts;    // blocks per team
  dim3 block;
  int cluster = 1;
  bool split;  // a team's blocks cannot talk, and each sums only its own part

  // Where a crew has several warps, each leaves one entry per team in shared memory. So does each
  // block of a cluster.
  int crew_entries = 0, buffer_entries = 0;
  int readers = 0;  // lanes of a warp that read different entries
};

__device__ __forceinline__ int thread_in_block() {
  return threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z);
}

// For kernels with no teams, whose blocks have one dimension.
__device__ __forceinline__ int64_t thread_in_grid() {
  return int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
}
__device__ __forceinline__ int64_t threads_in_grid() { return int64_t{gridDim.x} * blockDim.x; }

// Sums over the lanes of a warp that differ only in the bits from `low` up to, but not including,
// `high`. Each of them gets the same bits.
template <class T, int N>
__device__ __forceinline__ void warp_sum(T (&values)[N], int low, int high) {
#pragma unroll 1
  for (int distance = low; distance < high; distance *= 2) {
#pragma unroll
    for (int n = 0; n < N; ++n) values[n] += __shfl_xor_sync(all_lanes, values[n], distance);
  }
}

// A thread's view of its team, which sums up to `Capacity` values of T at a time. Every thread of
// a block must make the same calls, including those whose team has no statistic.
template <class T, int Capacity>
class Team {
  using Entry = Pack<T, Capacity>;

 public:
  // A team takes the start of the block's shared memory, for two buffers.
  PYNORM_INLINE static size_t shared_bytes(const Teams& teams) {
    return 2 * teams.buffer_entries * sizeof(Entry);
  }

  static Grid grid(const Teams& teams) {
    return {teams.batches * teams.parts.value(), teams.block, teams.cluster, shared_bytes(teams)};
  }

  __device__ __forceinline__ explicit Team(const Teams& teams, Step step = Step::whole)
      : teams_(teams) {
    // Applying starts where reducing ended, on what is still in the L2 cache.
    const unsigned block = step == Step::apply ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
    const Division place = teams.parts.divide(block);
    batch = static_cast<unsigned>(place.quotient);
    part = static_cast<unsigned>(place.remainder);
  }
  Team(const Team&) = delete;
  __device__ __forceinline__ ~Team() {
    if (teams_.cluster > 1) cluster_farewell();
  }

  __device__ __forceinline__ int64_t index() const { return index_in(batch); }
  __device__ __forceinline__ static int64_t index_in(int64_t batch) {
    return batch * (blockDim.z * blockDim.x) + (threadIdx.z * blockDim.x + threadIdx.x);
  }
  __device__ __forceinline__ int64_t lane() const {
    return int64_t{part} * blockDim.y + threadIdx.y;
  }
  __device__ __forceinline__ static bool leads_part() { return threadIdx.y == 0; }

  // Whether the condition holds for any of the threads that must call sum() together.
  __device__ __forceinline__ bool any(bool condition) const {
    return teams_.buffer_entries ? __syncthreads_or(condition) : __any_sync(all_lanes, condition);
  }

  // Gives every member the same totals: by shuffles within a warp, then through shared memory.
  template <int N>
  __device__ __forceinline__ void sum(T (&values)[N]) {
    static_assert(N <= Capacity);
    if (!teams_.buffer_entries) return warp_sum(values, blockDim.x, blockDim.x * blockDim.y);
    warp_sum(values, blockDim.x, warp_size);
    // The buffers take turns, so one barrier also protects the readers of the sum before.
    Entry* const buffer = reinterpret_cast<Entry*>(shared_memory()) + buffer_start_;
    buffer_start_ ^= teams_.buffer_entries;
    sum_warps(values, buffer + threadIdx.z * teams_.crew_entries);
    if (teams_.cluster > 1) sum_blocks(values, buffer[teams_.crew_entries + threadIdx.x]);
  }

  unsigned batch, part;

 private:
  // Each warp leaves an entry per team, and then adds up all of its crew's.
  template <int N>
  __device__ __forceinline__ void sum_warps(T (&values)[N], Entry* entries) const {
    const unsigned in_crew = threadIdx.y * blockDim.x + threadIdx.x;
    if (in_crew % warp_size == threadIdx.x) {
      put(values, entries[in_crew / warp_size * blockDim.x + threadIdx.x]);
    }
    __syncthreads();
    clear(values);
#pragma unroll 1
    for (int i = in_crew & (teams_.readers - 1); i < teams_.crew_entries; i += teams_.readers) {
      add(entries[i], values);
    }
    warp_sum(values, blockDim.x, teams_.readers);
  }

  // Each block leaves its total, and reads the others' from their shared memory.
  template <int N>
  __device__ __forceinline__ void sum_blocks(T (&values)[N], Entry& total) const {
    if (leads_part()) put(values, total);
    cluster_barrier();
    clear(values);
#pragma unroll 1
    for (int rank = 0; rank < teams_.cluster; rank += 2) {  // two reads in flight at a time
      add(*static_cast<const Entry*>(in_cluster_block(&total, rank)), values);
      add(*static_cast<const Entry*>(in_cluster_block(&total, rank + 1)), values);
    }
  }

  template <int N>
  __device__ __forceinline__ static void put(const T (&values)[N], Entry& entry) {
#pragma unroll
    for (int n = 0; n < N; ++n) entry.values[n] = values[n];
  }

  template <int N>
  __device__ __forceinline__ static void clear(T (&values)[N]) {
#pragma unroll
    for (T& value : values) value = 0;
  }

  template <int N>
  __device__ __forceinline__ static void add(const Entry& entry, T (&values)[N]) {
#pragma unroll
    for (int n = 0; n < N; ++n) values[n] += entry.values[n];
  }

  const Teams& teams_;
  int buffer_start_ = 0;
};

}  // namespace pynorm::cuda
