// The two reductions that every kernel is made of: Σ a and Σ a * b, per row or per column.
//
// `row(depth, index)` gives a function of (column, lanes) that returns a row's Terms. No lane makes
// more than 48 additions in float32 before its sum moves to float64.
#pragma once

#include "cpu/runtime/tile.h"
#include "cpu/simd/formats.h"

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
  // The lanes that do not count hold terms of zeros, which need not be zero themselves.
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
  constexpr int kOne = kLanes<Lane<V>>, kAll = Format::kBundle * kOne;
  Sums<V, with_first> total;
  if constexpr (Format::kBundle > 1) {
    constexpr Several<Format::kBundle> lanes;
    Sums<Bundle<V, Format::kBundle>, with_first> sums;
    for (; begin <= end - kAll; begin += kAll) sums.add(terms(begin, lanes), lanes);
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

// Adds each row's sums to first and second. Rows go a vector's worth at a time so that their lanes
// are summed together, which is what makes narrow rows fast. A row's bits depend on that row alone.
template <class Format, bool with_first, int together, class Rows>
void sum_along(Extent extent, const Rows& row, double* first, double* second) {
  using Real = typename Format::Real;
  constexpr int kBatch = kLanes<Real>,
                kTogether = smaller(smaller(together, kBatch), Format::kBundle);
  // A fused kernel's branches are paid once for a bundle along a row, but for each of short rows.
  constexpr int64_t kShortRow = (Format::kFused ? 3 : 28) * kLanes<Real>;
  constexpr int64_t kStretch = 32 * Format::kBundle * kLanes<Real>;
  constexpr int kStretchesInFlight = 8;
  Vec<Real> firsts[kBatch], seconds[kBatch];
#pragma GCC unroll 16
  for (int r = 0; r < kBatch; ++r) firsts[r] = seconds[r] = Vec<Real>{};
  for (int64_t top = 0; top < extent.rows; top += kBatch) {
    const int count = static_cast<int>(smaller(kBatch, extent.rows - top));
    int in_flight = 0;
    auto keep = [&](int r, Sums<Vec<Real>, with_first> sums) {
      if constexpr (with_first) firsts[r] = in_flight ? firsts[r] + sums.first : sums.first;
      seconds[r] = in_flight ? seconds[r] + sums.second : sums.second;
    };
    for (int64_t depth = 0; depth < extent.depth; ++depth) {
      for (int64_t begin = 0; begin < extent.width; begin += kStretch) {
        const int64_t end = smaller(begin + kStretch, extent.width);
        if (extent.width > kShortRow) {
          for (int r = 0; r < count; ++r) {
            keep(r, sum_long_row<Format, with_first>(row(depth, top + r), begin, end));
          }
        } else {
          for (int r = 0; r < count; r += kTogether) {  // the last row stands in for those past it
            auto rows = bundle_of(Several<kTogether>{}, [&](int k) {
              return row(depth, top + smaller(r + k, count - 1));
            });
            auto sums = sum_short_rows<Real, with_first>(rows, static_cast<int>(extent.width));
#pragma GCC unroll 4
            for (int k = 0; k < kTogether; ++k) keep(r + k, sums.parts[k]);
          }
        }
        const bool is_last = end == extent.width && depth + 1 == extent.depth;
        if (++in_flight < kStretchesInFlight && !is_last) continue;
        auto finish = [&](auto lanes) {
          if constexpr (with_first) add_to(first + top, sum_each(firsts), lanes);
          add_to(second + top, sum_each(seconds), lanes);
        };
        count == kBatch ? finish(Full{}) : finish(count);
        in_flight = 0;
      }
    }
  }
}

// Adds each column's sums, at one depth, to first and second. Four rows of a strip are summed, then
// 32 such sums in Real, and only those in float64. The rows in flight do not alter that order.
template <class Format, bool with_first, class Rows>
void sum_across(Extent extent, const Rows& row, double* first, double* second,
                KernelMemory& memory) {
  using Real = typename Format::Real;
  constexpr int kOne = kLanes<Real>;
  constexpr int64_t kGroup = 4, kRowsInReal = 32 * kGroup;
  const int64_t in_flight = rows_in_flight(extent.width);
  static_assert(sizeof(Real[kMaxStatistics + kOne]) <= sizeof memory.column_sums[0]);
  Real* const firsts = reinterpret_cast<Real*>(memory.column_sums[0]);
  Real* const seconds = reinterpret_cast<Real*>(memory.column_sums[1]);
  for (int64_t begin = 0; begin < extent.width; begin += kMaxStatistics) {
    const int64_t end = smaller(begin + kMaxStatistics, extent.width);
    const int rest = static_cast<int>(end % kOne);
    for (int64_t top = 0; top < extent.rows; top += in_flight) {
      const int64_t bottom = smaller(top + in_flight, extent.rows);
      auto sum_strip = [&](int64_t left, int64_t place, auto lanes, auto whole) {
        using StripSums = Sums<decltype(row(top)(left, lanes).a), with_first>;
        StripSums sums;
        if (top % kRowsInReal != 0) {
          if constexpr (with_first) sums.first = load<Vec<Real>>(firsts + place, whole);
          sums.second = load<Vec<Real>>(seconds + place, whole);
        }
        for (int64_t r = top; r < bottom;) {
          StripSums group;
          for (const int64_t stop = smaller(r + kGroup, bottom); r < stop; ++r) {
            group.add(row(r)(left, lanes), Full{});
          }
          sums = {sums.first + group.first, sums.second + group.second};
        }
        auto keep = [&](auto v, Real* recent, double* totals) {
          if (bottom % kRowsInReal != 0 && bottom < extent.rows) {
            return store(recent + place, v, whole);
          }
          add_to(totals + left, zero_the_rest(v, lanes), lanes);
        };
        if constexpr (with_first) keep(sums.first, firsts, first);
        keep(sums.second, seconds, second);
      };
      for_each_whole<Format>(begin, end, [&](int64_t left, auto lanes) {
        sum_strip(left, left - begin, lanes, lanes);
      });
      if (extent.width < kOne) {
        sum_strip(0, 0, rest, Full{});
      } else if (rest) {
        sum_strip(end - kOne, kMaxStatistics, Overlapping{{}, rest}, Full{});
      }
    }
  }
}

// Short rows `together` share a loop, which pays for one array; with two, reading in order is
// faster.
template <class Format, bool across, bool with_first, int together = 1, class Rows>
void add_sums(Extent extent, const Rows& row, double* first, double* second, KernelMemory& memory) {
  if constexpr (across) {
    for (int64_t depth = 0; depth < extent.depth; ++depth) {
      const int64_t done = depth * extent.width;
      sum_across<Format, with_first>(
          extent, [&](int64_t index) { return row(depth, index); },
          with_first ? first + done : nullptr, second + done, memory);
    }
  } else {
    sum_along<Format, with_first, together>(extent, row, first, second);
  }
}

template <class Format, bool across, bool with_first, int together = 1, class Rows>
void find_sums(Extent extent, const Rows& row, double* first, double* second,
               KernelMemory& memory) {
  for_each_vector<double>(0, across ? extent.depth * extent.width : extent.rows,
                          [&](int64_t i, auto lanes) {
                            store(first + i, Doubles{}, lanes);
                            store(second + i, Doubles{}, lanes);
                          });
  add_sums<Format, across, with_first, together>(extent, row, first, second, memory);
}

}  // namespace pynorm::cpu::PYNORM_ISA
