// A tile is the part of an array that one thread holds in registers. Every kernel reads and writes
// full-size arrays through one, so a new dtype or alignment is a new Access, not a new kernel.
#pragma once

#include <algorithm>

#include "integers.cuh"
#include "pack.cuh"

namespace pynorm::cuda {

// In place of a stored type: each array's dtype is looked up at run time.
template <class Real>
struct AnyDType {};

template <class Stored>
constexpr bool is_any_dtype = false;
template <class Real>
constexpr bool is_any_dtype<AnyDType<Real>> = true;

template <class Stored>
using RealFor = std::conditional_t<std::is_same_v<Stored, AnyDType<double>>, double, float>;

// The values of a stored type that fill a pack.
template <class Stored>
constexpr int pack_width =
    pack_bytes / (is_any_dtype<Stored> ? sizeof(RealFor<Stored>) : sizeof(Stored));

// Calls function(Tag<Stored>{}) for full-size arrays that all have `dtype`.
template <class Function>
void with_stored_type(DType dtype, Function function) {
  switch (dtype) {
    case DType::float32:
      return function(Tag<float>{});
    case DType::float16:
      return function(Tag<__half>{});
    case DType::bfloat16:
      return function(Tag<__nv_bfloat16>{});
    case DType::float64:
      return function(Tag<AnyDType<double>>{});
  }
}

inline bool is_pack_aligned(const void* data) {
  return reinterpret_cast<uintptr_t>(data) % pack_bytes == 0;
}

// Kernels work on a tile this many slots at a time.
constexpr int run_size = 8;

// How a kernel touches memory: tiles of `Size` slots, in packs of `Width` adjacent values.
// Alignment chooses the instructions that move a pack, never which thread gets which value.
template <class Stored_, int Width, int Size, bool Aligned = true>
struct Access {
  using Stored = Stored_;
  using Real = RealFor<Stored>;
  using Run = Access<Stored, Width, run_size, Aligned>;
  static constexpr int width = Width, size = Size;
  static constexpr bool aligned = Aligned;
};

// The slots that fit in 32 registers: as Real, or as packs in the form they were stored in. Large
// tiles spread a thread's fixed costs, which would otherwise outlast the memory traffic.
template <class Stored>
constexpr int widened_tile = 128 / sizeof(RealFor<Stored>);
template <class Stored>
constexpr int stored_tile = 128 / pack_bytes * pack_width<Stored>;

template <class Stored>
using Singly = Access<Stored, 1, widened_tile<Stored>>;

// Where a tile's positions lie in one array: position p is element offset + p * stride.
struct Line {
  Vector array;
  int64_t offset = 0, stride = 1;
};

// A tile as it was stored, so that loads can be in flight while the thread does other work.
template <class A>
struct Fetched {
  using Held =
      std::conditional_t<is_any_dtype<typename A::Stored>, typename A::Real, typename A::Stored>;
  Pack<Held, A::width> packs[A::size / A::width];

  __device__ __forceinline__ typename A::Real operator[](int slot) const {
    return packs[slot / A::width][slot % A::width];
  }

  template <class T>
  __device__ __forceinline__ void set(int slot, const Pack<T, A::width>& pack) {
    if constexpr (std::is_same_v<T, Held>) {
      packs[slot / A::width] = pack;
    } else {
      packs[slot].values[0] = static_cast<Held>(pack[0]);
    }
  }

  __device__ __forceinline__ Fetched<typename A::Run> run(int start) const {
    Fetched<typename A::Run> part;
#pragma unroll
    for (int i = 0; i < run_size; i += A::width) part.set(i, packs[(start + i) / A::width]);
    return part;
  }

  __device__ __forceinline__ void set_run(int start, const Fetched<typename A::Run>& part) {
#pragma unroll
    for (int i = 0; i < run_size; i += A::width) set(start + i, part.packs[i / A::width]);
  }
};

// Pack k starts at position first + k * step. Only the first `count` slots exist, and the others
// are never read or written. All loops unroll, which keeps slots in registers.
template <class A>
struct Tile {
  using Real = typename A::Real;
  using Values = Real[A::size];
  using Run = Tile<typename A::Run>;

