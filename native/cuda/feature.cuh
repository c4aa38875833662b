// How layer, RMS and L2 norm lay their threads over an array, the same way in both directions.
//
// Rows: a team per row, with adjacent lanes on adjacent packs. Columns: a team per pack of adjacent
// statistics, with several teams abreast. Either way a warp reads adjacent memory.
#pragma once

#include <initializer_list>

#include "merge.cuh"
#include "tile_teams.cuh"

namespace pynorm::cuda {

struct FeaturePlan {
  FeaturePlan(const FeatureShape& shape, int width, const Teams& teams)
      : teams(teams),
        rounds(shape.reduced, shape.rows ? width : 1, teams.lanes()),
        teams_per_outer(shape.rows ? shape.inner : ceil_div(shape.inner, width)) {}

  // The shape of one partial result for each statistic and part of a split team.
  ChannelShape partials(const FeatureShape& shape) const {
    return {shape.outer * shape.inner, 1, 1, teams.parts.value(), 1};
  }

  Teams teams;
  Rounds rounds;
  Divisor teams_per_outer;
};

// A thread's place in the array.
template <class A, bool Columns>
class FeaturePlace {
 public:
  static constexpr int statistics = Columns ? A::width : 1;

  template <class Lane>
  __device__ __forceinline__ FeaturePlace(const FeatureShape& shape, const FeaturePlan& plan,
                                          int64_t team, Lane lane)
      : share(plan.rounds.share(lane, team < plan.teams.count)),
        position(lane * (A::width / statistics)),
        step(static_cast<Lane>(plan.rounds.lanes) * (A::width / statistics)),
        shape_(shape),
        inner_(team) {
    if (shape.outer > 1) {
      const auto place = plan.teams_per_outer.divide(team);
      outer_ = place.quotient, inner_ = place.remainder;
    }
    owned = {team, team < plan.teams.count, share.values<A>()};
    if constexpr (Columns) {
      inner_ *= A::width;
      const int64_t left = shape.inner - inner_;
      share.usual = share.last = A::unaligned && left < A::width ? left : A::width;
      owned = {outer_ * shape.inner + inner_, owned.count * share.usual, share.packs};
    }
  }

  __device__ __forceinline__ Line<A> line(const FeatureOperand& operand) const {
    const auto reach = [](int64_t length, int64_t stride) {
      return stride > 0 ? (length - 1) * stride : 0;
    };
    const int64_t inner_stride = Columns ? 1 : operand.inner_stride;
    const int64_t reduced_stride = Columns ? operand.reduced_stride : 1;
    int64_t first = inner_ * inner_stride + position * reduced_stride;
    if (Columns || shape_.outer > 1) first += outer_ * operand.outer_stride;
    return {{operand.data, operand.dtype},
            first,
            step * reduced_stride,
            1 + reach(shape_.outer, operand.outer_stride) + reach(shape_.inner, inner_stride) +
                reach(shape_.reduced, reduced_stride)};
  }

  __device__ __forceinline__ int64_t inner() const { return inner_; }

  Share share;
  Owned owned;
  int64_t position, step;  // along the reduced axis: of the first round, and between rounds

