// The general kernels: four formulas in float64, on loops that sum and a loop that writes.
//
// A formula takes (problem, row), and returns a function of (column, lanes, keep). The loops work
// on copies of the problem and the tile, which no store can alias.
#include "dispatch.h"
#include "general_row.h"
#include "write.h"

namespace pynorm::cpu::PYNORM_ISA {
namespace {

// The terms of a sum, with masked values zeroed already. A sum adds up 1, a and a * b.
template <class V>
struct Pair {
  V a, b;
};
template <class V>
Pair(V, V) -> Pair<V>;

template <class V>
struct Totals {
  template <class Keep>
  void add(Pair<V> terms, Keep keep) {
    count = keep.counted(count), first = first + terms.a, second = fma(terms.a, terms.b, second);
  }

  V count{}, first{}, second{};
};

template <Variant variant, class Problem, class Formula>
[[gnu::flatten, gnu::noinline]] void sum_along(const Problem& given, const GeneralTile& shared,
                                               Formula formula) {
  Problem problem = given;
  GeneralTile tile = shared;
  Repeats repeats;
  for (int64_t set = 0; set < tile.sets.length; ++set) {
    Totals<Block> blocks;
    Totals<Doubles> ends;
    for (int64_t index = 0; index < tile.rows.length; ++index) {
      GeneralRow<variant> row{problem, tile, repeats, set, index};
      if (row.is_left_out()) continue;
      auto terms = formula(problem, row);
      auto filter = row.filter();
      for_each_block(0, tile.columns.length, [&](int64_t i, auto lanes) {
        auto keep = filter(i, lanes);
        if constexpr (vector_count(decltype(lanes){}) > 1) {
          blocks.add(terms(i, lanes, keep), keep);
        } else {
          ends.add(terms(i, lanes, keep), keep);
        }
      });
    }
    auto total = [](Block most, Doubles rest) {
      return fold_lanes(sum_of_parts(most) + rest, [](auto a, auto b) { return a + b; });
    };
    tile.sums.count[set] += total(blocks.count, ends.count);
    tile.sums.first[set] += total(blocks.first, ends.first);
    tile.sums.second[set] += total(blocks.second, ends.second);
  }
}

template <Variant variant, class Problem, class Formula>
[[gnu::flatten, gnu::noinline]] void sum_across(const Problem& given, const GeneralTile& shared,
                                                Formula formula) {
  Problem problem = given;
  GeneralTile tile = shared;
  Repeats repeats;
  for (int64_t set = 0; set < tile.sets.length; ++set) {
    const Cells sums = tile.sums.from(set * tile.columns.length);
    for (int64_t top = 0; top < tile.rows.length; top += kRowsTogether) {
      const int64_t bottom = smaller(top + kRowsTogether, tile.rows.length);
      for_each_block(0, tile.columns.length, [&](int64_t i, auto lanes) {
        Totals<decltype(everywhere(0, lanes))> totals{load<Doubles>(sums.count + i, lanes),
                                                      load<Doubles>(sums.first + i, lanes),
                                                      load<Doubles>(sums.second + i, lanes)};
        for (int64_t index = top; index < bottom; ++index) {
          GeneralRow<variant> row{problem, tile, repeats, set, index};
          auto keep = row.filter()(i, lanes);
          totals.add(formula(problem, row)(i, lanes, keep), keep);
        }
        store(sums.count + i, totals.count, lanes);
        store(sums.first + i, totals.first, lanes);
        store(sums.second + i, totals.second, lanes);
      });
    }
  }
}

// A fused kernel calls the formula even if its result is not wanted.
template <Variant variant, class Problem, class Formula>
[[gnu::flatten, gnu::noinline]] void write_patch(const Problem& given, const GeneralTile& shared,
                                                 Vector out, const Patch& place, Formula formula) {
  Problem problem = given;
  GeneralTile tile = shared;
  Patch patch = place;
  using Row = GeneralRow<variant>;
  Repeats repeats;
  const int64_t size = size_of_float(Row::dtype(out));
  char* to = patch.to - patch.left * size;
  for (int64_t index = patch.top; index < patch.bottom; ++index, to += patch.stride) {
    Row row{problem, tile, repeats, patch.depth, index};
    auto value = formula(problem, row);
    auto filter = row.filter();
    for_each_block(patch.left, patch.right, [&](int64_t i, auto lanes) {
      auto v = value(i, lanes, filter(i, lanes));
      if (Row::kFused && !out.data) return;
      if (patch.streaming) return write_doubles(to + i * size, Row::dtype(out), v, lanes, true);
      Row::prefetch_block(to + i * size, size, tile.ahead[Slot::out], lanes);
      write_doubles(to + i * size, Row::dtype(out), v, lanes);
    });
  }
}

template <class Run>
void by_variant(const GeneralProblem& problem, const GeneralTile& tile, Run run) {
  if (!tile.is_plain) return run(std::integral_constant<Variant, Variant::fused>{});
  if (problem.where) return run(std::integral_constant<Variant, Variant::masked>{});
  run(std::integral_constant<Variant, Variant::plain>{});
}

template <class Problem, class Formula>
void sum(const Problem& problem, const GeneralTile& tile, Formula formula) {
  by_variant(problem, tile, [&](auto variant) {
    tile.across ? sum_across<variant()>(problem, tile, formula)
                : sum_along<variant()>(problem, tile, formula);
  });
}

template <class Problem, class Formula>
void write(const Problem& problem, const GeneralTile& tile, Vector out, Formula formula) {
  const int64_t size = size_of_float(out.dtype);
  const Operand place(
      out.data ? static_cast<char*>(out.data) + tile.start[Slot::out] * size : nullptr, out.dtype,
      tile.sets.steps[Slot::out] * size, tile.rows.steps[Slot::out] * size);
  LineBuffer buffer;
  Tile shape(nullptr, false);
  shape.depth = tile.sets.length, shape.rows = tile.rows.length, shape.width = tile.columns.length;
  const Patches patches(shape, {place, tile.streams}, buffer);
  patches.for_each(0, tile.rows.length, [&](const Patch& patch) {
    by_variant(problem, tile,
               [&](auto variant) { write_patch<variant()>(problem, tile, out, patch, formula); });
  });
}

void sum_deviations(const GeneralForward& problem, const GeneralTile& tile) {
  sum(problem, tile, [](auto& p, auto& row) {
    return [x = row.values(Slot::x, p.x), centre = row.mean()](int64_t i, auto lanes, auto keep) {
      auto d = keep(x(i, lanes) - centre(i, lanes));
      return Pair{d, d};
    };
  });
}

void write_y(const GeneralForward& problem, const GeneralTile& tile) {
  write(problem, tile, problem.y, [](auto&, auto& row) {
    return [&row, standard = row.standard(), argument = row.argument()](int64_t i, auto lanes,
                                                                        auto keep) {
      auto z = argument(standard(i, lanes), i, lanes);
      return keep(row.has(kActivations) ? row.template activated<false>(z, z) : z);
    };
  });
}

void sum_gradients(const GeneralBackward& problem, const GeneralTile& tile) {
  sum(problem, tile, [](auto& p, auto& row) {
    return [&p, standard = row.standard(), gradient = row.gradient(p.dy), weight = row.weight()](
               int64_t i, auto lanes, auto keep) {
      auto b = standard(i, lanes);
      auto a = gradient(b, i, lanes);
      return Pair{keep(p.weighs_values() ? affine_adjoint(a, weight(i, lanes)) : a), keep(b)};
    };
  });
}

void write_dx(const GeneralBackward& problem, const GeneralTile& tile) {
  write(problem, tile, problem.dx, [](auto& p, auto& row) {
    return [&p, &row, standard = row.standard(), gradient = row.gradient(p.dy),
            weight = row.weight(), rstd = row.rstd(),
            mean_g = row.coefficients(Slot::cell, row.tile.mean_g, row.repeats.mean_g, kZeros),
            mean_gx = row.coefficients(Slot::cell, row.tile.mean_gx, row.repeats.mean_gx, kZeros)](
               int64_t i, auto lanes, auto keep) {
      auto address = [&](Slot slot, Vector out) {
        return row.start(slot, out) + i * size_of_float(out.dtype);
      };
      auto plus_earlier = [&](auto v, Slot slot, Vector out, bool accumulates) {
        return row.kFused && accumulates ? v + read_doubles(address(slot, out), out.dtype, lanes)
                                         : v;
      };
      auto x_hat = standard(i, lanes);
      auto dz = gradient(x_hat, i, lanes);
      if (row.kFused && p.dskip.data) {
        write_doubles(address(Slot::dskip, p.dskip), p.dskip.dtype,
                      plus_earlier(keep(dz), Slot::dskip, p.dskip, p.accumulate_dskip), lanes);
      }
      auto g = affine_adjoint(dz, weight(i, lanes));
      if (row.tile.mean_gx.values) g = g - fma(x_hat, mean_gx(i, lanes), mean_g(i, lanes));
      return plus_earlier(keep(g * rstd(i, lanes)), Slot::out, p.dx, p.accumulate_dx);
    };
  });
}

}  // namespace

constexpr GeneralKernels general{sum_deviations, write_y, sum_gradients, write_dx};

}  // namespace pynorm::cpu::PYNORM_ISA
