// Channel norms where a channel's positions are adjacent in memory, in planes. A team holds a
// group in registers, and each of its threads part of one plane, so a thread has one weight. Where
// the team fits in a block or a cluster, x crosses the memory bus once.
#pragma once

#include "channel.cuh"

namespace pynorm::cuda {

struct PlanarPlan {
  template <class A>
  PlanarPlan(Tag<A>, const ChannelShape& shape, TeamLimits limits)
      : shape(shape),
        plane_lanes(round_to_warps(lanes_for_line<A>(shape.inner))),
        deal(shape.inner / A::width, plane_lanes.value()),
        teams(shape.samples * shape.groups,
              std::max<int64_t>(shape.outer * shape.group_size() * plane_lanes.value(), 1), 1,
              limits),
        groups(shape.groups),
        group_size(shape.group_size()) {}

  // Backward sums are per channel, so they are kept for each warp's piece of a plane.
  PYNORM_INLINE int64_t pieces() const { return ceil_div(plane_lanes.value(), warp_size); }

  ChannelShape shape;
  Divisor plane_lanes;
  Deal deal;
  Teams teams;
  Divisor groups, group_size;
};

// A thread's place in the array.
template <class A>
struct PlanarPlace {
  __device__ __forceinline__ PlanarPlace(const PlanarPlan& plan,
                                         const PairTeam<typename A::Real>& team) {
    const Division statistic = plan.groups.divide(team.index());
    const Division in_team = plan.plane_lanes.divide(team.lane());
    const Division in_group = plan.group_size.divide(in_team.quotient);
    group = statistic.remainder;
    channel = group * plan.group_size.value() + in_group.remainder;
    plane =
        (statistic.quotient * plan.shape.outer + in_group.quotient) * plan.shape.channels + channel;
    lane = in_team.remainder;
    offset = plane * plan.shape.inner;
    active = team.index() < plan.teams.count && in_group.quotient < plan.shape.outer;
    tile = plan.deal.tile<A>(lane, active);
  }

  int64_t group, channel, plane, lane, offset;
  bool active;
  Tile<A> tile;
};

template <class A>
__global__ void __launch_bounds__(largest_block, 1)
    planar_forward_kernel(const ChannelForward problem, const PlanarPlan plan, const Step step,
                          const ChannelForwardScratch scratch) {
  using Real = typename A::Real;
  PairTeam<Real> team(plan.teams, step);
  const PlanarPlace<A> place(plan, team);
  const Fetched<A> x = place.tile.fetch({problem.x, place.offset});
  Channel<Real> channel[1];
  if (place.active && step != Step::reduce) {
    channel[0].read_parameters(problem, place.channel, place.group);
  }

  const StatisticsOutput& statistics = scratch.statistics;
  Statistic statistic{0, 1};
  if (step == Step::apply) {
    if (place.active) statistic = read_statistic(statistics.mean, statistics.rstd, team.index());
  } else {
    const Moments moments = team_moments(team, place.tile, x, true);
    const bool leads = team.index() < plan.teams.count && team.leads_part();
    if (step == Step::reduce) {
      if (leads) scratch.partials[team.index() * plan.teams.parts.value() + team.part] = moments;
      return;
    }
    statistic = statistics.from(moments);
    if (leads && team.part == 0) {
      statistics.store(team.index(), statistic);
      statistics.update_running(team.index(), moments);
    }
  }

  channel[0].normalize = Normalizer<Real>(statistic);
  store_output(problem, place.tile, place.offset, x, channel);
}

template <class A>
__global__ void __launch_bounds__(largest_block, 1)
    planar_backward_kernel(const ChannelBackward problem, const PlanarPlan plan, const Step step,
                           const ChannelBackwardScratch<typename A::Real> scratch,
                           const Scaling scaling) {
  using Real = typename A::Real;
  PairTeam<Real> team(plan.teams, step);
  const PlanarPlace<A> place(plan, team);
  const Tile<A>& tile = place.tile;
  const Fetched<A> x = tile.fetch({problem.x, place.offset});
  const Fetched<A> dy = tile.fetch({problem.dy, place.offset});
  Channel<Real> channel[1];
  Correction<Real> correction[1] = {};
  if (place.active) {
    channel[0].normalize =
        Normalizer<Real>(read_statistic(problem.mean, problem.rstd, team.index()));
    channel[0].read_parameters(problem, place.channel, place.group);
    if (step == Step::apply && !problem.frozen) correction[0] = scratch.corrections[team.index()];
  }
  GradientTile<A, 1> g(problem, x, dy, channel);

  if (step != Step::apply) {
    Real sums[2] = {};
    sum_gradient(tile, g.dy, g.normalized, sums);
    Real weighted[] = {sums[0] * channel[0].weight, sums[1] * channel[0].weight};
    warp_sum(sums, 1, plan.plane_lanes.value() < warp_size ? plan.plane_lanes.value() : warp_size);
    if (place.active && place.lane % warp_size == 0) {
      scratch.partials.store(place.plane * plan.pieces() + place.lane / warp_size, sums[0],
                             sums[1]);
    }
    if (step == Step::reduce) return;
    team.sum(weighted);
    correction[0] = correction_from<Real>(scaling, weighted[0], weighted[1], 0);
  }
  g.store_dx(problem, tile, place.offset, channel, correction);
}

template <class A>
class Planar {
 public:
  using Real = typename A::Real;

  Planar(const ChannelProblem& problem, const Queue& queue)
      : queue_(queue),
        plan_(Tag<A>{}, problem.shape,
              may_run_whole(problem) ? TeamLimits{largest_block, queue.device().max_cluster}
                                     : TeamLimits{}) {}

  bool holds_a_group() const { return !plan_.teams.split; }

  ChannelShape moments_shape() const {
    const ChannelShape& shape = plan_.shape;
    return {shape.samples, 1, shape.groups, plan_.teams.parts.value(), shape.groups};
  }
  ChannelShape sums_shape() const {
    ChannelShape shape = plan_.shape;
    shape.inner = plan_.pieces();
    return shape;
  }

  void launch(const ChannelForward& problem, Step step,
              const ChannelForwardScratch& scratch) const {
    queue_.launch(planar_forward_kernel<A>, PairTeam<Real>::grid(plan_.teams), problem, plan_, step,
                  scratch);
  }
  void launch(const ChannelBackward& problem, Step step,
              const ChannelBackwardScratch<Real>& scratch) const {
    queue_.launch(planar_backward_kernel<A>, PairTeam<Real>::grid(plan_.teams), problem, plan_,
                  step, scratch, variance_scaling(problem.shape.values_per_group(), problem.eps));
  }

 private:
  const Queue& queue_;
  PlanarPlan plan_;
};

}  // namespace pynorm::cuda
