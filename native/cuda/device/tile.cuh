// A tile is the part of an array that one thread keeps on chip between its passes over it. Small
// ones are in registers and larger ones in shared memory, and a kernel is the same for both.
//
// each(visit) calls visit(round, count) for the thread's packs. If they are unaligned, all lanes of
// a warp go through the same rounds, as a store needs, and `count` may be zero.
#pragma once

#include "access.cuh"

namespace pynorm::cuda {

template <class A, int Packs>
class RegisterTile {
 public:
  using Access = A;
  using Held = typename A::Held;
  static constexpr bool in_registers = true;

  static constexpr size_t bytes_per_round(DType) { return 0; }

  __device__ __forceinline__ RegisterTile(const Share& share, int /*rounds*/, char*& /*shared*/)
      : share(share) {}

  __device__ __forceinline__ void request(const Line<A>& line) { line.load(share, 0, packs_); }
  __device__ __forceinline__ void await() const {}

  __device__ __forceinline__ Held operator[](int round) const { return packs_[round]; }
  __device__ __forceinline__ void set(int round, const Held& pack) { packs_[round] = pack; }

  template <class Visit>
  __device__ __forceinline__ void each(Visit visit) {
#pragma unroll
    for (int round = 0; round < Packs; ++round) {
      if (A::unaligned ? !__any_sync(all_lanes, round < share.packs) : round >= share.packs) break;
      visit(round, share.count<A>(round));
    }
#pragma unroll
    for (int round = 0; round < Packs; ++round) packs_[round].keep_packed();
  }

  // Calls visit(round, count, pack) with the same share of another array.
  template <class Visit>
  __device__ __forceinline__ void each_with(const Line<A>& line, Visit visit) {
    Held others[Packs];
    line.load(share, 0, others);
    each([&](int round, int count) { visit(round, count, others[round]); });
  }

  const Share share;

 private:
  Held packs_[Packs];
};

// Each thread has slots that no other reads, so there is no barrier.
template <class A>
class SharedTile {
 public:
  using Access = A;
  using Held = typename A::Held;
  static constexpr bool in_registers = false;

  // The shared memory that a thread needs per round, for an array of this dtype.
  static constexpr size_t bytes_per_round(DType) { return sizeof(Held); }

  // Takes its memory from `shared`. All threads of a block have the same `rounds`.
  __device__ __forceinline__ SharedTile(const Share& share, int rounds, char*& shared,
                                        DType /*room*/ = DType::float32)
      : share(share), rounds_(rounds), slots_(reinterpret_cast<Held*>(shared) + threadIdx.x) {
    shared += rounds * blockDim.x * sizeof(Held);
  }

  __device__ __forceinline__ void request(const Line<A>& line) {
    if constexpr (A::aligned) {
      each([&](int round, int) { start_copy(slot(round), line.address(round)); });
    } else {
      each_with(line, [&](int round, int, const Held& pack) { set(round, pack); });
    }
  }
  __device__ __forceinline__ void await() const {
    if constexpr (A::aligned) wait_for_copies();
  }

  __device__ __forceinline__ Held operator[](int round) const {
    return load_whole<Held>(slot(round));
  }
  __device__ __forceinline__ void set(int round, const Held& pack) { *slot(round) = pack; }

  // The same slots, viewed in the dtype that a stage writes back into them.
  __device__ __forceinline__ SharedTile holding(DType) const { return *this; }

  // With `Together`, whole warps go through every round whatever the alignment.
  template <bool Together = A::unaligned, class Visit>
  __device__ __forceinline__ void each(Visit visit) const {
#pragma unroll 1
    for (int round = 0; round < (Together ? rounds_ : share.packs); ++round) {
      visit(round, Together ? share.count<A>(round) : A::width);
    }
  }

  template <class Visit>
  __device__ __forceinline__ void each_with(const Line<A>& line, Visit visit) const {
    constexpr int in_flight = A::width == 1 && !A::fused ? 8 : A::unaligned ? 2 : 4;
    // Unaligned loads take twice the registers, so the later rounds are prefetched into L2 instead.
    if constexpr (A::unaligned) {
#pragma unroll 1
      for (int round = in_flight; round < share.packs; ++round) prefetch_to_l2(line.address(round));
    }
    const int end = A::unaligned ? rounds_ : share.packs;
#pragma unroll 1
    for (int first = 0; first < end; first += in_flight) {
      Held packs[in_flight];
      line.load(share, first, packs);
#pragma unroll
      for (int n = 0; n < in_flight; ++n) {
        if (first + n < end) visit(first + n, share.count<A>(first + n), packs[n]);
      }
    }
  }

  Share share;

 private:
  __device__ __forceinline__ Held* slot(int round) const { return slots_ + round * blockDim.x; }

  int rounds_;
  Held* slots_;
};

// Sums N terms for each of S statistics over a tile, where slot i belongs to statistic i % S.
// terms_of(round) gives a function add(slot, sums), which adds that slot's terms to sums[0] and on.
template <int N, int S, class Tile, class Real, class TermsOf>
__device__ __forceinline__ void sum_tile(Tile& tile, Real (&totals)[S][N], TermsOf terms_of) {
  using A = typename Tile::Access;
  // Each pack is summed separately first, which keeps the chains of additions short.
  constexpr bool by_pack = S < A::width;
  tile.each([&](int round, int count) {
    const auto add = terms_of(round);
    Real sums[N] = {};
#pragma unroll
    for (int i = 0; i < A::width; ++i) {
      if (holds<A>(i, count)) add(i, by_pack ? sums : totals[i % S]);
    }
    if constexpr (by_pack) {
#pragma unroll
      for (int n = 0; n < N; ++n) totals[0][n] += sums[n];
    }
  });
}

}  // namespace pynorm::cuda
