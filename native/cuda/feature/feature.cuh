// How layer, RMS and L2 norm map their threads to an array, the same way in both directions.
//
// Rows: a team per row, with adjacent lanes on adjacent packs. Columns: a team per pack of adjacent
// statistics, with several teams side by side. Either way a warp reads adjacent memory.
#pragma once

#include <initializer_list>

#include "cuda/device/stage_math.cuh"
#include "cuda/device/tile_teams.cuh"
#include "cuda/runtime/merge.cuh"

namespace pynorm::cuda {

// The stages that the kernels have. Forward, a plain kernel has either a bias or a weight offset,
// not both.
constexpr Stages plain_feature_stages =
    Stages::add | Stages::clamp | kAffine | Stages::broadcast | Stages::from_output;
constexpr Stages fused_feature_stages = plain_feature_stages | kGates | kActivations |
                                        Stages::parameter_sets | Stages::parameters_per_statistic |
                                        Stages::cast | Stages::quantize | Stages::copy_dx;

template <class A>
using FeatureActivator = Activator<A, kActivations>;

struct FeaturePlan {
  PYNORM_PLANNING FeaturePlan(const FeatureShape& shape, int width, const Teams& teams)
      : teams(teams),
        rounds(shape.reduced, shape.rows ? width : 1, teams.lanes()),
        teams_per_outer(teams.count / shape.outer) {}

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
      // A padding team past the last column.
      if (A::fused && left <= 0) share.packs = owned.count = 0;
      share.usual = share.last = A::unaligned && left < A::width ? left : A::width;
      owned = {outer_ * shape.inner + inner_, owned.count * share.usual, share.packs};
    }
  }

  // The element where this thread's first pack starts.
  __device__ __forceinline__ int64_t first_in(const FeatureOperand& operand) const {
    const int64_t first = Columns ? inner_ + position * operand.reduced_stride
                                  : inner_ * operand.inner_stride + position;
    return Columns || shape_.outer > 1 ? first + outer_ * operand.outer_stride : first;
  }

  __device__ __forceinline__ Line<A> line(const FeatureOperand& operand) const {
    const auto reach = [](int64_t length, int64_t stride) {
      return stride > 0 ? (length - 1) * stride : 0;
    };
    const int64_t inner_stride = Columns ? 1 : operand.inner_stride;
    const int64_t reduced_stride = Columns ? operand.reduced_stride : 1;
    return {{operand.data, operand.dtype},
            first_in(operand),
            step * reduced_stride,
            1 + reach(shape_.outer, operand.outer_stride) + reach(shape_.inner, inner_stride) +
                reach(shape_.reduced, reduced_stride)};
  }

  // For rows: this outer index's set of a parameter, or of its gradient.
  __device__ __forceinline__ Line<A> line(Vector parameter, int64_t stride) const {
    return {parameter, outer_ * stride + position, step, 0};
  }

  // Whether each statistic has its own parameters. A thread must then have a single statistic, so
  // columns are taken one by one.
  __device__ __forceinline__ static bool has_own_parameters(const FeatureProblem& problem) {
    return A::fused && statistics == 1 && problem.has(Stages::parameters_per_statistic);
  }

  __device__ __forceinline__ void prefetch(const FeatureProblem& problem,
                                           const Parameter& parameter) const {
    if (!parameter.data || has_own_parameters(problem)) return;
    const Line<A> values = line(parameter, parameter.stride);
#pragma unroll 1
    for (int round = 0; round < share.packs; ++round) prefetch_to_l2(values.address(round));
  }

  // The values of a parameter that go with a pack: one for each slot, or for columns one for all.
  __device__ __forceinline__ auto values_of(const FeatureProblem& problem,
                                            const Parameter& parameter, int round,
                                            typename A::Real if_absent) const {
    using Values = Pack<typename A::Real, A::width / statistics>;
    if (has_own_parameters(problem)) {
      const Vector own = round < share.packs ? Vector{parameter} : Vector{};
      return pack_of_all<Values>(Scalar(own, owned.first).as(if_absent));
    }
    if constexpr (Columns) {
      const int64_t index = (A::fused ? outer_ * parameter.stride : 0) + position + round * step;
      return Values{
          {Scalar(round < share.packs ? Vector{parameter} : Vector{}, index).as(if_absent)}};
    } else {
      return parameter.data ? line(parameter, parameter.stride)[round]
                            : pack_of_all<Values>(if_absent);
    }
  }

  __device__ __forceinline__ int64_t inner() const { return inner_; }

  Share share;
  Owned owned;
  int64_t position, step;  // along the reduced axis: of the first round, and between rounds

 private:
  const FeatureShape& shape_;
  int64_t outer_ = 0, inner_;
};

