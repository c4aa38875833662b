// How teams of threads share a walk, and how they read and write its arrays in packs.
#pragma once

#include <algorithm>

#include "cuda/device/integers.cuh"
#include "cuda/device/pack.cuh"
#include "cuda/runtime/queue.h"
#include "general_problem.h"

namespace pynorm::cuda::general {

constexpr int block_threads = 256;
constexpr int pack_values = 4;  // neighbours in a row, whatever their dtype

using Values = Pack<double, pack_values>;

// Dimensions, with their Divisors precomputed.
class Indexer {
 public:
  Indexer() = default;
  explicit Indexer(const Dimensions& list) : size_(list.size) {
    for (int i = 0; i < size_; ++i) {
      lengths_[i] = Divisor(std::max<int64_t>(list.at[i].length, 1)), steps_[i] = list.at[i].steps;
    }
  }

  __device__ __forceinline__ void advance(Offsets& offsets, int64_t place) const {
#pragma unroll 1
    for (int i = size_ - 1; i > 0; --i) {
      const auto [outer, inner] = lengths_[i].divide(place);
      offsets.advance(steps_[i], inner), place = outer;
    }
    offsets.advance(steps_[0], place);
  }

 private:
  int size_;
  Divisor lengths_[Dimensions::kMost];
  Offsets steps_[Dimensions::kMost];
};

// Offsets that a kernel has checked. Bad ones are replaced, so that no array is overrun.
struct CheckedSegments {
  int64_t* offsets = nullptr;
  double* poison = nullptr;  // multiplies every result: 1, or NaN for bad offsets
};

// The threads of a block that share a part, a cell or a statistic. There are 2^shift of them.
struct Team {
  __device__ __forceinline__ explicit Team(int shift)
      : shift(shift), index(thread_in_grid() >> shift), member(threadIdx.x & ((1 << shift) - 1)) {}

  static Grid grid(int64_t teams, int shift) {
    const int threads = std::min<int64_t>(round_up(teams << shift, warp_size), block_threads);
    return {ceil_div(teams << shift, threads), threads, 1, threads * sizeof(Moments)};
  }

  // Merges the values of members whose numbers differ by multiples of `nearest`, into the first of
  // them. All threads of the block call this.
  template <class Merge>
  __device__ __forceinline__ Moments merged(Moments mine, int nearest, Merge merge) const {
    if ((1 << shift) <= nearest) return mine;
    Moments* const all = reinterpret_cast<Moments*>(shared_memory()) + threadIdx.x;
#pragma unroll 1
    for (int distance = (1 << shift) / 2; distance >= nearest; distance /= 2) {
      if (member >= distance && member < 2 * distance) *all = mine;
      __syncthreads();
      if (member < distance) mine = merge(mine, all[distance]);
    }
    __syncthreads();
    return mine;
  }

  int shift;
  int64_t index;
  int member;
};

// A team takes a part: a slab of one set's rows, and a strip of their columns. If `across`, each
// thread has one pack of the strip.
class Plan {
 public:
  Plan(const GeneralProblem& problem, CheckedSegments segments)
      : segments(segments),
        across(problem.walk->across),
        width(problem.walk->columns.length),
        sets_(problem.walk->sets),
        rows_(problem.walk->rows),
        column_steps_(problem.walk->columns.steps),
        set_count_(problem.walk->sets.count()),
        row_count_(problem.walk->rows.count()) {
    constexpr int most_packs = 16, least_packs = 4;  // per thread
    const int64_t packs = ceil_div(width, pack_values);
    // A segment may be far longer than the mean length, so plan for at least 16 rows.
    const int64_t rows =
        segments.offsets ? std::max<int64_t>(row_count_ / set_count_, 16) : row_count_;
    const int64_t down = next_power_of_two(ceil_div(rows, least_packs));
    const int64_t beside = across ? block_threads / down : next_power_of_two(packs / least_packs);
    lanes =
        std::min(next_power_of_two(packs), std::clamp<int64_t>(beside, warp_size, block_threads));
    const int64_t row_lanes = std::min<int64_t>(down, block_threads / lanes);
    const int64_t rounds = across ? 1 : std::min<int64_t>(ceil_div(packs, lanes), most_packs);
    lane_shift_ = ceil_log2(lanes), shift = ceil_log2(lanes * row_lanes);
    strip_ = rounds * lanes * pack_values;
    strips_ = Divisor(ceil_div(width, strip_));
    slab_shift_ = ceil_log2(row_lanes * (most_packs / next_power_of_two(rounds)));
    slabs_per_set_ = Divisor(std::max<int64_t>(ceil_div(row_count_, int64_t{1} << slab_shift_), 1));
    slabs_ = segments.offsets ? (row_count_ >> slab_shift_) + set_count_
                              : set_count_ * slabs_per_set_.value();
  }

  Grid grid() const { return Team::grid(slabs_ * strips_.value(), shift); }
  // A reduction leaves a partial result for each part or, if `across`, for each column of each
  // slab.
  int64_t partial_count() const { return slabs_ * (across ? width : strips_.value()); }

  struct Part {
    int64_t slab, set, top, bottom, left, right;
  };

  __device__ __forceinline__ Part part_of(const Team& team) const {
    const auto [slab, strip] = strips_.divide(team.index);
    Part part{slab, 0, 0, 0, strip * strip_, min((strip + 1) * strip_, width)};
    if (slab >= slabs_) return part.right = 0, part;
    if (segments.offsets) {
      for (int64_t end = set_count_; end - part.set > 1;) {
        const int64_t middle = (part.set + end) / 2;
        if (first_slab(middle) <= slab)
          part.set = middle;
        else
          end = middle;
      }
      part.top = segments.offsets[part.set], part.bottom = segments.offsets[part.set + 1];
    } else {
      part.set = slabs_per_set_.divide(slab).quotient, part.bottom = row_count_;
    }
    part.top += (slab - first_slab(part.set)) << slab_shift_;
    part.bottom = min(part.bottom, part.top + (int64_t{1} << slab_shift_));
    return part;
  }

