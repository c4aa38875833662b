// Layer, RMS and L2 norm, forward. A team loads its row into registers, takes the moments there
// and stores the result, so x crosses the memory bus once.
#include "feature.cuh"
#include "operators.h"

namespace pynorm::cuda {

template <class A>
__global__ void __launch_bounds__(largest_block, 1)
    feature_forward_kernel(const FeatureForward problem, const FeaturePlan plan, const Step step,
                           const StatisticsOutput statistics, Moments* const partials) {
  using Real = typename A::Real;
  PairTeam<Real> team(plan.teams, step);
  const int64_t row = team.index();
  const bool active = row < plan.teams.count;
  const Tile<A> tile = plan.deal.tile<A>(team.lane(), active);

  Fetched<A> x = tile.fetch(plan.line(problem.x, row));
  if (problem.residual.data) {
    const Fetched<A> residual = tile.fetch(plan.line(problem.residual, row));
    const Line total = plan.line(problem.total, row);
    tile.each_run([&](const auto& run, int start) {
      Real sums[run_size];
#pragma unroll
      for (int i = 0; i < run_size; ++i) sums[i] = x[start + i] + residual[start + i];
      x.set_run(start, run.store(total, sums));  // what is normalized is the rounded sum
    });
  }

  Statistic statistic{0, 1};
  if (step == Step::apply) {
    if (active) statistic = read_statistic(statistics.mean, statistics.rstd, row);
  } else {
    const Moments moments = team_moments(team, tile, x, problem.scaling.centred);
    if (step == Step::reduce) {
      if (active && team.leads_part())
        partials[row * plan.teams.parts.value() + team.part] = moments;
      return;
    }
    statistic = statistics.from(moments);
    if (active && team.lane() == 0) statistics.store(row, statistic);
  }

  const Normalizer<Real> normalize(statistic);
  const Line y = plan.line(problem.y, row);
  tile.each_run([&](const auto& run, int start) {
    Real values[run_size];
#pragma unroll
    for (int i = 0; i < run_size; ++i) values[i] = normalize(x[start + i]);
    apply_weight(problem, run, values);
    if (problem.bias.data) {
      run.each_parameter(problem.bias, [&](int i, Real bias) { values[i] += bias; });
    }
    run.store(y, values);
  });
}

template <class A>
static void launch(Tag<A> access, FeatureForward problem, const Queue& queue,
                   Workspace& workspace) {
  const FeaturePlan plan(access, problem.shape, {largest_block, queue.device().max_cluster});
  StatisticsOutput statistics{problem.scaling, problem.mean, problem.rstd};
  Moments* partials = nullptr;
  const auto launch_step = [&](Step step) {
    queue.launch(feature_forward_kernel<A>, PairTeam<typename A::Real>::grid(plan.teams), problem,
                 plan, step, statistics, partials);
  };
  if (!plan.teams.split) return launch_step(Step::whole);

  partials = workspace.take<Moments>(plan.teams.count * plan.teams.parts.value());
  statistics.provide_arrays(plan.teams.count, workspace);
  launch_step(Step::reduce);
  merge_moments(partials, plan.partials(), statistics, nullptr, queue, workspace);
  if (problem.residual.data) {  // the sum is made, perhaps in the place of x
    problem.x = problem.total;
    problem.residual = {};
  }
  launch_step(Step::apply);
}

void run(const FeatureForward& problem, const Queue& queue, Workspace& workspace) {
  with_feature_access<true>(problem, {problem.residual, problem.total, problem.y}, problem.bias,
                            [&](auto access) { launch(access, problem, queue, workspace); });
}

}  // namespace pynorm::cuda
