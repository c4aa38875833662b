// Layer, RMS and L2 norm over another axis than the last, backward, in one pass over x and dy. A
// team keeps its columns on chip. For dweight and dbias, the teams that are side by side add up
// each of their rows, and a merge adds those strips.
#include "cuda/runtime/operators.h"
#include "gradient_tiles.cuh"

namespace pynorm::cuda {

template <class A, class Real = typename A::Real>
__global__ void __launch_bounds__(largest_column_block, 2)
    columns_backward_kernel(const FeatureBackward problem, const FeaturePlan plan, const Step step,
                            const GradientPlan<Real> gradient, const FeatureActivator<A> activator,
                            const Divisor strips) {
  constexpr int width = A::width;
  ColumnTeam<A> team(plan.teams, step);
  const FeaturePlace<A, true> place(problem.shape, plan, team.index(), team.lane());
  const Owned& owned = place.owned;
  char* shared = team.other_shared_memory();
  GradientTiles<A> tiles(problem, place.share, plan.rounds.count, shared);
  wait_for_previous_kernel();

  tiles.request(place, step);
  Statistic statistics[width];
#pragma unroll
  for (int i = 0; i < width; ++i) {
    statistics[i] = i < owned.count ? read_statistic(problem.mean, problem.rstd, owned.first + i)
                                    : Statistic{0, 1};
  }
  Normalizer<Real> normalize[width];
  unsigned clamped = 0;
#pragma unroll
  for (int i = 0; i < width; ++i) {
    normalize[i] = normalizer_for<Real>(statistics[i]);
    clamped |= gradient.corrector.is_clamped(statistics[i].rstd) << i;
  }
  // Otherwise each rstd would hold two registers until it is needed, which a fused kernel cannot
  // spare.
  if (A::fused) forget_derived(clamped);
  const auto weight_of = [&](int round) {
    return place.values_of(problem, problem.weight, round, 0)[0] + gradient.weight_offset;
  };
  tiles.x.await();
  if (problem.has(kActivations)) tiles.undo_activation(place, normalize, gradient, activator);
  // The partial sums are (set, row, strip).
  const int64_t strip = team.index() >> plan.teams.side_by_side_log2;
  const auto in_set = A::fused ? strips.divide(strip) : Division<int64_t>{0, strip};
  const bool is_own = place.has_own_parameters(problem);

  Real sums[width][2] = {};
  tiles.x.template each<true>([&](int round, int count) {
    Real row_sums[2] = {};
    if (count) {
      const Real weight = is_own ? 1 : weight_of(round);
      tiles.each_term(round, normalize, [&](int i, Real dy, Real normalized) {
        if (!holds<A>(i, count)) return;
        const Real product = dy * normalized;
        row_sums[0] += dy, row_sums[1] += product;
        sums[i][0] = fma(dy, weight, sums[i][0]), sums[i][1] = fma(product, weight, sums[i][1]);
      });
    }
    if (!gradient.parameters || step == Step::reduce) return;
    warp_sum(row_sums, plan.teams.side_by_side - 1);
    if (count && team.side() == 0) {
      const int64_t row =
          in_set.quotient * problem.shape.reduced + place.position + round * place.step;
      gradient.parameters.store(row * strips.value() + in_set.remainder, row_sums);
    }
  });
  if (!is_own && !has_full_result(problem)) return;

  if (step != Step::apply) team.sum(sums);
  Correction<Real> correct[width];
#pragma unroll
  for (int i = 0; i < width; ++i) {
    if (step == Step::whole) {
      correct[i] = gradient.corrector(sums[i], clamped >> i & 1);
    } else if (i < owned.count && step == Step::apply) {
      correct[i] = gradient.corrections[owned.first + i];
    } else if (i < owned.count && team.member() == 0) {
      gradient.parts.store((owned.first + i) * plan.teams.parts.value() + team.part, sums[i]);
    }
  }
  if (step == Step::reduce) return;
  if (is_own) {
    if (step == Step::whole && owned.count && team.lane() == 0) {
      store_gradients(problem.dbias, problem.dweight, owned.first, sums[0][0], sums[0][1]);
    }
    if (!has_full_result(problem)) return;
    correct[0] = correct[0].times(weight_of(0));
  }

  tiles.x.each([&](int round, int count) {
    const Real weight[] = {weight_of(round)};
    tiles.store_gradients(place, round, count, normalize, correct, weight);
  });
}

template <class A>
static void launch(Tag<A>, const FeatureBackward& problem, const Queue& queue,
                   Workspace& workspace) {
  using Real = typename A::Real;
  const FeatureShape& shape = problem.shape;
  const size_t bytes = GradientTiles<A>::bytes_per_round(problem);
  const FeaturePlan plan = plan_columns<A>(
      shape, bytes, rounds_for<A>(launch_table.column_gradient_packs, problem.x.dtype),
      queue.device(), problem.has(Stages::parameter_sets));
  const Grid grid = ColumnTeam<A>::grid(plan.teams, plan.rounds.count * bytes);
  const int64_t sets = problem.has(Stages::parameter_sets) ? shape.outer : 1;
  const Divisor strips(ceil_div(plan.teams.count / sets, plan.teams.side_by_side));
  const GradientPlan<Real> gradient(problem, plan, sets * strips.value(), workspace);
  run_backward_steps(problem, plan, gradient,
                     {sets, 1, shape.reduced, strips.value(), shape.reduced}, queue,
                     [&](Step step) {
                       queue.launch(columns_backward_kernel<A>, grid, problem, plan, step, gradient,
                                    FeatureActivator<A>(problem), strips);
                     });
}

void run_columns(const FeatureBackward& problem, const Queue& queue, Workspace& workspace) {
  const FeatureOperands operands{problem.dy, problem.dtotal, problem.dx, problem.dx_copy,
                                 problem.gate};
  const auto run = [&](auto access) { launch(access, problem, queue, workspace); };
  if (!is_within(problem.pipeline.stages, plain_feature_stages)) {
    with_fused_feature_access(problem, operands, problem.shape.inner, run);
  } else {
    with_feature_access(problem, operands, run);
  }
}

}  // namespace pynorm::cuda