  __device__ __forceinline__ int64_t first_column(const Team& team, const Part& part) const {
    return part.left + (team.member & (lanes - 1)) * pack_values;
  }

  // Calls visit(offsets, count) for each of this thread's packs, which has `count` values.
  template <class Visit>
  __device__ __forceinline__ void each_pack(const Team& team, const Part& part, Visit visit) const {
    Offsets of_set{};
    sets_.advance(of_set, part.set);
#pragma unroll 1
    for (int64_t row = part.top + (team.member >> lane_shift_); row < part.bottom;
         row += 1 << (shift - lane_shift_)) {
#pragma unroll 1
      for (int64_t column = first_column(team, part); column < part.right;
           column += lanes * pack_values) {
        Offsets offsets = of_set;
        rows_.advance(offsets, row), offsets.advance(column_steps_, column);
        visit(offsets, static_cast<int>(min(part.right - column, int64_t{pack_values})));
      }
    }
  }

  __device__ __forceinline__ int64_t step(Slot slot) const { return column_steps_[slot]; }
  __device__ __forceinline__ double poison() const {
    return segments.poison ? *segments.poison : 1;
  }

  // Where the partial results of a cell lie.
  struct Partials {
    int64_t first, count, stride;
  };
  __device__ __forceinline__ Partials partials_of(int64_t cell) const {
    const int64_t each = slabs_per_set_.value() * strips_.value();
    if (!across) return {cell * each, each, 1};
    const int64_t set = wide_quotient(cell, width), first = first_slab(set);
    return {first * width + cell - set * width, first_slab(set + 1) - first, width};
  }
  int64_t usual_partials() const {
    return segments.offsets ? std::max<int64_t>(slabs_ / set_count_, warp_size)
                            : slabs_per_set_.value() * (across ? 1 : strips_.value());
  }

  CheckedSegments segments;
  bool across;
  int64_t width;
  int lanes, shift;  // a team's threads along a row, and the log2 of all its threads

 private:
  // Each segment is given up to one slab more than it needs, so its first slab follows from its
  // offset with no prefix sum.
  __device__ __forceinline__ int64_t first_slab(int64_t set) const {
    return segments.offsets ? (segments.offsets[set] >> slab_shift_) + set
                            : set * slabs_per_set_.value();
  }

  Indexer sets_, rows_;
  Offsets column_steps_;
  int64_t set_count_, row_count_, slabs_, strip_;
  Divisor strips_, slabs_per_set_;
  int lane_shift_, slab_shift_;
};

template <class Whole>
__device__ __forceinline__ bool is_whole(const void* address, int count) {
  return count == pack_values && reinterpret_cast<uintptr_t>(address) % alignof(Whole) == 0;
}

// The values past `count` are zero.
__device__ __forceinline__ Values load_values(Vector array, int64_t index, int count) {
  Values values{};
  with_dtype(array.dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    using Whole = Pack<T, pack_values, false>;
    const T* const from = static_cast<const T*>(array.data) + index;
    Whole pack = pack_of_all<Whole>(0.0f);
    if (is_whole<Whole>(from, count)) {
      pack = load_whole<Whole>(from);
    } else {
#pragma unroll
      for (int i = 0; i < pack_values; ++i) {
        if (i < count) pack.values[i] = from[i];
      }
    }
#pragma unroll
    for (int i = 0; i < pack_values; ++i) values.values[i] = pack[i];
  });
  return values;
}

template <class Whole>
__device__ __forceinline__ void store_pack(void* to, const Whole& pack) {
  if constexpr (sizeof pack < pack_bytes) {
    *static_cast<uint64_t*>(to) = bits_as<uint64_t>(pack);
  } else {
    struct Words {
      uint4 at[sizeof(Whole) / pack_bytes];
    };
    const Words words = bits_as<Words>(pack);
#pragma unroll
    for (size_t i = 0; i < sizeof pack / pack_bytes; ++i) {
      store_global(static_cast<uint4*>(to) + i, words.at[i]);
    }
  }
}

__device__ __forceinline__ void store_values(Vector array, int64_t index, int count,
                                             const Values& values) {
  with_dtype(array.dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    using Whole = Pack<T, pack_values, false>;
    T* const to = static_cast<T*>(array.data) + index;
    Widened<T> narrowed[pack_values];
#pragma unroll
    for (int i = 0; i < pack_values; ++i) narrowed[i] = static_cast<Widened<T>>(values[i]);
    const Whole pack = Whole::from(narrowed);
    if (is_whole<Whole>(to, count)) return store_pack(to, pack);
#pragma unroll
    for (int i = 0; i < pack_values; ++i) {
      if (i < count) to[i] = pack.values[i];
    }
  });
}

// Returns a byte for each value, which is zero if the value is masked out or past `count`.
__device__ __forceinline__ uint32_t load_flags(const uint8_t* where, int64_t index, int64_t step,
                                               int count) {
  if (!where) return ~0u >> 8 * (pack_values - count);
  if (step && is_whole<uint32_t>(where + index, count)) {
    return *reinterpret_cast<const uint32_t*>(where + index);
  }
  uint32_t flags = 0;
#pragma unroll
  for (int i = 0; i < pack_values; ++i) {
    if (i < count) flags |= uint32_t{where[index + i * step]} << 8 * i;
  }
  return flags;
}

}  // namespace pynorm::cuda::general
