// Layer, RMS and L2 norm, forward. A team loads its row or its columns, takes the moments on chip
// and stores the result, so x crosses the memory bus once.
#include "cuda/runtime/operators.h"
#include "feature.cuh"

namespace pynorm::cuda {

// Weight and bias as a kernel reads them: aligned, and of one type. Either may be null.
template <class P>
struct Parameters {
  const P *weight, *bias;
  Widened<P> weight_offset;
  bool prefetch;
};

// The N values of a parameter that go with each of a thread's packs.
template <class P, int N>
class ParameterLine {
  using Values = Pack<P, N>;

 public:
  __device__ __forceinline__ ParameterLine(const P* values, Widened<P> if_absent, int64_t first,
                                           int64_t step)
      : first_(values + first), step_(step), exists_(values), if_absent_(if_absent) {}

  __device__ __forceinline__ void prefetch(int round) const {
    if (exists_) prefetch_to_l1(first_ + round * step_);
  }

  // For a pack of x with `count` values.
  __device__ __forceinline__ Values load(int round, int count) const {
    if (!exists_ || !count) return pack_of_all<Values>(if_absent_);
    if constexpr (N > 1) {
      if (count < N) return load_singly<P, N>(first_ + round * step_, count);
    }
    return load_whole<Values>(first_ + round * step_);
  }

