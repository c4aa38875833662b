// The two reductions that every kernel is made of: Σ a and Σ a * b, per row or per column.
//
// `row(depth, index)` gives a function of (column, lanes) that returns a row's Terms. No lane makes
// more than 33 additions in float32 before its sum moves to float64.
#pragma once

#include "cpu/simd/vector.h"
#include "cpu/tile.h"

namespace pynorm::cpu::PYNORM_ISA {

struct Extent {
  int64_t depth, rows, width;
};

template <class Real>
struct Terms {
  Vec<Real> a, b;
};

// Operators that do not centre need no Σ a.
template <class Real, bool with_first>
struct Sums {
  void add(Terms<Real> terms) {
    if constexpr (with_first) first += terms.a;
    second = fma(terms.a, terms.b, second);
  }
  // The lanes past the end of a row hold terms of zeros, which need not be zero themselves.
  template <class Row, class Lanes>
  void add(const Row& row, int64_t column, Lanes lanes) {
    Terms<Real> terms = row(column, lanes);
    add({zero_the_rest(terms.a, lanes), zero_the_rest(terms.b, lanes)});
  }
  Sums operator+(const Sums& other) const { return {first + other.first, second + other.second}; }

  Vec<Real> first{}, second{};
};

template <class Lanes>
void add_to(double* totals, Doubles v, Lanes lanes) {
  store(totals, load<Doubles>(totals, lanes) + v, lanes);
}

inline void add_to(double* totals, Floats v, Full) {
  add_to(totals, to_doubles(low_half(v)), Full{});
  add_to(totals + kLanes<double>, to_doubles(high_half(v)), Full{});
}

inline void add_to(double* totals, Floats v, int lanes) {
  constexpr int half = kLanes<double>;
  if (lanes <= half) return add_to(totals, to_doubles(low_half(v)), lanes);
  add_to(totals, to_doubles(low_half(v)), Full{});
  add_to(totals + half, to_doubles(high_half(v)), lanes - half);
}

constexpr int kChains = 4;  // independent accumulators, to hide the latency of an addition

template <class Real, bool with_first, class Row>
Sums<Real, with_first> sum_chunk(const Row& terms, int64_t begin, int64_t end) {
  constexpr int kStride = kChains * kLanes<Real>;
  Sums<Real, with_first> total;
  if (begin + kStride <= end) {
    Sums<Real, with_first> chains[kChains];
    for (; begin + kStride <= end; begin += kStride) {
#pragma GCC unroll 4
      for (int k = 0; k < kChains; ++k) chains[k].add(terms(begin + k * kLanes<Real>, Full{}));
    }
    total = (chains[0] + chains[1]) + (chains[2] + chains[3]);
  }
  for_each_vector<Real>(begin, end, [&](int64_t i, auto lanes) { total.add(terms, i, lanes); });
  return total;
}

// Adds each row's sums to first and second. Rows go a vector's worth at a time so that their lanes
// are summed together, which is what makes narrow rows fast. A row's bits depend on that row alone.
template <class Real, bool with_first, class Rows>
void sum_along(Extent extent, const Rows& row, double* first, double* second) {
  constexpr int kBatch = kLanes<Real>;
  constexpr int64_t kChunk = 16 * kChains * kLanes<Real>;
  constexpr int kChunksInFlight = 12;
  Vec<Real> firsts[kBatch], seconds[kBatch];
  for (int r = static_cast<int>(smaller(extent.rows, kBatch)); r < kBatch; ++r) {
    firsts[r] = seconds[r] = Vec<Real>{};
  }
  for (int64_t top = 0; top < extent.rows; top += kBatch) {
    const int count = static_cast<int>(smaller(kBatch, extent.rows - top));
    int in_flight = 0;
    for (int64_t depth = 0; depth < extent.depth; ++depth) {
      for (int64_t begin = 0; begin < extent.width; begin += kChunk) {
        const int64_t end = smaller(begin + kChunk, extent.width);
        auto for_each_row = [&](auto sum_row) {
          for (int r = 0; r < count; ++r) {
            auto sums = sum_row(row(depth, top + r));
            if constexpr (with_first) firsts[r] = in_flight ? firsts[r] + sums.first : sums.first;
            seconds[r] = in_flight ? seconds[r] + sums.second : sums.second;
          }
        };
        if (extent.width <
            kLanes<Real>) {  // a loop over one vector would cost more than the vector
          for_each_row([&](auto terms) {
            Sums<Real, with_first> sums;
            sums.add(terms, 0, static_cast<int>(extent.width));
            return sums;
          });
        } else {
          for_each_row([&](auto terms) { return sum_chunk<Real, with_first>(terms, begin, end); });
        }
        const bool is_last = end == extent.width && depth + 1 == extent.depth;
        if (++in_flight < kChunksInFlight && !is_last) continue;
        if constexpr (with_first) add_to(first + top, sum_each(firsts), count);
        add_to(second + top, sum_each(seconds), count);
        in_flight = 0;
      }
    }
  }
}

// Adds each column's sums to first and second, a strip of columns at a time in registers.
template <class Real, bool with_first, class Rows>
void sum_across(Extent extent, const Rows& row, double* first, double* second) {
  for (int64_t top = 0; top < extent.rows; top += kRowsInFlight) {
    const int64_t bottom = smaller(top + kRowsInFlight, extent.rows);
    auto sum_strip = [&](int64_t left, auto vectors, auto lanes) {
      constexpr int kVectors = decltype(vectors)::value;
      Sums<Real, with_first> sums[kVectors];
      for (int64_t r = top; r < bottom; ++r) {
        auto terms = row(0, r);
#pragma GCC unroll 4
        for (int k = 0; k < kVectors; ++k) sums[k].add(terms(left + k * kLanes<Real>, lanes));
      }
#pragma GCC unroll 4
      for (int k = 0; k < kVectors; ++k) {
        if constexpr (with_first) add_to(first + left + k * kLanes<Real>, sums[k].first, lanes);
        add_to(second + left + k * kLanes<Real>, sums[k].second, lanes);
      }
    };
    int64_t left = 0;
    for (; left + kChains * kLanes<Real> <= extent.width; left += kChains * kLanes<Real>) {
      sum_strip(left, std::integral_constant<int, kChains>{}, Full{});
    }
    for_each_vector<Real>(left, extent.width, [&](int64_t i, auto lanes) {
      sum_strip(i, std::integral_constant<int, 1>{}, lanes);
    });
  }
}

template <class Real, bool across, bool with_first, class Rows>
void add_sums(Extent extent, const Rows& row, double* first, double* second) {
  if constexpr (across) {
    sum_across<Real, with_first>(extent, row, first, second);
  } else {
    sum_along<Real, with_first>(extent, row, first, second);
  }
}

template <class Real, bool across, bool with_first, class Rows>
void find_sums(Extent extent, const Rows& row, double* first, double* second) {
  for_each_vector<double>(0, across ? extent.width : extent.rows, [&](int64_t i, auto lanes) {
    store(first + i, Doubles{}, lanes);
    store(second + i, Doubles{}, lanes);
  });
  add_sums<Real, across, with_first>(extent, row, first, second);
}

}  // namespace pynorm::cpu::PYNORM_ISA
