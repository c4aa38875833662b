// How layer, RMS and L2 norm lay their threads over an array, the same way in both directions.
//
// Rows: a team per row, with adjacent lanes on adjacent packs. Columns: up to 32 teams interleaved,
// with adjacent lanes on adjacent statistics. Either way a warp reads adjacent memory.
#pragma once

#include <initializer_list>

#include "merge.cuh"

namespace pynorm::cuda {

struct FeaturePlan {
  template <class A>
  FeaturePlan(Tag<A>, const FeatureShape& shape, TeamLimits limits)
      : teams(plan_teams<A>(shape, limits)),
        deal(shape.reduced / A::width, teams.lanes()),
        inner(shape.inner) {}

  __device__ __forceinline__ Line line(const FeatureOperand& operand, int64_t statistic) const {
    const Division place = inner.divide(statistic);
    return {{operand.data, operand.dtype},
            place.quotient * operand.outer_stride + place.remainder * operand.inner_stride,
            operand.reduced_stride};
  }

  // The shape of one partial result per block of each split team.
  ChannelShape partials() const { return {teams.count, 1, 1, teams.parts.value(), 1}; }

  Teams teams;
  Deal deal;
  Divisor inner;

 private:
  template <class A>
  static Teams plan_teams(const FeatureShape& shape, TeamLimits limits) {
    const int64_t count = shape.outer * shape.inner;
    if (shape.rows) return {count, lanes_for_line<A>(shape.reduced), 1, limits};
    const int interleaved = std::min<int64_t>(next_power_of_two(shape.inner), warp_size);
    return {count, ceil_div(shape.reduced, A::size), interleaved, limits};
  }
};

// Calls function(Tag<Access>{}) with the fastest access that suits x and the other arrays given.
// Forward, packs stay as they were stored, so more of them fit.
template <bool Forward, class Function>
void with_feature_access(const FeatureProblem& problem,
                         std::initializer_list<FeatureOperand> operands, Vector bias,
                         Function function) {
  const FeatureShape& shape = problem.shape;
  const int64_t per_pack = pack_bytes / size_of(problem.x.dtype);
  bool one_dtype = true;
  bool aligned = is_pack_aligned(problem.weight.data) && is_pack_aligned(bias.data);
  const auto consider = [&](const FeatureOperand& operand) {
    if (!operand.data) return;
    one_dtype &= operand.dtype == problem.x.dtype;
    aligned &= is_pack_aligned(operand.data) &&
               (shape.outer == 1 || operand.outer_stride % per_pack == 0) &&
               (shape.inner == 1 || operand.inner_stride % per_pack == 0);
  };
  consider(problem.x);
  for (const FeatureOperand& operand : operands) consider(operand);

  with_stored_type(one_dtype ? problem.x.dtype : DType::float64, [&](auto tag) {
    using Stored = typename decltype(tag)::type;
    if constexpr (!is_any_dtype<Stored>) {
      constexpr int width = pack_width<Stored>;
      constexpr int size = Forward ? stored_tile<Stored> : widened_tile<Stored>;
      if (shape.rows && shape.reduced % width == 0) {
        return aligned ? function(Tag<Access<Stored, width, size>>{})
                       : function(Tag<Access<Stored, width, size, false>>{});
      }
    }
    function(Tag<Singly<Stored>>{});
  });
}

template <class A>
__device__ __forceinline__ void apply_weight(const FeatureProblem& problem, const Tile<A>& tile,
                                             typename A::Real (&values)[A::size]) {
  using Real = typename A::Real;
  if (!problem.weight.data) return;
  const Real offset = static_cast<Real>(problem.weight_offset);
  tile.each_parameter(problem.weight, [&](int i, Real weight) { values[i] *= weight + offset; });
}

}  // namespace pynorm::cuda
