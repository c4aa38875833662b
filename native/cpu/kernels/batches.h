// What kForward and kBackward do between a batch's sums and its results.
#pragma once

#include "cpu/runtime/tile.h"
#include "cpu/simd/formats.h"

namespace pynorm::cpu::PYNORM_ISA {

inline void copy_statistics(const double* from, int64_t count, double* to) {
  for_each_vector<double>(0, count, [&](int64_t i, auto lanes) {
    store(to + i, load<Doubles>(from + i, Full{}), lanes);
  });
}

inline Doubles rstd_of(Scaling scaling, Doubles m2) {
  return scaling.rstd(m2, [](Doubles v) { return square_root(v); });
}

// Gives each of `count` rows the value of its group. `to` has room for a whole last vector.
template <class ValueOf>
void spread(int64_t count, int64_t group, double* to, ValueOf value_of) {
  for (int64_t begin = 0, index = 0; begin < count; begin += group, ++index) {
    const Doubles value = splat(value_of(index));
    for (int64_t i = 0; i < group; i += kLanes<double>) store(to + begin + i, value, Full{});
  }
}

inline double weighted_sum(const double* sums, const double* weight, int64_t count) {
  Doubles total{};
  for_each_vector<double>(0, count, [&](int64_t i, auto lanes) {
    total += load<Doubles>(sums + i, lanes) * load<Doubles>(weight + i, lanes);
  });
  return fold_lanes(total, [](auto a, auto b) { return a + b; });
}

// See Kernels::weigh. `to` has room for a whole last vector.
inline void weigh(const double* sums, const double* weight, int64_t count, int64_t group,
                  double* to) {
  if (group > 1) {
    return spread(count, group, to, [&](int64_t index) {
      return weighted_sum(sums + index * group, weight + index * group, group);
    });
  }
  for_each_vector<double>(0, count, [&](int64_t i, auto lanes) {
    store(to + i, load<Doubles>(sums + i, lanes) * load<Doubles>(weight + i, lanes), Full{});
  });
}

}  // namespace pynorm::cpu::PYNORM_ISA
