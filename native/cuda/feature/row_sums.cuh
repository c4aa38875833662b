// What the plain and the fused backward kernels for rows share: their teams, and the running sums
// for dweight and dbias, which stay in registers.
#pragma once

#include "feature.cuh"

namespace pynorm::cuda {

// A thread's part of a row. It is sized so that five such arrays fit in 128 registers, with some to
// spare. A fused kernel that works value by value takes only two, since its stages are too long to
// unroll further.
template <class A>
constexpr int packs_per_thread =
    A::fused && A::width == 1 ? 2 : 64 / sizeof(typename A::Real) / A::width;
template <class A>
using RowPart = typename A::Real[packs_per_thread<A>][A::width];

template <class A>
constexpr bool has_row_in_flight = A::aligned || A::fused;

// Loads that do not go through shared memory need more registers.
template <class A>
constexpr int largest_row_block = has_row_in_flight<A> ? largest_block : 384;

// From a thread's sums of g and of g * x̂ to its row's correction. Returns false in Step::reduce,
// which only leaves the sums for a merge.
template <class Real>
__device__ __forceinline__ bool find_correction(Team<Real, 2>& team, const FeaturePlan& plan,
                                                Step step, const GradientPlan<Real>& gradient,
                                                int64_t row, bool exists, Real (&sums)[2],
                                                bool is_clamped, Correction<Real>& correct) {
  if (step == Step::apply) {
    if (exists) correct = gradient.corrections[row];
  } else {
    team.sum(sums);
    correct = gradient.corrector(sums, is_clamped);
  }
  if (step == Step::reduce && exists && team.member() == 0) {
    gradient.parts.store(row * plan.teams.parts.value() + team.part, sums);
  }
  return step != Step::reduce;
}

// Adds up the sums of a block's teams through shared memory, and stores them as one partial row.
template <class A, class Real>
__device__ __forceinline__ void store_partial_row(RowPart<A>& sums, Real* row, int64_t length,
                                                  const Team<Real, 2>& team, const Teams& teams) {
  using Sums = Pack<Real, A::width>;
  constexpr int packs = packs_per_thread<A>;
  const unsigned members = teams.members, apart = max(teams.members, warp_size);
  auto* const staged = reinterpret_cast<Sums*>(team.other_shared_memory());
  auto flat = bits_as<Pack<Real, packs * A::width>>(sums);
  warp_sum(flat.values, members < warp_size ? warp_size - members : 0);
  __syncthreads();
#pragma unroll
  for (int k = 0; k < packs; ++k) {
    staged[k * blockDim.x + threadIdx.x] = Sums::from(flat.values + k * A::width);
  }
  __syncthreads();
  // Adjacent threads take adjacent columns.
#pragma unroll 1
  for (int k = 0; k < packs; ++k) {
    const int64_t first = (k * teams.lanes() + int64_t{team.part} * members) * A::width;
    const Real* const of_round = staged[k * blockDim.x].values;
#pragma unroll 1
    for (unsigned i = threadIdx.x; i < members * A::width && first + i < length; i += blockDim.x) {
      Real total = of_round[i];
#pragma unroll 1
      for (unsigned t = apart; t < blockDim.x; t += apart) total += of_round[t * A::width + i];
      row[first + i] = total;
    }
  }
}

template <class A, class Real>
__device__ __forceinline__ void store_partial_rows(RowPart<A>& dbias, RowPart<A>& dweight,
                                                   const FeatureBackward& problem,
                                                   const FeaturePlan& plan,
                                                   const GradientPlan<Real>& gradient,
                                                   const Team<Real, 2>& team) {
  const int64_t length = problem.shape.reduced;
  if (Real* const partials = gradient.parameters.dy) {
    store_partial_row<A>(dbias, partials + team.batch * length, length, team, plan.teams);
  }
  if (Real* const partials = gradient.parameters.dy_normalized) {
    store_partial_row<A>(dweight, partials + team.batch * length, length, team, plan.teams);
  }
}

template <class A>
Teams plan_row_teams(const FeatureShape& shape, size_t shared_bytes_per_thread,
                     const Device& device) {
  int largest = largest_row_block<A>;
  while (largest * (shared_bytes_per_thread + 8) > size_t(device.shared_bytes)) {
    largest -= 4 * warp_size;
  }
  // Without a row in flight, several small blocks per multiprocessor hide each other's load
  // latency.
  const int block = std::min<int>(has_row_in_flight<A> ? launch_table.row_gradient_block
                                                       : launch_table.unaligned_gradient_block,
                                  largest);
  const int part =
      has_row_in_flight<A> ? std::min<int>(launch_table.row_gradient_part, largest) : block;
  const int cluster = std::min<int>(launch_table.cluster, device.max_cluster);

  TeamShape team{lanes_for<A>(shape.reduced, packs_per_thread<A>)};
  if (team.lanes > (has_row_in_flight<A> ? std::min<int>(launch_table.largest_lone_block, largest)
                                         : largest / 2)) {
    team.split = team.lanes > cluster * largest;
    team.parts = ceil_div(team.lanes, part);
    if (!team.split) team.parts = std::min<int64_t>(team.parts, cluster);
  }
  // Large blocks leave fewer partial rows, but a call with few rows is better spread over the
  // device in small blocks.
  const int64_t rows = shape.outer * shape.inner;
  const int64_t spread = round_up(ceil_div(rows, device.multiprocessors) * team.span(), warp_size);
  return {rows, team, static_cast<int>(std::min<int64_t>(spread, block))};
}

// Beyond this many rows for a team, rounding in its running sums could near the accuracy bound.
inline int64_t most_summed_rows(DType dtype) { return size_of_float(dtype) == 2 ? 1024 : 64; }

// The fewest partial rows that keep the device full, with whole waves of blocks that have equal
// shares.
inline int64_t count_partial_rows(const Teams& teams, int64_t resident_blocks, DType dtype) {
  const int64_t wave = std::max<int64_t>(resident_blocks / teams.parts.value(), 1);
  const int64_t rows = round_up(ceil_div(teams.batches, most_summed_rows(dtype)), wave);
  return ceil_div(teams.batches, ceil_div(teams.batches, rows));
}

}  // namespace pynorm::cuda
