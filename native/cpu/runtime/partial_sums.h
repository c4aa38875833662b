// What the reductions of separate tiles find, and how that is put together.
#pragma once

#include "tile.h"

namespace pynorm::cpu {

// Per statistic: the mean and m2 of `count` values (kMoments), or two sums (kGradientSums).
struct PartialSums {
  double *first, *second;
  double count;
};

// Merges every stride-th statistic of `other` into the `statistics` of `total`.
inline void absorb(Operation operation, PartialSums& total, const PartialSums& other,
                   int64_t statistics, int64_t stride = 1) {
  const double count = total.count, other_count = other.count;
  for (int64_t i = 0; i < statistics; ++i) {
    const double first = other.first[i * stride], second = other.second[i * stride];
    if (operation == kMoments) {
      const Moments merged =
          merge({count, total.first[i], total.second[i]}, {other_count, first, second});
      total.first[i] = merged.mean;
      total.second[i] = merged.m2;
    } else {
      total.first[i] += first;
      total.second[i] += second;
    }
  }
  total.count += other_count;
}

}  // namespace pynorm::cpu
