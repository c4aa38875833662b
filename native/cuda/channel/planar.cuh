// Channel norms where a channel's positions are adjacent in memory, in planes. A team keeps a group
// in shared memory, and each of its threads takes part of one channel, so a thread needs only one
// weight. Where the team fits in a block or a cluster, x crosses the memory bus once.
#pragma once

#include "channel.cuh"
#include "cuda/device/tile_teams.cuh"

namespace pynorm::cuda {

template <class A>
using PlanarTeam = Team<typename A::Real, 2>;

// A thread's rounds go along one plane or, in a batch of small planes, down through the samples.
class PlanarLanes {
 public:
  template <class A>
  PlanarLanes(Tag<A>, const ChannelShape& shape, int rounds) {
    const int64_t packs = ceil_div(shape.inner, A::width);
    down = shape.group_size() == 1 && shape.outer > 1 && shape.outer * warp_size > packs;
    per_plane = down ? packs : round_to_warps(lanes_for<A>(shape.inner, rounds));
    outer = down ? ceil_div(shape.outer, rounds) : shape.outer;
    per_team = std::max<int64_t>(outer * shape.group_size() * per_plane, 1);
  }

  bool down;
  int64_t per_plane, outer, per_team;
};

struct PlanarPlan {
  PYNORM_PLANNING PlanarPlan(const ChannelShape& shape, int width, const PlanarLanes& lanes,
                             const Teams& teams)
      : teams(teams),
        along(shape.inner, width, lanes.per_plane),
        down(lanes.down ? Rounds(shape.outer, 1, lanes.outer) : along),
        goes_down(lanes.down),
        outer_lanes(lanes.outer),
        step(lanes.down ? lanes.outer * shape.channels * shape.inner : lanes.per_plane * width),
        end(entries(shape)),
        plane_lanes(lanes.per_plane),
        groups(shape.groups),
        group_size(shape.group_size()) {}

  PYNORM_INLINE int rounds() const { return down.count; }
  // Backward sums are per channel. Where a group has several channels, each warp stores a partial
  // sum for its piece of a plane.
  PYNORM_INLINE int64_t pieces() const { return ceil_div(plane_lanes.value(), warp_size); }
  PYNORM_INLINE int64_t split_parts() const { return teams.split ? teams.parts.value() : 1; }

  Teams teams;
  Rounds along, down;
  bool goes_down;
  int64_t outer_lanes, step, end;
  Divisor plane_lanes, groups, group_size;
};

// A thread's place in the array.
template <class A>
struct PlanarPlace {
  __device__ __forceinline__ PlanarPlace(const ChannelShape& shape, const PlanarPlan& plan,
                                         const PlanarTeam<A>& team)
      : plan(plan), has_statistic(team.index() < plan.teams.count) {
    const auto statistic = plan.groups.divide(team.index());
    const auto in_team = plan.plane_lanes.divide(team.lane());
    const auto in_group = plan.group_size.divide(in_team.quotient);
    sample = has_statistic ? statistic.quotient : 0, group = statistic.remainder;
    channel = group * plan.group_size.value() + in_group.remainder;
    plane = (statistic.quotient * shape.outer + in_group.quotient) * shape.channels + channel;
    lane = in_team.remainder;
    first = plane * shape.inner + lane * A::width;
    active = has_statistic && in_group.quotient < plan.outer_lanes;
    share = plan.along.share(lane, active);
    if (plan.goes_down)
      share = {plan.down.share(in_group.quotient, active).packs, share.last, share.last};
  }

  __device__ __forceinline__ Line<A> line(Vector array) const {
    return {array, first, plan.step, plan.end};
  }

