// The step between reducing and applying: partial results become statistics and parameter
// gradients, in float64 and in a fixed order.
//
// Partial results form a small array with a ChannelShape of its own, so one kernel merges the
// blocks of a wide row, the channels of a group, and the samples of a batch.
#pragma once

#include "statistics.cuh"

namespace pynorm::cuda {

// Partial sums of dy and of dy * x̂. An array that nobody needs is null.
template <class Real>
struct PartialSums {
  Real *dy = nullptr, *dy_normalized = nullptr;

  PartialSums() = default;
  PartialSums(int64_t count, bool with_dy, bool with_normalized, Workspace& workspace) {
    Real* const memory = workspace.take<Real>(count * (with_dy + with_normalized));
    if (with_dy) dy = memory;
    if (with_normalized) dy_normalized = memory + count * with_dy;
  }

  __device__ __forceinline__ void store(int64_t index, Real sum, Real normalized_sum) const {
    if (dy) dy[index] = sum;
    if (dy_normalized) dy_normalized[index] = normalized_sum;
  }
};

// What merged sums become. Any array may be absent.
template <class Real>
struct SumsOutput {
  // Each group's sums. Not together with a weight per channel.
  ParameterGradient dweight{}, dbias{};
  // Each group's correction, from its sums with every channel multiplied by its weight.
  Correction<Real>* corrections = nullptr;
  Scaling scaling{};
  const double* rstd = nullptr;
  Vector weight{};
  bool weight_per_group = false;
};

// With an exchange, the groups are batch norm's channels, and the results are those of all ranks.
void merge_moments(const Moments* partials, const ChannelShape& shape, const StatisticsOutput&,
                   Exchange*, const Queue&, Workspace&);

// `count` is this rank's number of values per channel. Parameter gradients stay this rank's own.
template <class Real>
void merge_sums(PartialSums<Real> partials, const ChannelShape& shape, const SumsOutput<Real>&,
                Exchange*, int64_t count, const Queue&, Workspace&);

template <class Real>
void merge_sums(PartialSums<Real> partials, const ChannelShape& shape,
                const SumsOutput<Real>& output, const Queue& queue, Workspace& workspace) {
  merge_sums(partials, shape, output, nullptr, 0, queue, workspace);
}

// Makes the running statistics of `channels` channels the ones to normalize with.
void freeze_statistics(int64_t channels, const StatisticsOutput&, const Queue&);

}  // namespace pynorm::cuda