 private:
  const P* first_;
  int64_t step_;
  bool exists_;
  Widened<P> if_absent_;
};

template <class Tile, bool Columns>
using ForwardTeam = Team<typename Tile::Access::Real, Columns ? 2 * Tile::Access::width : 2,
                         Tile::in_registers ? Extent::block_alone : Extent::any>;

template <class Tile, class P, bool Columns, Norms Of>
__device__ __forceinline__ void normalize_features(
    const FeatureForward& problem, const FeaturePlan& plan, const Parameters<P>& parameters,
    const StatisticsPlan<typename Tile::Access::Real>& statistics) {
  using A = typename Tile::Access;
  using Real = typename A::Real;
  constexpr int S = FeaturePlace<A, Columns>::statistics;
  using Parameter = ParameterLine<P, A::width / S>;
  ForwardTeam<Tile, Columns> team(plan.teams, Tile::in_registers ? Step::whole : statistics.step);
  const FeaturePlace<A, Columns> place(problem.shape, plan, team.index(), team.lane());
  char* shared = team.other_shared_memory();
  Tile x(place.share, plan.rounds.count, shared);
  const Parameter weights(parameters.weight, 1, place.position, place.step);
  const Parameter biases(Of == Norms::uncentred ? nullptr : parameters.bias, 0, place.position,
                         place.step);
  wait_for_previous_kernel();

  x.request(place.line(problem.x));
  if (Tile::in_registers && parameters.prefetch) {
    x.each([&](int round, int count) {
      if (count) weights.prefetch(round), biases.prefetch(round);
    });
  }
  if (problem.residual.data) {
    const Line<A> total = place.line(problem.total);
    x.each_with(place.line(problem.residual), [&](int round, int count, const auto& residual) {
      x.await();
      const auto pack = x[round];
      Real sums[A::width];
#pragma unroll
      for (int i = 0; i < A::width; ++i) sums[i] = add<Real>(pack[i], residual[i]);
      x.set(round, total.store(round, count, sums));  // what is normalized is the rounded sum
    });
  }

  Normalizer<Real> normalize[S];
  if (!find_normalizers<Of>(team, x, plan.teams, statistics, place.owned, normalize)) return;

  const Line<A> y = place.line(problem.y);
  x.each([&](int round, int count) {
    const auto weight = weights.load(round, count), bias = biases.load(round, count);
    const auto pack = x[round];
    Real values[A::width];
#pragma unroll
    for (int i = 0; i < A::width; ++i) {
      const Real gain =
          Of == Norms::centred ? weight[i / S] : weight[i / S] + parameters.weight_offset;
      values[i] = affine<Math<Real>, Real, Real>(normalize[i % S](pack[i]), gain, bias[i / S]);
    }
    y.store(round, count, values);
  });
}

// Two of the largest blocks leave a thread 64 registers. Four unaligned loads in flight need more.
template <class Tile>
constexpr int resident_row_blocks = (Tile::in_registers && Tile::Access::unaligned) ? 1 : 2;

template <class Tile, class P, Norms Of>
__global__ void __launch_bounds__(largest_block, resident_row_blocks<Tile>) rows_forward_kernel(
    const FeatureForward problem, const FeaturePlan plan, const Parameters<P> parameters,
    const __grid_constant__ StatisticsPlan<typename Tile::Access::Real> statistics) {
  normalize_features<Tile, P, false, Of>(problem, plan, parameters, statistics);
}

template <class Tile, class P>
__global__ void __launch_bounds__(largest_column_block, 2) columns_forward_kernel(
    const FeatureForward problem, const FeaturePlan plan, const Parameters<P> parameters,
    const __grid_constant__ StatisticsPlan<typename Tile::Access::Real> statistics) {
  normalize_features<Tile, P, true, Norms::features>(problem, plan, parameters, statistics);
}

namespace {

template <class P>
bool is_usable_as(Vector parameter) {
  return !parameter.data || (parameter.dtype == dtype_of<P> && !misalignment(parameter.data));
}

// Copies a parameter of another dtype or alignment. That is rare, and the copy is small.
template <class P>
const P* usable_parameter(Vector parameter, int64_t length, const Queue& queue,
                          Workspace& workspace) {
  if (is_usable_as<P>(parameter)) return static_cast<const P*>(parameter.data);
  P* const converted = workspace.take<P>(length);
  copy(parameter, {converted, dtype_of<P>}, length, queue);
  return converted;
}

// With small tiles every instruction counts, so there are two kernels: one with a mean and a bias,
// and one with a weight offset.
template <class Tile, class P, bool Columns>
auto kernel_for([[maybe_unused]] const FeatureForward& problem) {
  if constexpr (Columns) {
    return columns_forward_kernel<Tile, P>;
  } else if constexpr (Tile::in_registers && Tile::Access::aligned) {
    return problem.scaling.centred ? rows_forward_kernel<Tile, P, Norms::centred>
                                   : rows_forward_kernel<Tile, P, Norms::uncentred>;
  } else {
    return rows_forward_kernel<Tile, P, Norms::features>;
  }
}

template <class Tile, class P, bool Columns>
void launch(const FeatureForward& problem, const FeaturePlan& plan, const Queue& queue,
            Workspace& workspace) {
  using Real = typename Tile::Access::Real;
  const FeatureShape& shape = problem.shape;
  const Grid grid = ForwardTeam<Tile, Columns>::grid(
      plan.teams, plan.rounds.count * Tile::bytes_per_round(problem.x.dtype));
  const Parameters<P> parameters{
      usable_parameter<P>(problem.weight, shape.reduced, queue, workspace),
      usable_parameter<P>(problem.bias, shape.reduced, queue, workspace),
      static_cast<Real>(problem.weight_offset),
      launch_table.prefetch_parameters && grid.blocks <= queue.device().multiprocessors};
  const auto launch_step = [&](const FeatureForward& step, const StatisticsPlan<Real>& statistics) {
    queue.launch(kernel_for<Tile, P, Columns>(problem), grid, step, plan, parameters, statistics);
  };
  run_forward_steps<Real>(problem, plan, queue, workspace, launch_step);
}

// The size of a row's team depends on its width alone, and so do the bits of its y.
template <class A, class P>
void launch_rows(const FeatureForward& problem, const Queue& queue, Workspace& workspace) {
  const FeatureShape& shape = problem.shape;
  const int64_t rows = shape.outer * shape.inner, packs = ceil_div(shape.reduced, A::width);
  const auto lanes = [&](int rounds) { return lanes_for<A>(shape.reduced, rounds); };
  if constexpr (A::width > 1) {
    if (packs <= launch_table.longest_register_row) {
      int rounds = packs <= warp_size * launch_table.narrow_row_packs
                       ? launch_table.narrow_row_packs
                   : problem.scaling.centred ? launch_table.centred_row_packs
                                             : launch_table.row_packs;
      while (lanes(rounds) > largest_block) rounds *= 2;
      const FeaturePlan plan(
          shape, A::width, teams_that_vote_by_warp(rows, {lanes(rounds)}, launch_table.row_block));
      if constexpr (A::aligned) {  // three packs fit widths of 3 * 2^n exactly
        if (plan.rounds.count == 3) {
          return launch<RegisterTile<A, 3>, P, false>(problem, plan, queue, workspace);
        }
      }
      return plan.rounds.count <= 2
                 ? launch<RegisterTile<A, 2>, P, false>(problem, plan, queue, workspace)
                 : launch<RegisterTile<A, 4>, P, false>(problem, plan, queue, workspace);
    }
  }
  const TileNeeds needs{rounds_for<A>(launch_table.tile_packs, problem.x.dtype),
                        sizeof(typename A::Held)};
  const Teams teams =
      plan_tile_teams(ForwardTeam<SharedTile<A>, false>::grid, rows, needs, queue.device(), lanes)
          .teams;
  launch<SharedTile<A>, P, false>(problem, {shape, A::width, teams}, queue, workspace);
}

template <class A, class P>
void launch_either(const FeatureForward& problem, const Queue& queue, Workspace& workspace) {
  if (problem.shape.rows) return launch_rows<A, P>(problem, queue, workspace);
  const FeaturePlan plan =
      plan_columns<A>(problem.shape, sizeof(typename A::Held),
                      rounds_for<A>(launch_table.column_packs, problem.x.dtype), queue.device());
  launch<SharedTile<A>, P, true>(problem, plan, queue, workspace);
}

}  // namespace

void run(const FeatureForward& problem, const Queue& queue, Workspace& workspace) {
  const FeatureOperands operands{problem.residual, problem.total, problem.y};
  // Rows whose parameters broadcast use the fused kernel even for a single sample, so that a row
  // has the same bits in any batch.
  const Stages plain = without(plain_feature_stages,
                               (problem.scaling.centred ? Stages::weight_offset : Stages::bias) |
                                   only_if(problem.shape.rows, Stages::broadcast));
  if (!is_within(problem.pipeline.stages, plain)) return run_fused(problem, queue, workspace);
  with_feature_access(problem, operands, [&](auto access) {
    using A = typename decltype(access)::type;
    using Stored = typename A::Stored;
    if (is_usable_as<Stored>(problem.weight) && is_usable_as<Stored>(problem.bias)) {
      launch_either<A, Stored>(problem, queue, workspace);
    } else {
      launch_either<A, typename A::Real>(problem, queue, workspace);
    }
  });
}

}  // namespace pynorm::cuda