  const PlanarPlan& plan;
  bool has_statistic, active;
  int64_t sample, group, channel, plane, lane, first;
  Share share;
};

template <class A, class Real = typename A::Real>
__global__ void __launch_bounds__(largest_block, 2)
    planar_forward_kernel(const ChannelForward problem, const PlanarPlan plan,
                          const ChannelActivator<A> activator,
                          const __grid_constant__ StatisticsPlan<Real> statistics) {
  PlanarTeam<A> team(plan.teams, statistics.step);
  const PlanarPlace<A> place(problem.shape, plan, team);
  char* shared = team.other_shared_memory();
  SharedTile<A> x(place.share, plan.rounds(), shared, problem.x.dtype);
  OptionalTile<A> skip(place.share, plan.rounds(), shared, problem.skip);
  wait_for_previous_kernel();

  x.request(place.line(problem.x));
  if (statistics.step != Step::reduce) skip.request(place.line(problem.skip));
  const ChannelParameters<A> parameters(problem, place);
  const Owned owned{team.index(), place.has_statistic, place.share.template values<A>()};
  Normalizer<Real> normalize[1];
  const bool signs_matter = problem.has(kKinkedActivations);
  constexpr Norms norms = A::fused ? Norms::channels : Norms::centred_channels;
  if (!find_normalizers<norms>(team, x, plan.teams, statistics, owned, normalize, signs_matter)) {
    return;
  }

  const auto affine = parameters.affine();
  const Line<A> y = place.line(problem.y);
  x.each([&](int round, int count) {
    const auto pack = x[round];
    Real z[A::width];
#pragma unroll
    for (int i = 0; i < A::width; ++i) z[i] = affine(normalize[0](pack[i]));
    activator.forward(z, skip[round]);
    y.store(round, count, z);
  });
}

template <class A, class Real = typename A::Real>
__global__ void __launch_bounds__(A::fused ? threads_with(96) : largest_block, A::fused ? 1 : 2)
    planar_backward_kernel(const ChannelBackward problem, const PlanarPlan plan, const Step step,
                           const ChannelActivator<A> activator, const ChannelSums<Real> scratch,
                           const Corrector<Real> corrector) {
  PlanarTeam<A> team(plan.teams, step);
  const PlanarPlace<A> place(problem.shape, plan, team);
  char* shared = team.other_shared_memory();
  SharedTile<A> x(place.share, plan.rounds(), shared, problem.x.dtype),
      dy(place.share, plan.rounds(), shared, problem.dy.dtype);
  OptionalTile<A> skip(place.share, plan.rounds(), shared, needed_skip(problem));
  const bool with_dx = !A::fused || problem.dx.data;
  wait_for_previous_kernel();

  x.request(place.line(problem.x)), dy.request(place.line(problem.dy));
  skip.request(place.line(problem.skip));
  const ChannelParameters<A> parameters(problem, place);
  Statistic statistic{0, 1};
  Correction<Real> correct;
  if (place.has_statistic) {
    statistic = read_statistic(problem.mean, problem.rstd, team.index());
    if (step == Step::apply && scratch.corrections) correct = scratch.corrections[team.index()];
  }
  const auto affine = parameters.affine();
  const Normalizer<Real> normalize = normalizer_for<Real>(statistic);
  // x̂, and the gradient of the activation's input.
  struct Terms {
    Real normalized[A::width], dy[A::width];
  };
  const auto terms_of = [&](int round) {
    const auto x_pack = x[round], dy_pack = dy[round];
    Terms terms;
#pragma unroll
    for (int i = 0; i < A::width; ++i) {
      terms.normalized[i] = normalize(x_pack[i]), terms.dy[i] = dy_pack[i];
    }
    activator.backward(terms.dy, skip[round], [&](int i) { return affine(terms.normalized[i]); });
    return terms;
  };
  x.await();

  if (step != Step::apply) {
    Real totals[1][2] = {}, (&sums)[2] = totals[0];
    sum_tile(x, totals, [&](int round) {
      return [terms = terms_of(round)](int i, Real* sum) {
        sum[0] += terms.dy[i], sum[1] = fma(terms.dy[i], terms.normalized[i], sum[1]);
      };
    });
    const bool one_channel = plan.group_size.value() == 1;
    if (one_channel) team.sum(sums);
    Real weighted[] = {sums[0] * affine.weight, sums[1] * affine.weight};
    if (!one_channel) {
      warp_sum(sums, plan.pieces() > 1 ? warp_size - 1 : plan.plane_lanes.value() - 1);
      if (place.active && place.lane % warp_size == 0) {
        scratch.partials.store(place.plane * plan.pieces() + place.lane / warp_size, sums);
      }
      if (step == Step::whole) team.sum(weighted);
    } else if (place.has_statistic && team.member() == 0 && team.part < plan.split_parts()) {
      scratch.partials.store(team.index() * plan.split_parts() + team.part, sums);
      if (step == Step::whole && problem.shape.samples == 1) {
        store_gradients(problem.dbias, problem.dweight, place.channel, sums[0], sums[1]);
      }
    }
    if (step == Step::reduce) return;
    correct = corrector(weighted);
  }

  const Line<A> dx = place.line(problem.dx);
  x.each([&](int round, int count) {
    Terms terms = terms_of(round);
    Real values[A::width];
#pragma unroll
    for (int i = 0; i < A::width; ++i) {
      const Real g = affine_adjoint(terms.dy[i], affine.weight);
      values[i] =
          normalize.times_rstd(problem.has(Stages::frozen) ? g : correct(g, terms.normalized[i]));
    }
    if (with_dx) store_or_add(dx, problem.accumulate_dx, place.share, round, count, values);
    if (A::fused && problem.dskip.data) {
      store_or_add(place.line(problem.dskip), problem.accumulate_dskip, place.share, round, count,
                   terms.dy);
    }
  });
}

template <class A>
class Planar {
 public:
  using Real = typename A::Real;