 private:
  const FeatureShape& shape_;
  int64_t outer_ = 0, inner_;
};

// Calls function(Tag<Access>{}) with the fastest access that suits x and the other arrays given.
// Whether values come in packs never depends on their alignment.
template <class Function>
void with_feature_access(const FeatureProblem& problem,
                         std::initializer_list<FeatureOperand> operands, Function function) {
  const FeatureShape& shape = problem.shape;
  const int64_t width = pack_bytes / size_of_float(problem.x.dtype);
  const int64_t adjacent = shape.rows ? shape.reduced : shape.inner;
  const int64_t apart = shape.rows ? shape.inner : shape.reduced;
  bool in_packs = adjacent % width == 0 || adjacent >= launch_table.shortest_unaligned;
  bool aligned = adjacent % width == 0;
  DType dtype = problem.x.dtype;
  const auto consider = [&](const FeatureOperand& operand) {
    if (!operand.data) return;
    in_packs &= operand.dtype == problem.x.dtype;
    if (operand.dtype == DType::float64) dtype = DType::float64;
    aligned &=
        !misalignment(operand.data) && (shape.outer == 1 || operand.outer_stride % width == 0) &&
        (apart == 1 || (shape.rows ? operand.inner_stride : operand.reduced_stride) % width == 0);
  };
  consider(problem.x);
  for (const FeatureOperand& operand : operands) consider(operand);
  with_access(dtype,
              !in_packs ? Packing::one_by_one
              : aligned ? Packing::aligned
                        : Packing::unaligned,
              function);
}

// A thread of the column kernels has a statistic for each value of a pack, and so many registers.
constexpr int largest_column_block = 256;

template <class A>
using ColumnTeam = Team<typename A::Real, 2 * A::width>;

// For a kernel that keeps so many `arrays` on chip, in tiles of about so many `packs`.
template <class A>
FeaturePlan plan_columns(const FeatureShape& shape, int arrays, int packs, const Device& device) {
  const int64_t across = ceil_div(shape.inner, A::width), count = shape.outer * across;
  const int abreast = std::min<int64_t>(next_power_of_two(across),
                                        A::width == 1 ? warp_size : launch_table.columns_abreast);
  const TileNeeds needs{
      rounds_to_fill<A>(rounds_for<A>(packs), shape.outer * shape.inner * shape.reduced, device),
      arrays * sizeof(typename A::Held),
      abreast,
      largest_column_block,
      false,
      fills_device(count / abreast, device)};
  const auto lanes = [&](int rounds) { return ceil_div(shape.reduced, rounds); };
  return {shape, A::width, plan_tile_teams<ColumnTeam<A>>(count, needs, device, lanes).teams};
}

// What the host prepares for a backward call, with the arrays that pass between its launches.
template <class Real>
struct GradientPlan {
  // The parameters' gradients have so many `partial_rows`.
  GradientPlan(const FeatureBackward& problem, const FeaturePlan& plan, int64_t partial_rows,
               Workspace& workspace)
      : corrector(problem.scaling),
        weight_offset(static_cast<Real>(problem.weight.data ? problem.weight_offset : 1)),
        partial_rows(partial_rows) {
    const FeatureShape& shape = problem.shape;
    const int64_t per_parameter = partial_rows * shape.reduced;
    const int64_t split = plan.teams.split && problem.dx.data ? shape.outer * shape.inner : 0;
    const int64_t per_sum = split * plan.teams.parts.value();
    std::tie(parameters.dy, parameters.dy_normalized, parts.dy, parts.dy_normalized, corrections) =
        take_arrays<Real, Real, Real, Real, Correction<Real>>(
            workspace, problem.dbias.data ? per_parameter : 0,
            problem.dweight.data ? per_parameter : 0, per_sum, per_sum, split);
  }

  Corrector<Real> corrector;
  Real weight_offset;  // an absent weight is read as zeros
  int64_t partial_rows;
  PartialSums<Real> parameters;   // for dbias and dweight
  PartialSums<Real> parts;        // of split teams: written by Step::reduce
  Correction<Real>* corrections;  // of split teams: read by Step::apply
};

// Calls launch(step) for each step of a backward call, with the merges between and after.
template <class Real, class Launch>
void run_backward_steps(const FeatureBackward& problem, const FeaturePlan& plan,
                        const GradientPlan<Real>& gradient, const ChannelShape& parameter_partials,
                        const Queue& queue, Launch launch) {
  if (gradient.corrections) {
    launch(Step::reduce);
    merge_sums<Real>({{gradient.parts,
                       plan.partials(problem.shape),
                       {{}, {}, gradient.corrections, problem.scaling, problem.rstd}}},
                     queue);
  }
  launch(plan.teams.split ? Step::apply : Step::whole);
  if (!gradient.parameters) return;
  merge_sums<Real>({{gradient.parameters, parameter_partials, {problem.dweight, problem.dbias}}},
                   queue);
}

}  // namespace pynorm::cuda
