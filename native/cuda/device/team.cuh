// A team is the threads that share a statistic: part of a warp, several warps, a cluster of blocks,
// or as many separate blocks as it takes.
//
// Where neighbours in memory belong to different statistics, up to 32 teams lie side by side,
// interleaved lane by lane. A span is the threads that such teams have in one block.
#pragma once

#include <algorithm>

#include "cuda/runtime/queue.h"
#include "unaligned.cuh"

namespace pynorm::cuda {

constexpr int largest_block = 512;

// A team in one block or cluster does a whole operator in one launch. Separate blocks reduce in
// one launch and, after their results are merged, apply in another.
enum class Step { whole, reduce, apply };

// What a team looks like. It decides the order of additions, and so the bits of a sum.
struct TeamShape {
  int64_t lanes;         // at least this many
  int side_by_side = 1;  // teams side by side: a power of two up to a warp
  int64_t parts = 1;     // blocks per team
  bool split = false;    // the blocks are not a cluster, and each sums only its own part

  int span() const {
    return static_cast<int>(round_to_warps(ceil_div(lanes, parts) * side_by_side));
  }
};

// The teams of one launch.
struct Teams {
  Teams() = default;
  // A block has as many spans as fit in `block` threads, and at least one.
  PYNORM_PLANNING Teams(int64_t count, const TeamShape& shape, int block)
      : count(count),
        parts(shape.parts),
        span(shape.span()),
        side_by_side(shape.side_by_side),
        side_by_side_log2(ceil_log2(side_by_side)),
        members(shape.span() / side_by_side),
        cluster(shape.split ? 1 : static_cast<int>(shape.parts)),
        split(shape.split) {
    const int spans = shape.parts > 1 ? 1 : std::max(block / shape.span(), 1);
    threads = spans * shape.span();
    per_block = spans * side_by_side;
    batches = ceil_div(count, per_block);

    steps_in_warp = std::min(shape.span(), warp_size) - side_by_side;
    if (shape.span() <= warp_size) return;
    span_entries = shape.span() / warp_size * side_by_side;
    buffer_entries = spans * span_entries + (cluster > 1 ? cluster * side_by_side : 0);
    readers = std::min<int64_t>(next_power_of_two(span_entries), warp_size);
  }

  PYNORM_INLINE int64_t lanes() const { return parts.value() * members; }

  int64_t count;
  int64_t batches;  // a batch is the teams that share a block
  Divisor parts, span;
  int side_by_side, side_by_side_log2;
  int members;  // a team's threads in one block
  int cluster;
  bool split;
  int threads, per_block;

  unsigned steps_in_warp;  // the bits in which the lanes of a team differ
  // Where a span has several warps, each leaves one entry per team in shared memory. So does each
  // block of a cluster.
  int span_entries = 0, buffer_entries = 0;
  int readers = 0;  // lanes of a warp that read different entries
};

// Sums over the lanes of a warp that differ only in the bits of `steps`, which are adjacent. All
// those lanes get bit-identical sums.
template <class T, int N>
__device__ __forceinline__ void warp_sum(T (&values)[N], unsigned steps) {
  const auto add = [&](unsigned distance) {
#pragma unroll
    for (int n = 0; n < N; ++n) values[n] += __shfl_xor_sync(all_lanes, values[n], distance);
  };
  if (N <= 2 && steps == warp_size - 1) {
    add(1), add(2), add(4), add(8), add(16);
  } else {
#pragma unroll 1
    for (unsigned distance = steps & -steps; steps & distance; distance *= 2) add(distance);
  }
}

// How far a kernel's teams can extend. A smaller extent gives shorter code.
enum class Extent { block_alone, block, any };  // block_alone: no teams side by side

// A thread's view of its team, which sums up to `Capacity` values of T at a time. Every thread of
// a block must make the same calls, including those whose team has no statistic.
template <class T, int Capacity, Extent Reach = Extent::any>
class Team {
  using Entry = Pack<T, Capacity>;
  static constexpr bool in_one_block = Reach != Extent::any, alone = Reach == Extent::block_alone;

 public:
  // A team takes the start of the block's shared memory: two mbarriers and two buffers.
  PYNORM_INLINE static unsigned shared_bytes(const Teams& teams) {
    return 2 * (sizeof(Mbarrier) + teams.buffer_entries * sizeof(Entry));
  }

  static Grid grid(const Teams& teams, size_t other_bytes_per_thread = 0) {
    return {teams.batches * teams.parts.value(), teams.threads, teams.cluster,
            shared_bytes(teams) + teams.threads * other_bytes_per_thread};
  }

  __device__ __forceinline__ Team(const Teams& teams, unsigned block) : teams_(teams) {
    const auto in_grid = in_one_block ? Division<unsigned>{block, 0} : teams.parts.divide(block);
    const auto in_block = teams.span.divide(threadIdx.x);
    batch = in_grid.quotient, part = in_grid.remainder;
    span = in_block.quotient, in_span_ = in_block.remainder;
    if (in_cluster()) init_mbarriers(mbarrier(0), mbarrier(1));
  }