using FeatureOperands = std::initializer_list<FeatureOperand>;

// Calls function(Tag<Access>{}) with the fastest plain access that suits x and the other arrays.
// Whether values come in packs never depends on their alignment.
template <class Function>
void with_feature_access(const FeatureProblem& problem, FeatureOperands operands,
                         Function function) {
  const FeatureShape& shape = problem.shape;
  const int64_t width = pack_bytes / size_of_float(problem.x.dtype);
  const int64_t adjacent = shape.rows ? shape.reduced : shape.inner;
  const int64_t apart = shape.rows ? shape.inner : shape.reduced;
  const bool in_packs = adjacent % width == 0 || adjacent >= launch_table.shortest_unaligned;
  const auto is_aligned = [&](const FeatureOperand& operand) {
    const int64_t stride = shape.rows ? operand.inner_stride : operand.reduced_stride;
    return !misalignment(operand.data) && (shape.outer == 1 || operand.outer_stride % width == 0) &&
           (apart == 1 || stride % width == 0);
  };
  const bool aligned = adjacent % width == 0 && is_aligned(problem.x) &&
                       std::all_of(operands.begin(), operands.end(), is_aligned);
  with_access(problem.x.dtype,
              !in_packs ? Packing::one_by_one
              : aligned ? Packing::aligned
                        : Packing::unaligned,
              function);
}

// Like with_feature_access(), for a fused kernel. It uses packs only if they divide `run` values
// evenly.
template <class Problem, class Function>
void with_fused_feature_access(const Problem& problem, FeatureOperands operands, int64_t run,
                               Function function) {
  require_stages(problem.pipeline.stages, fused_feature_stages, "the CUDA kernels");
  const bool has_float64 = std::any_of(operands.begin(), operands.end(), [](const auto& operand) {
    return operand.data && operand.dtype == DType::float64;
  });
  // The backward pass must compute in the same precision as the forward pass, or ReLU's argument
  // could change its sign.
  const bool follows_y =
      std::is_same_v<Problem, FeatureBackward> && problem.has(kKinkedActivations);
  const bool widens = follows_y ? problem.pipeline.y_dtype == DType::float64 : has_float64;
  const bool in_packs = run % FusedPacks::width == 0 && !has_float64 &&
                        (problem.shape.rows || !problem.has(Stages::parameters_per_statistic));
  with_fused_access(widens ? DType::float64 : problem.x.dtype, in_packs, function);
}

// A thread of the column kernels has a statistic for each value of a pack, and therefore needs many
// registers.
constexpr int largest_column_block = 256;

template <class A>
using ColumnTeam = Team<typename A::Real, 2 * A::width>;

