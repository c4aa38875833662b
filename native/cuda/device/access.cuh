// How a thread accesses a full-size array. Every kernel reads and writes through a Line, so a new
// dtype or alignment is a new Access, not a new kernel.
#pragma once

#include <algorithm>
#include <stdexcept>

#include "unaligned.cuh"

namespace pynorm::cuda {

// Whole packs at multiples of 16 bytes.
template <class T>
struct Aligned {
  using Real = float;
  using Held = Pack<T, pack_bytes / sizeof(T)>;
  using Stored = T;
  static constexpr int width = pack_bytes / sizeof(T);
  static constexpr bool aligned = true, unaligned = false, fused = false;
};

// Packs anywhere, of which a line's last may be short. Alignment chooses the instructions that move
// a pack, never which thread gets which value, so it changes no bit of a result.
template <class T>
struct Unaligned : Aligned<T> {
  static constexpr bool aligned = false, unaligned = true;
};

// Packs of one value, with each array's dtype looked up at run time.
template <class Real_>
struct OneByOne {
  using Real = Real_;
  using Held = Pack<Real, 1>;
  using Stored = Real;
  static constexpr int width = 1;
  static constexpr bool aligned = false, unaligned = false, fused = false;
};

enum class Packing { aligned, unaligned, one_by_one };

// Calls function(Tag<Access>{}) for full-size arrays of `dtype`.
template <class Function>
void with_access(DType dtype, Packing packing, Function function) {
  const auto narrow = [&](auto stored) {
    using T = typename decltype(stored)::type;
    switch (packing) {
      case Packing::aligned:
        return function(Tag<Aligned<T>>{});
      case Packing::unaligned:
        return function(Tag<Unaligned<T>>{});
      case Packing::one_by_one:
        return function(Tag<OneByOne<float>>{});
    }
  };
  switch (dtype) {
    case DType::float32:
      return narrow(Tag<float>{});
    case DType::float16:
      return narrow(Tag<__half>{});
    case DType::bfloat16:
      return narrow(Tag<__nv_bfloat16>{});
    case DType::float64:
      return function(Tag<OneByOne<double>>{});
    default:
      throw std::invalid_argument("x must have a float dtype");
  }
}

// The packs that one thread takes, in rounds 0 to packs - 1. They hold `usual` values each, except
// that the last holds `last`.
struct Share {
  int packs, usual, last;

  template <class A>
  __device__ __forceinline__ int count(int round) const {
    if (round >= packs) return 0;
    return !A::unaligned ? A::width : round == packs - 1 ? last : usual;
  }

  template <class A>
  __device__ __forceinline__ int values() const {
    return !A::unaligned || packs == 0 ? packs * A::width : (packs - 1) * usual + last;
  }
};

// Whether a slot of a pack that exists holds a value.
template <class A>
__device__ __forceinline__ bool holds(int slot, int count) {
  return !A::unaligned || slot < count;
}

// Distributes a run of values over `lanes` threads. In each round, every thread takes one pack.
struct Rounds {
  Rounds(int64_t length, int width, int64_t lanes)
      : lanes(lanes),
        last_lane((ceil_div(length, width) - 1) % lanes),
        count(static_cast<int>(ceil_div(ceil_div(length, width), lanes))),
        width(width),
        last_values(static_cast<int>((length - 1) % width + 1)) {}

  template <class Lane>
  __device__ __forceinline__ Share share(Lane lane, bool active) const {
    const auto last = static_cast<Lane>(last_lane);
    return {active ? count - (lane > last) : 0, width, lane == last ? last_values : width};
  }

  int64_t lanes, last_lane;
  int count, width, last_values;
};

// The fewest lanes that cover a run of packs in `rounds`. If the run is long enough, they read at
// least 64 bytes together, since narrower reads waste a third of the bandwidth.
template <class A>
int64_t lanes_for(int64_t length, int rounds) {
  const int64_t packs = ceil_div(length, A::width);
  constexpr int64_t least = 64 / std::min<size_t>(sizeof(typename A::Held), pack_bytes);
  constexpr int fewest_rounds = A::width == 1 ? 4 : 2;
  return std::max(ceil_div(packs, rounds), std::min(least, ceil_div(packs, fewest_rounds)));
}

// Where a thread's packs lie in one array.
template <class A>
class Line {
 public:
  using Real = typename A::Real;
  using Held = typename A::Held;