  // The apply step runs the blocks in reverse, to start on the data that the reduce step left in
  // the L2 cache.
  __device__ __forceinline__ explicit Team(const Teams& teams, Step step = Step::whole)
      : Team(teams, step == Step::apply ? gridDim.x - 1 - blockIdx.x : blockIdx.x) {}

  Team(const Team&) = delete;
  __device__ __forceinline__ ~Team() {
    if (in_cluster()) leave_cluster();
  }

  __device__ __forceinline__ char* other_shared_memory() const {
    return shared_memory() + shared_bytes(teams_);
  }

  __device__ __forceinline__ int64_t index() const {
    return int64_t{batch} * static_cast<unsigned>(teams_.per_block) +
           (span * side_by_side() + side());
  }
  __device__ __forceinline__ unsigned side() const { return in_span_ & (side_by_side() - 1); }
  __device__ __forceinline__ unsigned member() const {
    return alone ? in_span_ : in_span_ >> teams_.side_by_side_log2;
  }
  __device__ __forceinline__ auto lane() const {
    if constexpr (in_one_block) {
      return member();
    } else {
      return int64_t{part} * teams_.members + member();
    }
  }

  // Gives every member the same totals: by shuffles within a warp, then through shared memory.
  template <int N>
  __device__ __forceinline__ void sum(T (&values)[N]) {
    static_assert(N <= Capacity);
    warp_sum(values, teams_.steps_in_warp);
    if (!teams_.buffer_entries) return;
    // Successive sums alternate between two buffers, so one barrier per sum also protects the
    // readers of the previous sum.
    Entry* const buffer = reinterpret_cast<Entry*>(mbarrier(2)) + sums_ % 2 * teams_.buffer_entries;
    sum_warps(values, buffer + span * teams_.span_entries);
    if (in_cluster()) sum_blocks(values, buffer + teams_.span_entries + side());
    ++sums_;
  }

  template <int S, int N>
  __device__ __forceinline__ void sum(T (&values)[S][N]) {
    auto flat = bits_as<Pack<T, S * N>>(values);
    sum(flat.values);
    memcpy(values, &flat, sizeof values);
  }

  unsigned batch, part, span;

 private:
  __device__ __forceinline__ unsigned side_by_side() const {
    return alone ? 1 : teams_.side_by_side;
  }
  __device__ __forceinline__ bool in_cluster() const { return !in_one_block && teams_.cluster > 1; }
  __device__ __forceinline__ static Mbarrier* mbarrier(unsigned which) {
    return reinterpret_cast<Mbarrier*>(shared_memory()) + which;
  }

  // Each warp leaves an entry per team, and then adds up all of its span's.
  template <int N>
  __device__ __forceinline__ void sum_warps(T (&values)[N], Entry* entries) const {
    if (in_span_ % warp_size == side()) {
      Entry& entry = entries[in_span_ / warp_size * side_by_side() + side()];
#pragma unroll
      for (int n = 0; n < N; ++n) entry.values[n] = values[n];
    }
    __syncthreads();
    const int first = in_span_ & (teams_.readers - 1);
    add_up(entries, first, teams_.span_entries, alone ? 0 : teams_.readers, values);
    warp_sum(values, teams_.readers - side_by_side());
  }

  // Each block sends its totals to every block of the cluster, itself included. Two buffers
  // suffice: a block cannot get two sums ahead of another, since it needs the other's totals for
  // the sum between.
  template <int N>
  __device__ __forceinline__ void sum_blocks(T (&values)[N], Entry* entries) const {
    constexpr int count = N * sizeof(T) / sizeof(uint32_t);
    uint32_t words[count];
    memcpy(words, values, sizeof words);
    auto* const mine = reinterpret_cast<uint32_t*>(entries + part * side_by_side());
#pragma unroll 1
    for (int block = member(); block < teams_.cluster; block += teams_.members) {
#pragma unroll
      for (int i = 0; i < count; ++i) send_word(words[i], block, mine + i, mbarrier(sums_ % 2));
    }
    wait_for_words(mbarrier(sums_ % 2), teams_.cluster * side_by_side() * count, sums_ / 2);
    add_up(entries, 0, teams_.cluster * side_by_side(), side_by_side(), values);
  }

  // A step of zero takes one entry at most.
  template <int N>
  __device__ __forceinline__ static void add_up(const Entry* entries, int first, int end, int step,
                                                T (&values)[N]) {
#pragma unroll
    for (int n = 0; n < N; ++n) values[n] = first < end ? entries[first].values[n] : 0;
#pragma unroll 1
    for (int i = first + step; step && i < end; i += step) {
#pragma unroll
      for (int n = 0; n < N; ++n) values[n] += entries[i].values[n];
    }
  }

  const Teams& teams_;
  unsigned in_span_, sums_ = 0;
};

}  // namespace pynorm::cuda
