// The step between reducing and applying. Partial results are added in float64 and in a fixed
// order, and become statistics, parameter gradients, and coefficients that are ready to apply.
//
// Partial results form a small array with a ChannelShape of its own, so one kernel merges the
// blocks of a wide row, the channels of a group, and the samples of a batch.
#pragma once

#include <tuple>
#include <vector>

#include "cuda/device/moments.cuh"

namespace pynorm::cuda {

// Arrays of these types and lengths from one allocation. An empty one is null.
template <class... T, class... Lengths>
std::tuple<T*...> take_arrays(Workspace& workspace, Lengths... lengths) {
  const auto bytes = [](int64_t length, size_t size) { return round_up(length * size, 64); };
  char* next = workspace.take<char>((bytes(lengths, sizeof(T)) + ...));
  const auto take = [&](int64_t size) { return size ? (next += size) - size : nullptr; };
  return {reinterpret_cast<T*>(take(bytes(lengths, sizeof(T))))...};
}

inline int64_t entries(const ChannelShape& shape) {
  return shape.samples * shape.groups * shape.values_per_group();
}

// Partial sums of dy and of dy * x̂. An array that nobody needs is null.
template <class Real>
struct PartialSums {
  Real *dy = nullptr, *dy_normalized = nullptr;

  PYNORM_INLINE explicit operator bool() const { return dy || dy_normalized; }

  __device__ __forceinline__ Pack<Real, 2> load(int64_t index) const {
    return {{dy ? dy[index] : 0, dy_normalized ? dy_normalized[index] : 0}};
  }

  __device__ __forceinline__ void store(int64_t index, const Real (&sums)[2]) const {
    if (dy) dy[index] = sums[0];
    if (dy_normalized) dy_normalized[index] = sums[1];
  }
};

// What each group's sums become. Any array may be absent.
template <class Real>
struct SumsOutput {
  // These cannot be combined with a weight per channel.
  ParameterGradient dweight{}, dbias{};
  // Computed from the sums after each channel has been multiplied by its weight.
  Correction<Real>* corrections = nullptr;
  Scaling scaling{};
  const double* rstd = nullptr;
  Parameter weight{};
  Real weight_offset = 0;
  bool weight_per_group = false;
};

template <class Real>
struct SumsToMerge {
  PartialSums<Real> partials;
  ChannelShape shape;
  SumsOutput<Real> output;
};

__device__ __forceinline__ void store_gradient(const ParameterGradient& gradient, int64_t index,
                                               double value) {
  if (!gradient.data) return;
  write(gradient, index, gradient.accumulate ? read<double>(gradient, index) + value : value);
}

template <class Real>
PYNORM_SLOW_PATH void store_gradients(ParameterGradient dbias, ParameterGradient dweight,
                                      int64_t index, Real sum, Real normalized_sum) {
  store_gradient(dbias, index, sum), store_gradient(dweight, index, normalized_sum);
}

// The other ranks of a batch norm, whose groups are channels.
struct Ranks {
  // Room for this rank's message, followed by every rank's.
  static int64_t message_values(const ChannelProblem& problem) {
    return problem.exchange ? (1 + problem.exchange->size()) * (1 + 2 * problem.shape.groups) : 0;
  }

  Exchange* exchange = nullptr;
  double* messages = nullptr;
};

// Fills the plan's output and normalizers from its partials. `count` is this rank's number of
// values per statistic.
template <class Real>
void merge_moments(const StatisticsPlan<Real>&, const ChannelShape& partials, int64_t count,
                   const Queue&, Ranks = {});

// Up to three merges in one launch. With `Ranks`, the first merge's corrections cover all ranks.
// Parameter gradients are always this rank's share alone.
template <class Real>
void merge_sums(const std::vector<SumsToMerge<Real>>&, const Queue&, Ranks = {}, int64_t count = 0);

// Fills the plan's output and normalizers from the running statistics.
template <class Real>
void freeze_statistics(const StatisticsPlan<Real>&, int64_t channels, const Queue&);

}  // namespace pynorm::cuda
