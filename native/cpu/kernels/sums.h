// The two reductions that every kernel is made of: Σ a and Σ a * b, per row or per column.
//
// `row(depth, index)` gives a function of (column, lanes) that returns a row's Terms. No lane makes
// more than 48 additions in float32 before its sum moves to float64.
#pragma once

#include "read.h"

namespace pynorm::cpu::PYNORM_ISA {

struct Extent {
  int64_t depth, rows, width;
};

template <class V>
struct Terms {
  V a, b;
};
template <class V>
Terms(V, V) -> Terms<V>;

// Of vectors or of bundles. Operators that do not centre need no Σ a.
template <class V, bool with_first>
struct Sums {
  // Unused lanes are zeroed here. They were loaded as zeros, but their terms need not be zero.
  template <class Lanes>
  void add(Terms<V> terms, Lanes lanes) {
    const V a = zero_the_rest(terms.a, lanes);
    if constexpr (with_first) first = first + a;
    second = fma(a, zero_the_rest(terms.b, lanes), second);
  }

  V first{}, second{};
};

// The sums of a stretch of one long row, with a bundle's parts to hide the latency of an addition.
template <class Format, bool with_first, class Row>
auto sum_long_row(const Row& terms, int64_t begin, int64_t end) {
  using V = Vec<typename Format::Real>;
  constexpr int kOne = kLanes<Lane<V>>, kAll = Format::kSumBundle * kOne;
  Sums<V, with_first> total;
  if constexpr (Format::kSumBundle > 1) {
    constexpr Several<Format::kSumBundle> lanes;
    Sums<Bundle<V, Format::kSumBundle>, with_first> sums;
    for (; begin <= end - kAll; begin += kAll)
      sums.add(terms(untracked<Format>(begin), lanes), lanes);
    total = {sum_of_parts(sums.first), sum_of_parts(sums.second)};
  }
  for (; begin <= end - kOne; begin += kOne) total.add(terms(begin, Full{}), Full{});
  const Overlapping tail{{}, static_cast<int>(end - begin)};
  if (tail.fresh) total.add(terms(end - kOne, tail), tail);
  return total;
}

// The sums of a bundle of short rows, which hide each other's latency and share one loop.
template <class Real, bool with_first, class Row, int count>
auto sum_short_rows(const Bundle<Row, count>& rows, int width) {
  Bundle<Sums<Vec<Real>, with_first>, count> sums;
  auto add = [&](int64_t i, auto lanes) {
#pragma GCC unroll 4
    for (int k = 0; k < count; ++k) sums.parts[k].add(rows.parts[k](i, lanes), lanes);
  };
  if (width < kLanes<Real>) return add(0, width), sums;
  for (int64_t i = 0; i <= width - kLanes<Real>; i += kLanes<Real>) add(i, Full{});
  const Overlapping tail{{}, width % kLanes<Real>};
  if (tail.fresh) add(width - kLanes<Real>, tail);
  return sums;
}

// Passes the rows' sums to put(row, first, second, count). As many rows as a vector has lanes share
// one horizontal sum, which is what makes narrow rows fast. A row's bits depend on that row alone.
template <class Format, bool with_first, int together, class Rows, class Put>
void sum_along(Extent extent, const Rows& row, Put put) {
  using Real = typename Format::Real;
  using RowSums = Sums<Vec<Real>, with_first>;
  constexpr int kOne = kLanes<Real>, kTogether = smaller(together, kOne);
  // A fused kernel pays for its branches once per bundle in a long row, but once per vector in
  // short rows. So its limit for short rows is lower.
  constexpr int64_t kShortRow = (Format::kFused ? 3 : 12) * kOne;
  constexpr int64_t kStretch = 32 * Format::kSumBundle * kOne;
  constexpr int kStretchesInFlight = 8;
  Vec<Real> firsts[kOne], seconds[kOne];
#pragma GCC unroll 16
  for (int r = 0; r < kOne; ++r) firsts[r] = seconds[r] = Vec<Real>{};
  auto keep = [&](int r, RowSums sums, bool adds) {
    if constexpr (with_first) firsts[r] = adds ? firsts[r] + sums.first : sums.first;
    seconds[r] = adds ? seconds[r] + sums.second : sums.second;
  };
  auto sum_short = [&](int64_t depth, int64_t top, int count, bool adds) {
    for (int r = 0; r < count; r += kTogether) {  // the last row is repeated to fill the bundle
      auto rows = bundle_of(Several<kTogether>{}, [&](int k) {
        return row(depth, top + (k ? smaller(r + k, count - 1) : r));
      });
      auto sums = sum_short_rows<Real, with_first>(rows, static_cast<int>(extent.width));
#pragma GCC unroll 4
      for (int k = 0; k < kTogether; ++k) keep(r + k, sums.parts[k], adds);
    }
  };
  auto put_all = [&](int64_t top, int count, auto first, auto second) {
#pragma GCC unroll 2
    for (int k = 0, done = 0; k < kPartsOf<decltype(first)>; ++k, done += kLanes<double>) {
      put(top + done, first.parts[k], second.parts[k], count - done);
    }
  };

  if (!Format::kFused && extent.depth == 1 && extent.width <= kShortRow) {  // skips two loops
    for (int64_t top = 0; top < extent.rows; top += kOne) {
      const int count = static_cast<int>(smaller(kOne, extent.rows - top));
      sum_short(0, top, count, false);
      put_all(top, count, widened(with_first ? sum_each(firsts) : Vec<Real>{}),
              widened(sum_each(seconds)));
    }
    return;
  }
  for (int64_t top = 0; top < extent.rows; top += kOne) {
    const int count = static_cast<int>(smaller(kOne, extent.rows - top));
    decltype(widened(firsts[0])) first{}, second{};
    int in_flight = 0;
    for (int64_t depth = 0; depth < extent.depth; ++depth) {
      for (int64_t begin = 0; begin < extent.width; begin += kStretch) {
        const int64_t end = smaller(begin + kStretch, extent.width);
        if (extent.width <= kShortRow) {
          sum_short(depth, top, count, in_flight);
        } else {
          for (int r = 0; r < count; ++r) {
            keep(r, sum_long_row<Format, with_first>(row(depth, top + r), begin, end), in_flight);
          }
        }
        const bool is_last = end == extent.width && depth + 1 == extent.depth;
        if (++in_flight < kStretchesInFlight && !is_last) continue;
        if constexpr (with_first) first = first + widened(sum_each(firsts));
        second = second + widened(sum_each(seconds));
        in_flight = 0;
      }
    }
    put_all(top, count, first, second);
  }
}

// Prefetches one strip of kRowsInFlight rows. Where rows are contiguous it prefetches in address
// order, which memory serves faster.
template <class Format>
void prefetch_strip(const Operand& operand, Row top, int64_t width, int64_t left) {
  if (!operand.ahead) return;
  const int64_t size = size_of_float(Format::dtype(operand.dtype));
  const bool adjoin = operand.row_stride == width * size;
  constexpr Several<Format::kBundle> strip;
  const int64_t step =
      adjoin ? lane_count<typename Format::Real>(strip) * size : operand.row_stride;
  const char* start = row_start(operand, top) + left * size * (adjoin ? kRowsInFlight : 1);
#pragma GCC unroll 4
  for (int k = 0; k < kRowsInFlight; ++k) {
    prefetch_lines<Format>(start + k * step, size, operand.ahead, strip);
  }
}

// Adds each column's sums, at one depth, to first and second. The sum has three levels:
// kRowsInFlight rows in registers, 32 such sums in Real, and the rest in float64.
template <class Format, bool with_first, class Rows>
void sum_across(const Tile& tile, Extent extent, int64_t depth, const Rows& row, double* first,
                double* second) {
  using Real = typename Format::Real;
  constexpr int kOne = kLanes<Real>;
  constexpr int64_t kRowsInReal = 32 * kRowsInFlight;
  static_assert(sizeof(Real[kMaxStatistics]) <= sizeof tile.memory->column_sums[0]);
  Real* const firsts = reinterpret_cast<Real*>(tile.memory->column_sums[0]);
  Real* const seconds = reinterpret_cast<Real*>(tile.memory->column_sums[1]);
  const int rest = static_cast<int>(extent.width % kOne);
  // Calls visit(column, place of its sums, lanes) on the last vector, if that is not whole.
  auto for_the_rest = [&](auto visit) {
    if (extent.width < kOne) return visit(0, 0, rest);
    if (rest) visit(extent.width - kOne, extent.width - rest, Overlapping{{}, rest});
  };
  for (int64_t place = 0; place < extent.width; place += kOne) {
    if constexpr (with_first) store(firsts + place, Vec<Real>{}, Full{});
    store(seconds + place, Vec<Real>{}, Full{});
  }
  for (int64_t top = 0; top < extent.rows; top += kRowsInFlight) {
    const int64_t bottom = smaller(top + kRowsInFlight, extent.rows);
    auto sum_strip = [&](int64_t left, int64_t place, auto lanes, auto is_unrolled) {
      Sums<decltype(row(depth, top)(left, lanes).a), with_first> sums;
      auto add_row = [&](int64_t r) { sums.add(row(depth, r)(left, lanes), Full{}); };
      if constexpr (is_unrolled) {
#pragma GCC unroll 4
        for (int k = 0; k < kRowsInFlight; ++k) add_row(top + k);
      } else {
#pragma GCC unroll 1
        for (int64_t r = top; r < bottom; ++r) add_row(r);
      }
      if constexpr (with_first) add_whole(firsts + place, sums.first);
      add_whole(seconds + place, sums.second);
    };
    auto fetch_inputs = [&](int64_t left) {
      auto fetch = [&](const Operand& operand) {
        prefetch_strip<Format>(operand, {depth, top}, extent.width, left);
      };
      fetch(tile.x), fetch(tile.dy);
      if constexpr (Format::kFused) fetch(tile.gate), fetch(tile.skip);
    };
    // A plain kernel takes a vector at a time, which leaves registers for its coefficients.
    constexpr int kStrip = Format::kBundle * kOne;
    int64_t left = 0;
    for (; left <= extent.width - kStrip && bottom == top + kRowsInFlight; left += kStrip) {
      fetch_inputs(left);
      if constexpr (Format::kFused && Format::kBundle > 1) {
        sum_strip(untracked<Format>(left), left, Several<Format::kBundle>{}, std::false_type{});
      } else {
        for (int64_t i = left; i < left + kStrip; i += kOne) {
          sum_strip(i, i, Full{}, std::bool_constant<!Format::kFused>{});
        }
      }
    }
    if (left < extent.width) fetch_inputs(left);
    for (; left <= extent.width - kOne; left += kOne)
      sum_strip(left, left, Full{}, std::false_type{});
    for_the_rest([&](int64_t column, int64_t place, auto lanes) {
      sum_strip(column, place, lanes, std::false_type{});
    });
    if (bottom % kRowsInReal != 0 && bottom < extent.rows) continue;

    auto empty = [&](int64_t column, int64_t place, auto lanes) {
      auto move = [&](Real* recent, double* totals) {
        add_to(totals + column, zero_the_rest(load<Vec<Real>>(recent + place, Full{}), lanes),
               lanes);
        store(recent + place, Vec<Real>{}, Full{});
      };
      if constexpr (with_first) move(firsts, first);
      move(seconds, second);
    };
    for (left = 0; left <= extent.width - kOne; left += kOne) empty(left, left, Full{});
    for_the_rest(empty);
  }
}

// The two functions below are where a kernel spends its time. Each is kept out of line, so that it
// has all the registers. `formula(tile)` gives the `row` above.
//
// No store can alias a copy of the tile, so its fields stay in registers. The copy, and the
// closures built from it, must not be const: GCC keeps a const aggregate in memory.

// Adds the sums of a tile's rows to first and second.
template <class Format, bool with_first, class Formula>
[[gnu::flatten, gnu::noinline]] void add_row_sums(const Tile& shared, Formula formula,
                                                  double* first, double* second) {
  Tile tile = shared;
  auto add = [&](int64_t i, Doubles a, Doubles b, int left) {
    if (left <= 0) return;
    const int lanes = static_cast<int>(smaller(left, kLanes<double>));
    if constexpr (with_first) add_to(first + i, a, lanes);
    add_to(second + i, b, lanes);
  };
  sum_along<Format, with_first, 1>({tile.depth, tile.rows, tile.width}, formula(tile), add);
}

// Leaves the sums in the memory's first and second, from `place` on. `together` short rows share a
// loop. That is faster when one array is read; with two arrays, reading the rows in order is
// faster.
template <class Format, bool across, bool with_first, int together = 1, class Formula>
[[gnu::flatten, gnu::noinline]] void find_sums(const Tile& shared, Extent extent, Formula formula,
                                               int64_t place = 0) {
  Tile tile = shared;
  auto row = formula(tile);
  double *first = tile.memory->first + place, *second = tile.memory->second + place;
  auto put = [&](int64_t i, Doubles a, Doubles b, int) {
    store(first + i, a, Full{}), store(second + i, b, Full{});
  };
  if constexpr (across) {
    for (int64_t i = 0; i < extent.depth * extent.width; i += kLanes<double>) {
      put(i, Doubles{}, Doubles{}, 0);
    }
    for (int64_t depth = 0, done = 0; depth < extent.depth; ++depth, done += extent.width) {
      sum_across<Format, with_first>(tile, extent, depth, row, first + done, second + done);
    }
  } else {
    sum_along<Format, with_first, together>(extent, row, put);
  }
}

}  // namespace pynorm::cpu::PYNORM_ISA
