// Reading and writing one row of a general tile, in float64.
#pragma once

#include "cpu/general/general_tile.h"
#include "cpu/simd/flags.h"
#include "cpu/simd/math.h"
#include "read.h"

namespace pynorm::cpu::PYNORM_ISA {

// A formula takes a block of vectors, which shares the cost of its branches, or part of one vector.
constexpr Several<4> kBlock;
constexpr int kOne = kLanes<double>, kBlockValues = lane_count<double>(kBlock);
using Block = Bundle<Doubles, 4>;

template <class Body>
void for_each_block(int64_t begin, int64_t end, Body body) {
  for (; begin <= end - kBlockValues; begin += kBlockValues) body(begin, kBlock);
  for (; begin < end; begin += kOne) body(begin, static_cast<int>(smaller(kOne, end - begin)));
}

inline Block everywhere(double value, Several<4>) {
  return bundle_of(kBlock, [v = splat(value)](int) { return v; });
}
inline Doubles everywhere(double value, int) { return splat(value); }

inline Block widen(Bundle<Floats, 2> v) {
  return bundle_of(kBlock, [&](int k) {
    return to_doubles(k % 2 ? high_half(v.parts[k / 2]) : low_half(v.parts[k / 2]));
  });
}
inline Doubles widen(Floats v) { return to_doubles(low_half(v)); }

inline Bundle<Floats, 2> narrow(Block v) {
  return {{to_floats(v.parts[0], v.parts[1]), to_floats(v.parts[2], v.parts[3])}};
}
inline Floats narrow(Doubles v) { return to_floats(v, v); }

inline Several<2> as_floats(Several<4>) { return {}; }
inline int as_floats(int lanes) { return lanes; }

template <class Lanes>
auto read_doubles(const char* from, DType dtype, Lanes lanes) {
  if constexpr (vector_count(Lanes{}) > 1) {
    auto part = [=](int k) {
      return to_doubles(load<FewFloats>(from + k * sizeof(FewFloats), Full{}));
    };
    if (dtype == DType::float32) return bundle_of(lanes, part);
  }
  if (dtype == DType::float64) return load<Doubles>(from, lanes);
  return widen(load_floats(from, dtype, as_floats(lanes)));
}

template <class V, class Lanes>
void write_doubles(char* to, DType dtype, V v, Lanes lanes, bool streaming = false) {
  if (dtype == DType::float64) return store(to, v, lanes, streaming);
  store_floats(to, dtype, narrow(v), as_floats(lanes), streaming);
}

// Which values of a block, or of part of a vector, count. Calling it zeroes the others.
template <class AllFlags>
struct Filter {
  template <class V>
  V operator()(V v) const {
    return partwise([](Flags some, Doubles part) { return some.keep(part); }, flags, v);
  }
  template <class V>
  V counted(V count) const {
    return partwise([](Flags some, Doubles part) { return some.counted(part); }, flags, count);
  }

  AllFlags flags;
};

struct NoFilter {
  Block operator()(Block v) const { return v; }
  Block counted(Block count) const { return count + 1.0; }
};

// Without `is_adjoint` this gives the activation's value.
template <bool is_adjoint, class Real, class V>
V activated_in(const Pipeline& pipeline, V z, V dy) {
  const Pointwise<Math<Real>, kActivations> stages(pipeline);
  if constexpr (is_adjoint) {
    return stages.epilogue_adjoint(dy, [&] { return z; }, nullptr, nullptr);
  } else {
    return stages.epilogue(z, nullptr, nullptr);
  }
}

// Out of line, for the rare cases: float64, and the end of a row.
template <bool is_adjoint>
[[gnu::noinline, gnu::flatten]] Doubles activated_apart(Pipeline pipeline, bool is_wide, Doubles z,
                                                        Doubles dy) {
  if (is_wide) return activated_in<is_adjoint, double>(pipeline, z, dy);
  return widen(activated_in<is_adjoint, float>(pipeline, narrow(z), narrow(dy)));
}

// A value that is the same along a row is repeated into a block. Reading it then needs no branch,
// because the column index is ANDed with zero.
struct alignas(kCacheLine) Repeats {
  double mean[kBlockValues], rstd[kBlockValues], mean_g[kBlockValues], mean_gx[kBlockValues],
      weight[kBlockValues], bias[kBlockValues];
};

template <class T>
struct Constant {
  constexpr explicit Constant(T value) : values() {
    for (T& each : values) each = value;
  }
  alignas(kCacheLine) T values[kBlockValues];
};
inline constexpr Constant<double> kZeros(0), kOnes(1);
inline constexpr Constant<uint8_t> kFalse(0), kTrue(1);

// The plain and masked variants have no branches, and their arrays are float32. Only the masked one
// reads a mask. The fused variant takes any stages and dtypes.
enum class Variant { plain, masked, fused };

// One row of a tile. Its readers return functions of (column, lanes).
template <Variant variant>
struct GeneralRow {
  static constexpr bool kFused = variant == Variant::fused;

  static DType dtype(Vector array) { return kFused ? array.dtype : DType::float32; }
  bool has(Stages stages) const { return kFused && problem.has(stages); }

  int64_t offset(Slot slot) const {
    return tile.start[slot] + set * tile.sets.steps[slot] + row * tile.rows.steps[slot];
  }
  char* start(Slot slot, Vector array) const {
    return static_cast<char*>(array.data) + offset(slot) * size_of_float(dtype(array));
  }