// Plans a column kernel whose tiles take `bytes_per_round` and have about `rounds` rounds. With
// `outers_apart`, teams that are side by side all have the same outer index.
template <class A>
FeaturePlan plan_columns(const FeatureShape& shape, size_t bytes_per_round, int rounds,
                         const Device& device, bool outers_apart = false) {
  const int64_t across = ceil_div(shape.inner, A::width);
  const int side_by_side = std::min<int64_t>(
      next_power_of_two(across), A::width == 1 ? warp_size : launch_table.teams_side_by_side);
  const int64_t count = shape.outer * round_up(across, outers_apart ? side_by_side : 1);
  const TileNeeds needs{
      rounds_to_fill<A>(rounds, shape.outer * shape.inner * shape.reduced, device),
      bytes_per_round,
      side_by_side,
      largest_column_block,
      false,
      fills_device(count / side_by_side, device)};
  const auto lanes = [&](int more) { return ceil_div(shape.reduced, more); };
  return {shape, A::width, plan_tile_teams(ColumnTeam<A>::grid, count, needs, device, lanes).teams};
}

// Calls launch(problem, statistics) for each step of a forward call, with the merge between.
template <class Real, class Launch>
void run_forward_steps(FeatureForward problem, const FeaturePlan& plan, const Queue& queue,
                       Workspace& workspace, Launch launch) {
  const FeatureShape& shape = problem.shape;
  StatisticsPlan<Real> statistics({problem.scaling, problem.mean, problem.rstd}, shape.reduced);
  if (plan.teams.split) {
    const ChannelShape partials = plan.partials(shape);
    std::tie(statistics.partials, statistics.normalizers) =
        take_arrays<Moments, Normalizer<Real>>(workspace, entries(partials), partials.samples);
    statistics.step = Step::reduce;
    launch(problem, statistics);
    merge_moments(statistics, partials, shape.reduced, queue);
    if (problem.residual.data) {  // the total is written already, perhaps over x
      problem.x = problem.total;
      problem.residual = {};
    }
    statistics.step = Step::apply;
  }
  launch(problem, statistics);
}

PYNORM_INLINE bool has_full_result(const FeatureBackward& problem) {
  return problem.dx.data || problem.dgate.data;
}

// Whether a backward call needs each statistic's sums: for its Correction, or as the gradients of
// its own parameters. With such parameters the sums, and so the Correction, lack the weight.
PYNORM_INLINE bool sums_statistics(const FeatureBackward& problem) {
  return has_full_result(problem) || problem.has(Stages::parameters_per_statistic);
}

// What the host prepares for a backward call, with the arrays that pass between its launches.
template <class Real>
struct GradientPlan {
  // `partial_rows` is the number of rows of partial sums for dweight and dbias.
  GradientPlan(const FeatureBackward& problem, const FeaturePlan& plan, int64_t partial_rows,
               Workspace& workspace)
      : corrector(problem.scaling),
        weight_offset(static_cast<Real>(problem.weight.data ? problem.weight_offset : 1)) {
    const FeatureShape& shape = problem.shape;
    const int64_t per_parameter =
        problem.has(Stages::parameters_per_statistic) ? 0 : partial_rows * shape.reduced;
    const int64_t split =
        plan.teams.split && sums_statistics(problem) ? shape.outer * shape.inner : 0;
    const int64_t per_sum = split * plan.teams.parts.value();
    std::tie(parameters.dy, parameters.dy_normalized, parts.dy, parts.dy_normalized, corrections) =
        take_arrays<Real, Real, Real, Real, Correction<Real>>(
            workspace, problem.dbias.data ? per_parameter : 0,
            problem.dweight.data ? per_parameter : 0, per_sum, per_sum, split);
  }

  Corrector<Real> corrector;
  Real weight_offset;             // 1 if there is no weight, which is then read as zeros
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
    SumsOutput<Real> output{{}, {}, gradient.corrections, problem.scaling, problem.rstd};
    if (problem.has(Stages::parameters_per_statistic)) {
      output.dweight = problem.dweight, output.dbias = problem.dbias;
    }
    launch(Step::reduce);
    merge_sums<Real>({{gradient.parts, plan.partials(problem.shape), output}}, queue);
  }
  launch(plan.teams.split ? Step::apply : Step::whole);
  if (!gradient.parameters) return;
  merge_sums<Real>({{gradient.parameters, parameter_partials, {problem.dweight, problem.dbias}}},
                   queue);
}

}  // namespace pynorm::cuda