  int64_t first, step;
  int count;

  __device__ __forceinline__ bool holds(int slot) const { return slot - slot % A::width < count; }

  // Calls visit(run, its first slot) for each run that is not empty.
  template <class Visit>
  __device__ __forceinline__ void each_run(Visit visit) const {
#pragma unroll
    for (int start = 0; start < A::size; start += run_size) {
      if (start >= count) break;
      visit(Run{first + start / A::width * step, step, count - start}, start);
    }
  }

  // Missing slots are zero.
  __device__ __forceinline__ Fetched<A> fetch(const Line& line) const {
    Fetched<A> fetched{};
    each_stored_pack(line, [&](int slot, auto* address) { fetched.set(slot, load(address)); });
    return fetched;
  }

  __device__ __forceinline__ void add(const Line& line, Values& values) const {
    const Fetched<A> fetched = fetch(line);
#pragma unroll
    for (int i = 0; i < A::size; ++i) values[i] += fetched[i];
  }

  // Returns what was stored.
  __device__ __forceinline__ Fetched<A> store(const Line& line, const Values& values) const {
    Fetched<A> stored{};
    each_stored_pack(line, [&](int slot, auto* address) {
      const auto pack =
          Pack<std::remove_pointer_t<decltype(address)>, A::width>::from(values + slot);
      store_pack<A::aligned>(address, pack);
      stored.set(slot, pack);
    });
    return stored;
  }

  // Calls use(slot, value) with a parameter of any dtype that has one value per position.
  template <class Use>
  __device__ __forceinline__ void each_parameter(Vector parameter, Use use) const {
    with_dtype(parameter.dtype, [&](auto tag) {
      each_pack(tag, {parameter}, [&](int slot, auto* address) {
        const auto pack = load(address);
#pragma unroll
        for (int i = 0; i < A::width; ++i) use(slot + i, static_cast<Real>(pack[i]));
      });
    });
  }

 private:
  template <class T>
  __device__ __forceinline__ static Pack<T, A::width> load(const T* address) {
    return load_pack<A::width, A::aligned>(address);
  }

  // Calls visit(first slot, address) for each pack.
  template <class T, class Visit>
  __device__ __forceinline__ void each_pack(Tag<T>, const Line& line, Visit visit) const {
    const int64_t stride = A::width > 1 ? 1 : line.stride;
    const int slots = opaque(count);
    T* address = static_cast<T*>(line.array.data) + line.offset + first * stride;
#pragma unroll
    for (int slot = 0; slot < A::size; slot += A::width) {
      address = opaque(address);
      if (slot < slots) visit(slot, address);
      address += step * stride;
    }
  }

  template <class Visit>
  __device__ __forceinline__ void each_stored_pack(const Line& line, Visit visit) const {
    if constexpr (is_any_dtype<typename A::Stored>) {
      with_dtype(line.array.dtype, [&](auto tag) { each_pack(tag, line, visit); });
    } else {
      each_pack(Tag<typename A::Stored>{}, line, visit);
    }
  }
};

// Deals the packs of a line to `lanes` threads in turn.
struct Deal {
  Deal(int64_t packs, int64_t lanes)
      : lanes(lanes), extra_lanes(packs % lanes), rounds(static_cast<int>(packs / lanes)) {}

  template <class A>
  __device__ __forceinline__ Tile<A> tile(int64_t lane, bool active) const {
    const int packs = active ? rounds + (lane < extra_lanes) : 0;
    return {lane * A::width, lanes * A::width, packs * A::width};
  }

  int64_t lanes, extra_lanes;
  int rounds;
};

// The fewest lanes that hold a contiguous line, and touch whole 32-byte sectors where it is long
// enough for that.
template <class A>
int64_t lanes_for_line(int64_t length) {
  constexpr int64_t per_sector = 2 * pack_width<typename A::Stored> / A::width;
  return std::max(ceil_div(length, A::size), std::min(per_sector, ceil_div(length, run_size)));
}

}  // namespace pynorm::cuda