  Planar(const ChannelForward& problem, const Queue& queue)
      : Planar(problem, queue, bytes_per_round<A>(problem.x, problem.skip),
               launch_table.tile_packs) {}
  Planar(const ChannelBackward& problem, const Queue& queue)
      : Planar(problem, queue, bytes_per_round<A>(problem.x, problem.dy, needed_skip(problem)),
               launch_table.gradient_tile_packs) {}

  bool holds_a_group() const { return !plan_.teams.split; }

  ChannelShape moments_shape() const {
    return {shape_.samples, 1, shape_.groups, plan_.split_parts(), shape_.groups};
  }
  ChannelShape sums_shape() const {
    if (shape_.group_size() == 1) return moments_shape();
    return {shape_.samples, shape_.outer, shape_.channels, plan_.pieces(), shape_.groups};
  }

  void launch(const ChannelForward& problem, const StatisticsPlan<Real>& statistics) const {
    queue_.launch(planar_forward_kernel<A>, grid(), problem, plan_, ChannelActivator<A>(problem),
                  statistics);
  }
  void launch(const ChannelBackward& problem, Step step, const ChannelSums<Real>& scratch) const {
    queue_.launch(planar_backward_kernel<A>, grid(), problem, plan_, step,
                  ChannelActivator<A>(problem), scratch,
                  Corrector<Real>(problem.scaling(shape_.values_per_group())));
  }

 private:
  Planar(const ChannelProblem& problem, const Queue& queue, size_t bytes_per_round, int packs)
      : queue_(queue),
        shape_(problem.shape),
        bytes_per_round_(bytes_per_round),
        plan_(plan(problem, packs)) {}

  PlanarPlan plan(const ChannelProblem& problem, int packs) const {
    const Device& device = queue_.device();
    const int64_t count = shape_.samples * shape_.groups;
    TileNeeds needs{
        rounds_to_fill<A>(rounds_for<A>(packs, problem.x.dtype), entries(shape_), device),
        bytes_per_round_};
    needs.must_split = !may_run_whole(problem);
    needs.may_grow = fills_device(count, device);
    const auto [teams, rounds] =
        plan_tile_teams(PlanarTeam<A>::grid, count, needs, device,
                        [&](int packs) { return PlanarLanes(Tag<A>{}, shape_, packs).per_team; });
    return {shape_, A::width, PlanarLanes(Tag<A>{}, shape_, rounds), teams};
  }

  Grid grid() const { return PlanarTeam<A>::grid(plan_.teams, plan_.rounds() * bytes_per_round_); }

  const Queue& queue_;
  ChannelShape shape_;
  size_t bytes_per_round_;
  PlanarPlan plan_;
};

}  // namespace pynorm::cuda