  // Whether the mask has a single flag for the whole row, and that flag is false.
  bool is_left_out() const {
    return variant != Variant::plain && problem.where && !tile.columns.steps[Slot::where] &&
           !problem.where[offset(Slot::where)];
  }

  auto filter() const {
    const bool varies = variant != Variant::plain && tile.columns.steps[Slot::where];
    const uint8_t* flags = varies          ? problem.where + offset(Slot::where)
                           : is_left_out() ? kFalse.values
                                           : kTrue.values;
    return [flags, columns = -int64_t{varies}](int64_t i, auto lanes) {
      return filter_by(flags + (i & columns), lanes);
    };
  }

  auto values(Slot slot, Vector array) const {
    return [first = start(slot, array), type = dtype(array), ahead = tile.ahead[slot]](int64_t i,
                                                                                       auto lanes) {
      const int64_t size = size_of_float(type);
      prefetch_block(first + i * size, size, ahead, lanes);
      return read_doubles(first + i * size, type, lanes);
    };
  }

  auto coefficients(Slot slot, PerCell array, double* repeats,
                    const Constant<double>& absent) const {
    const bool varies = array.values && tile.columns.steps[slot];
    const double* first =
        array.values ? array.values + (offset(slot) - array.first_cell) : absent.values;
    if (array.values && !varies)
      store(repeats, everywhere(*first, kBlock), kBlock), first = repeats;
    return [first, columns = -int64_t{varies}](int64_t i, auto lanes) {
      return load<Doubles>(first + (i & columns), lanes);
    };
  }
  auto mean() const { return coefficients(Slot::cell, tile.mean, repeats.mean, kZeros); }
  auto rstd() const { return coefficients(Slot::cell, tile.rstd, repeats.rstd, kOnes); }

  auto weight() const {
    return [*this, weight = coefficients(Slot::weight, {problem.weight}, repeats.weight, kOnes)](
               int64_t i, auto lanes) {
      return has(Stages::weight_offset) ? weight(i, lanes) + problem.weight_offset
                                        : weight(i, lanes);
    };
  }

  auto standard() const {
    return [*this, x = values(Slot::x, problem.x), mean = mean(), rstd = rstd()](int64_t i,
                                                                                 auto lanes) {
      auto d = x(i, lanes) - mean(i, lanes);
      return has(Stages::from_output) ? d : d * rstd(i, lanes);
    };
  }

  // Returns a function of (x̂, column, lanes) that gives the activation's input.
  auto argument() const {
    return [*this, weight = weight(), skip = values(Slot::skip, problem.skip),
            bias = coefficients(Slot::bias, {problem.bias}, repeats.bias, kZeros)](
               auto standard, int64_t i, auto lanes) {
      auto z = affine<Math<double>>(standard, weight(i, lanes), bias(i, lanes));
      return has(Stages::skip) ? pynorm::add(z, skip(i, lanes)) : z;
    };
  }

  // Returns a function of (x̂, column, lanes) that gives dz.
  auto gradient(Vector dy) const {
    if constexpr (kFused) {
      return
          [*this, dy = values(Slot::dy, dy), z = argument()](auto standard, int64_t i, auto lanes) {
            return has(kActivations) ? activated<true>(z(standard, i, lanes), dy(i, lanes))
                                     : dy(i, lanes);
          };
    } else {
      return [dy = values(Slot::dy, dy)](auto, int64_t i, auto lanes) { return dy(i, lanes); };
    }
  }

  template <bool is_adjoint, class V>
  V activated(V z, V dy) const {
    const bool is_wide = problem.activates_in_float64();
    if constexpr (kPartsOf<V> > 0) {
      if (!is_wide)
        return widen(activated_in<is_adjoint, float>(problem.pipeline, narrow(z), narrow(dy)));
    }
    auto apart = [&](Doubles a, Doubles b) {
      return activated_apart<is_adjoint>(problem.pipeline, is_wide, a, b);
    };
    return partwise(apart, z, dy);
  }

  // `ahead` counts elements.
  template <class Lanes>
  static void prefetch_block(const char* address, int64_t size, int64_t ahead, Lanes) {
    if constexpr (vector_count(Lanes{}) > 1)
      prefetch_lines<Wide>(address, size, ahead * size, kBlock);
  }

  static auto filter_by([[maybe_unused]] const uint8_t* flags, Several<4>) {
    if constexpr (variant == Variant::plain) {
      return NoFilter{};
    } else {
      auto part = [=](int k) {
        return Flags(load<uint64_t>(flags + k * kOne / 8 * 8, Full{}), k * kOne % 8);
      };
      return Filter<Bundle<Flags, 4>>{bundle_of(kBlock, part)};
    }
  }
  static auto filter_by(const uint8_t* flags, int lanes) {
    uint64_t word = 0;
    if (kOne == 8 && lanes == 8) word = load<uint64_t>(flags, Full{}), lanes = 0;
    for (int lane = 0; lane < lanes; ++lane) word |= uint64_t{flags[lane]} << 8 * lane;
    return Filter<Flags>{{word, 0}};
  }

  const GeneralProblem& problem;
  const GeneralTile& tile;
  Repeats& repeats;
  int64_t set, row;
};

}  // namespace pynorm::cpu::PYNORM_ISA
