// The general kernels: four formulas in float64, on one loop that sums and one that writes.
#include "cpu/general/general_tile.h"
#include "cpu/simd/math.h"
#include "dispatch.h"
#include "write.h"

namespace pynorm::cpu::PYNORM_ISA {
namespace {

// A formula takes a block of vectors, which shares the cost of its branches, or part of one vector.
constexpr Several<4> kBlock;
constexpr int kOne = kLanes<double>, kBlockValues = lane_count<double>(kBlock);
using Block = Bundle<Doubles, 4>;

template <class Body>
void for_each_block(int64_t begin, int64_t end, Body body) {
  for (; begin <= end - kBlockValues; begin += kBlockValues) body(begin, kBlock);
  for (; begin < end; begin += kOne) body(begin, static_cast<int>(smaller(kOne, end - begin)));
}

Block everywhere(double value, Several<4>) {
  return bundle_of(kBlock, [v = splat(value)](int) { return v; });
}
Doubles everywhere(double value, int) { return splat(value); }

Block widen(Bundle<Floats, 2> v) {
  return bundle_of(kBlock, [&](int k) {
    return to_doubles(k % 2 ? high_half(v.parts[k / 2]) : low_half(v.parts[k / 2]));
  });
}
Doubles widen(Floats v) { return to_doubles(low_half(v)); }

Bundle<Floats, 2> narrow(Block v) {
  return {{to_floats(v.parts[0], v.parts[1]), to_floats(v.parts[2], v.parts[3])}};
}
Floats narrow(Doubles v) { return to_floats(v, v); }

Several<2> as_floats(Several<4>) { return {}; }
int as_floats(int lanes) { return lanes; }

template <class Lanes>
auto read(const char* from, DType dtype, Lanes lanes) {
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
void write(char* to, DType dtype, V v, Lanes lanes) {
  if (dtype == DType::float64) return store(to, v, lanes);
  store_floats(to, dtype, narrow(v), as_floats(lanes), false);
}

// Zeroes lane i unless byte `first + i` of `flags` is set.
Doubles keep_flagged(Doubles v, uint64_t flags, int first = 0) {
  Vec<uint64_t> bytes;
  for (int lane = 0; lane < kOne; ++lane) bytes[lane] = uint64_t{0xff} << 8 * (first + lane);
  return (bytes & flags) != 0 ? v : Doubles{};
}

// Out of line, which keeps one copy of the activations. Without a dy it gives their value.
template <class V>
[[gnu::noinline, gnu::flatten]] V activated(const GeneralProblem& problem, V z, const V* dy) {
  auto in = [&](auto real, auto argument, auto gradient) {
    const Pointwise<Math<decltype(real)>, kActivations> stages(problem.pipeline);
    if (!dy) return stages.epilogue(argument, nullptr, nullptr);
    return stages.epilogue_adjoint(gradient, [&] { return argument; }, nullptr, nullptr);
  };
  if (problem.activates_in_float64()) return in(double{}, z, dy ? *dy : z);
  return widen(in(float{}, narrow(z), narrow(dy ? *dy : z)));
}

// One row of a tile. Its functions take a column and lanes.
template <bool masked>
struct Line {
  int64_t offset(Slot slot) const {
    return tile.start[slot] + set * tile.sets.steps[slot] + row * tile.rows.steps[slot];
  }
  char* address(Slot slot, Vector array, int64_t i) const {
    return static_cast<char*>(array.data) + (offset(slot) + i) * size_of_float(array.dtype);
  }

  // The mask has one flag for the whole row, which is false.
  bool is_left_out() const {
    return masked && !tile.columns.steps[Slot::where] && !problem.where[offset(Slot::where)];
  }

  // A function that zeroes what does not count.
  auto filter(int64_t i, Several<4>) const {
    uint64_t flags[kBlockValues / 8];
    if constexpr (masked) {
      const uint8_t* first = problem.where + offset(Slot::where);
      for (int k = 0; k < kBlockValues / 8; ++k) {
        flags[k] = tile.columns.steps[Slot::where] ? load<uint64_t>(first + i + 8 * k, Full{})
                                                   : -uint64_t{*first != 0};
      }
      return [=](Block v) {
        return bundle_of(kBlock, [&](int k) {
          return keep_flagged(v.parts[k], flags[k * kOne / 8], k * kOne % 8);
        });
      };
    } else {
      return [](Block v) { return v; };
    }
  }
  auto filter(int64_t i, int lanes) const {
    uint64_t flags = ~uint64_t{0} >> (64 - 8 * lanes);
    if constexpr (masked) {
      const int64_t step = tile.columns.steps[Slot::where];
      const uint8_t* first = problem.where + offset(Slot::where) + i * step;
      flags = 0;
      for (int lane = 0; lane < lanes; ++lane) flags |= uint64_t{first[lane * step]} << 8 * lane;
    }
    return [flags](Doubles v) { return keep_flagged(v, flags); };
  }

  template <class Lanes>
  auto values(Slot slot, Vector array, int64_t i, Lanes lanes) const {
    const char* from = address(slot, array, i);
    if (vector_count(lanes) > 1 && tile.prefetches) {
      const int64_t size = size_of_float(array.dtype);
      for (int line = 0; line < kBlockValues * size; line += kCacheLine) {
        prefetch(from + line, ahead(slot) * size);
      }
    }
    return read(from, array.dtype, lanes);
  }

  template <class Lanes>
  auto coefficient(Slot slot, PerCell array, int64_t i, Lanes lanes) const {
    const double* first = array.values + (offset(slot) - array.first_cell);
    if (!tile.columns.steps[slot]) return everywhere(*first, lanes);
    return load<Doubles>(first + i, lanes);
  }

  template <class Lanes>
  auto deviation(int64_t i, Lanes lanes) const {
    auto x = values(Slot::x, problem.x, i, lanes);
    return tile.mean.values ? x - coefficient(Slot::cell, tile.mean, i, lanes) : x;
  }

  template <class Lanes>
  auto standard(int64_t i, Lanes lanes) const {
    auto d = deviation(i, lanes);
    return problem.has(Stages::from_output) ? d : d * coefficient(Slot::cell, tile.rstd, i, lanes);
  }

  template <class V, class Lanes>
  V weighted(V v, int64_t i, Lanes lanes) const {
    if (!problem.weight) return v;
    auto weight = coefficient(Slot::weight, {problem.weight}, i, lanes);
    if (problem.has(Stages::weight_offset)) weight = weight + problem.weight_offset;
    return v * weight;
  }

  // What the activation takes.
  template <class V, class Lanes>
  V argument(V standard, int64_t i, Lanes lanes) const {
    V z = weighted(standard, i, lanes);
    if (problem.bias) z = z + coefficient(Slot::bias, {problem.bias}, i, lanes);
    return problem.skip.data ? pynorm::add(z, values(Slot::skip, problem.skip, i, lanes)) : z;
  }

  template <class V, class Lanes>
  V dz(Vector dy, V standard, int64_t i, Lanes lanes) const {
    V gradient = values(Slot::dy, dy, i, lanes);
    if (!problem.has(kActivations)) return gradient;
    V held = gradient;  // only this one need be in memory
    return activated(problem, argument(standard, i, lanes), &held);
  }

  // How many elements on to prefetch.
  int64_t ahead(Slot slot) const {
    return rows_ahead ? rows_ahead * tile.rows.steps[slot] : kValuesAhead;
  }

  static constexpr int64_t kValuesAhead = 1024;

  const GeneralProblem& problem;
  const GeneralTile& tile;
  int64_t set, row, rows_ahead = 0;
};

constexpr int64_t kRowsTogether = 8;

// Rows that lie apart prefetch a later row. Otherwise memory is read in order.
int64_t rows_ahead(const GeneralTile& tile, int64_t least) {
  if (tile.rows.length == 1) return 0;
  const int64_t rows = ceil_div(Line<false>::kValuesAhead, tile.columns.length);
  return rows > least ? rows : least;
}

template <class V>
struct Totals {
  V count{}, first{}, second{};
};

Doubles sum_of_parts(Doubles v) { return v; }

// `terms(line, column, lanes, keep)` gives a and b, filtered. This adds up 1, a and a * b.
template <bool masked, class Problem, class Terms>
[[gnu::flatten, gnu::noinline]] void sum_along(const Problem& given, const GeneralTile& shared,
                                               Terms terms) {
  Problem problem = given;  // copies that no store can alias
  GeneralTile tile = shared;
  const int64_t ahead = rows_ahead(tile, 1);
  for (int64_t set = 0; set < tile.sets.length; ++set) {
    Totals<Doubles> totals;
    for (int64_t row = 0; row < tile.rows.length; ++row) {
      Line<masked> line{problem, tile, set, row, ahead};
      if (line.is_left_out()) continue;
      for_each_block(0, tile.columns.length, [&](int64_t i, auto lanes) {
        auto keep = line.filter(i, lanes);
        auto [a, b] = terms(problem, line, i, lanes, keep);
        totals.count += sum_of_parts(keep(everywhere(1, lanes)));
        totals.first += sum_of_parts(a);
        totals.second += sum_of_parts(a * b);
      });
    }
    auto total = [](Doubles v) { return fold_lanes(v, [](auto a, auto b) { return a + b; }); };
    tile.sums.count[set] += total(totals.count);
    tile.sums.first[set] += total(totals.first);
    tile.sums.second[set] += total(totals.second);
  }
}

template <bool masked, class Problem, class Terms>
[[gnu::flatten, gnu::noinline]] void sum_across(const Problem& given, const GeneralTile& shared,
                                                Terms terms) {
  Problem problem = given;
  GeneralTile tile = shared;
  const int64_t ahead = rows_ahead(tile, kRowsTogether);
  for (int64_t set = 0; set < tile.sets.length; ++set) {
    const Cells sums = tile.sums.from(set * tile.columns.length);
    for (int64_t top = 0; top < tile.rows.length; top += kRowsTogether) {
      for_each_block(0, tile.columns.length, [&](int64_t i, auto lanes) {
        Totals<decltype(everywhere(0, lanes))> totals;
        for (int64_t row = top; row < smaller(top + kRowsTogether, tile.rows.length); ++row) {
          Line<masked> line{problem, tile, set, row, ahead};
          auto keep = line.filter(i, lanes);
          auto [a, b] = terms(problem, line, i, lanes, keep);
          totals = {totals.count + keep(everywhere(1, lanes)), totals.first + a,
                    fma(a, b, totals.second)};
        }
        auto add = [&](double* to, auto v) {
          store(to + i, v + load<Doubles>(to + i, lanes), lanes);
        };
        add(sums.count, totals.count), add(sums.first, totals.first),
            add(sums.second, totals.second);
      });
    }
  }
}

template <class Problem, class Terms>
void sum(const Problem& problem, const GeneralTile& tile, Terms terms) {
  if (tile.across) {
    (problem.where ? sum_across<true, Problem, Terms>
                   : sum_across<false, Problem, Terms>)(problem, tile, terms);
  } else {
    (problem.where ? sum_along<true, Problem, Terms>
                   : sum_along<false, Problem, Terms>)(problem, tile, terms);
  }
}

// `value(line, column, lanes, keep)` gives the result, which need not be wanted.
template <bool masked, class Problem, class Value>
[[gnu::flatten, gnu::noinline]] void write_all(const Problem& given, const GeneralTile& shared,
                                               Vector out, Value value) {
  Problem problem = given;
  GeneralTile tile = shared;
  LineBuffer buffer;
  const int64_t ahead = rows_ahead(tile, 1), size = size_of_float(out.dtype);
  const int64_t stretch = tile.streams ? LineBuffer::kMaxAppend / size : tile.columns.length;
  for (int64_t set = 0; set < tile.sets.length; ++set) {
    for (int64_t row = 0; row < tile.rows.length; ++row) {
      Line<masked> line{problem, tile, set, row, ahead};
      for (int64_t left = 0; left < tile.columns.length; left += stretch) {
        const int64_t right = smaller(left + stretch, tile.columns.length);
        char* to = out.data ? line.address(Slot::out, out, left) : nullptr;
        if (tile.streams) to = buffer.append(to, (right - left) * size);
        for_each_block(left, right, [&](int64_t i, auto lanes) {
          auto v = value(problem, line, i, lanes, line.filter(i, lanes));
          if (to) write(to + (i - left) * size, out.dtype, v, lanes);
        });
      }
    }
  }
}

template <class Problem, class Value>
void write_all(const Problem& problem, const GeneralTile& tile, Vector out, Value value) {
  problem.where ? write_all<true>(problem, tile, out, value)
                : write_all<false>(problem, tile, out, value);
}

template <class V>
struct Pair {
  V a, b;
};
template <class V>
Pair(V, V) -> Pair<V>;

void sum_deviations(const GeneralForward& problem, const GeneralTile& tile) {
  sum(problem, tile, [](auto&, auto& line, int64_t i, auto lanes, auto keep) {
    auto d = keep(line.deviation(i, lanes));
    return Pair{d, d};
  });
}

void write_y(const GeneralForward& problem, const GeneralTile& tile) {
  write_all(problem, tile, problem.y, [](auto& p, auto& line, int64_t i, auto lanes, auto keep) {
    auto z = line.argument(line.standard(i, lanes), i, lanes);
    return keep(p.has(kActivations) ? activated<decltype(z)>(p, z, nullptr) : z);
  });
}

void sum_gradients(const GeneralBackward& problem, const GeneralTile& tile) {
  sum(problem, tile, [](auto& p, auto& line, int64_t i, auto lanes, auto keep) {
    auto standard = line.standard(i, lanes);
    auto dz = line.dz(p.dy, standard, i, lanes);
    return Pair{keep(p.weighs_values() ? line.weighted(dz, i, lanes) : dz), keep(standard)};
  });
}

void write_dx(const GeneralBackward& problem, const GeneralTile& tile) {
  write_all(problem, tile, problem.dx, [](auto& p, auto& line, int64_t i, auto lanes, auto keep) {
    auto plus_earlier = [&](auto v, Slot slot, Vector out, bool accumulates) {
      return accumulates ? v + read(line.address(slot, out, i), out.dtype, lanes) : v;
    };
    auto per_cell = [&](PerCell values) { return line.coefficient(Slot::cell, values, i, lanes); };
    auto standard = line.standard(i, lanes);
    auto dz = line.dz(p.dy, standard, i, lanes);
    if (p.dskip.data) {
      write(line.address(Slot::dskip, p.dskip, i), p.dskip.dtype,
            plus_earlier(keep(dz), Slot::dskip, p.dskip, p.accumulate_dskip), lanes);
    }
    auto g = line.weighted(dz, i, lanes);
    if (line.tile.mean_gx.values) {
      g = g - fma(standard, per_cell(line.tile.mean_gx), per_cell(line.tile.mean_g));
    }
    return plus_earlier(keep(g * per_cell(line.tile.rstd)), Slot::out, p.dx, p.accumulate_dx);
  });
}

}  // namespace

constexpr GeneralKernels general{sum_deviations, write_y, sum_gradients, write_dx};

}  // namespace pynorm::cpu::PYNORM_ISA