  // In elements: the first pack's offset, the step between rounds, and the end of the whole array.
  __device__ __forceinline__ Line(Vector array, int64_t first, int64_t step, int64_t end)
      : dtype_(array.dtype) {
    const int64_t size = A::width == 1 ? size_of_float(dtype_) : sizeof(typename A::Stored);
    first_ = computed_once(static_cast<char*>(array.data) + first * size);
    end_ = static_cast<char*>(array.data) + end * size;
    step_ = step * size;
  }

  __device__ __forceinline__ char* address(int round) const { return first_ + round * step_; }

  __device__ __forceinline__ void advance(int64_t bytes) { first_ += bytes; }
  __device__ __forceinline__ void skip_rounds(int rounds) { first_ = address(rounds); }

  // Loads the packs of N rounds from `first` on, all in flight together. Missing ones are zero.
  template <int N>
  __device__ __forceinline__ void load(const Share& share, int first, Held (&packs)[N]) const {
    const auto each = [&](auto visit) {
      const char* at = address(first);
#pragma unroll
      for (int n = 0; n < N; ++n, at += step_) {
        if (n < share.packs - first) visit(n, at);
      }
    };
#pragma unroll
    for (int n = 0; n < N; ++n) packs[n] = {};
    if constexpr (A::aligned) {
      each([&](int n, const char* at) { packs[n] = load_whole<Held>(at); });
    } else if constexpr (A::unaligned) {
      UnalignedLoad<typename A::Stored> loads[N];
      each([&](int n, const char* at) { loads[n].start(at, end_); });
      each([&](int n, const char* at) {
        packs[n] = loads[n].finish(at, end_, share.count<A>(first + n));
      });
    } else {
      with_dtype(dtype_, [&](auto tag) {
        using One = Pack<typename decltype(tag)::type, 1>;
        One values[N] = {};
        each([&](int n, const char* at) { values[n] = load_whole<One>(at); });
#pragma unroll
        for (int n = 0; n < N; ++n) packs[n] = {{static_cast<Real>(values[n][0])}};
      });
    }
  }

  __device__ __forceinline__ Held operator[](int round) const {
    Held pack[1];
    load({round + 1, A::width, A::width}, round, pack);
    return pack[0];
  }

  __device__ __forceinline__ void add_to(const Share& share, int round,
                                         Real (&values)[A::width]) const {
    Held pack[1];
    load(share, round, pack);
#pragma unroll
    for (int i = 0; i < A::width; ++i) values[i] += pack[0][i];
  }

  // Returns the values as they were rounded. If unaligned, all lanes of a warp call it together,
  // and `count` may be zero.
  __device__ __forceinline__ Held store(int round, int count,
                                        const Real (&values)[A::width]) const {
    Held pack = Held::from(values);
    if constexpr (A::aligned) {
      store_global(reinterpret_cast<uint4*>(address(round)), bits_as<uint4>(pack));
    } else if constexpr (A::unaligned) {
      store_unaligned(address(round), count, pack);
    } else {
      with_dtype(dtype_, [&](auto tag) {
        using One = Pack<typename decltype(tag)::type, 1>;
        const One rounded = One::from(values);
        *reinterpret_cast<One*>(address(round)) = rounded;
        pack = {{static_cast<Real>(rounded[0])}};
      });
    }
    return pack;
  }

 private:
  char* first_;
  const char* end_;
  int64_t step_;
  DType dtype_;
};

// Stores a gradient. If it `accumulates`, the array's old values are added first.
template <class A>
__device__ __forceinline__ void store_or_add(const Line<A>& line, bool accumulates,
                                             const Share& share, int round, int count,
                                             typename A::Real (&values)[A::width]) {
  if (accumulates) line.add_to(share, round, values);
  line.store(round, count, values);
}

}  // namespace pynorm::cuda
