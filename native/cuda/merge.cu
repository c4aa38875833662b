#include "merge.cuh"

namespace pynorm::cuda {

using MergeTeam = PairTeam<double>;

// A team per group of an array of partial results. A group has one run of adjacent entries for
// each index of the outer axis.
struct MergePlan {
  explicit MergePlan(const ChannelShape& shape)
      : teams(plan_teams(shape)),
        groups(shape.groups),
        run(shape.group_size() * shape.inner),
        inner(shape.inner),
        outer(shape.outer),
        group_size(shape.group_size()) {}

  // Calls visit(index in the array, channel) for this thread's entries of its team's group.
  template <class Visit>
  __device__ __forceinline__ void each_entry(const MergeTeam& team, Visit visit) const {
    if (team.index() >= teams.count) return;
    const auto [sample, group] = groups.divide(team.index());
#pragma unroll 4
    for (int64_t entry = team.lane(); entry < outer * run.value(); entry += blockDim.y) {
      const auto [row, in_run] = run.divide(entry);
      visit(((sample * outer + row) * groups.value() + group) * run.value() + in_run,
            group * group_size + inner.divide(in_run).quotient);
    }
  }

  __device__ __forceinline__ bool writes(const MergeTeam& team) const {
    return team.index() < teams.count && team.leads_part();
  }

  Teams teams;
  Divisor groups, run, inner;
  int64_t outer, group_size;

 private:
  static Teams plan_teams(const ChannelShape& shape) {
    constexpr int entries_per_lane = 4, entries_per_sector = 8;
    const int64_t count = shape.samples * shape.groups;
    const int64_t run = shape.group_size() * shape.inner;
    // Short runs are read by neighbouring teams together, unless that leaves too few blocks.
    const bool interleave = run == 1 && count >= entries_per_sector * entries_per_sector;
    const int interleaved = interleave ? entries_per_sector : 1;
    const int64_t lanes = std::clamp<int64_t>(ceil_div(shape.outer * run, entries_per_lane), 1,
                                              largest_block / interleaved);
    return {count, lanes, interleaved, {largest_block, 1}};
  }
};

// What one rank tells the others: its count, then two arrays with one value per channel.
struct Message {
  double* values;  // null where there are no other ranks
  int64_t channels;

  PYNORM_INLINE int64_t size() const { return 1 + 2 * channels; }
  __device__ __forceinline__ Message of_rank(int rank) const {
    return {values + rank * size(), channels};
  }
  __device__ __forceinline__ double count() const { return values[0]; }
  __device__ __forceinline__ double first(int64_t channel) const { return values[1 + channel]; }
  __device__ __forceinline__ double second(int64_t channel) const {
    return values[1 + channels + channel];
  }
  __device__ __forceinline__ void store(int64_t channel, double count, double first,
                                        double second) const {
    if (channel == 0) values[0] = count;
    values[1 + channel] = first;
    values[1 + channels + channel] = second;
  }
};

static Grid thread_per(int64_t items) { return {ceil_div(items, usual_block), dim3(usual_block)}; }

// Room for this rank's message, followed by every rank's.
static Message take_messages(Exchange* exchange, int64_t channels, Workspace& workspace) {
  Message mine{nullptr, channels};
  if (exchange) mine.values = workspace.take<double>((1 + exchange->size()) * mine.size());
  return mine;
}

static Message gather(const Message& mine, Exchange& exchange, const Context& context) {
  const Message all{mine.values + mine.size(), mine.channels};
  exchange.all_gather(mine.values, all.values, mine.size(), context);
  return all;
}

__global__ void __launch_bounds__(largest_block, 1)
    merge_moments_kernel(const Moments* partials, const MergePlan plan,
                         const StatisticsOutput output, const Message message) {
  MergeTeam team(plan.teams);
  Moments mine{0, 0, 0};
  plan.each_entry(team, [&](int64_t index, int64_t) { mine = merge(mine, partials[index]); });

  // Chan's update for many parts at once: each part's mean deviates from the mean of all.
  double totals[] = {mine.count, mine.count * mine.mean};
  team.sum(totals);
  const double centre = totals[0] == 0 ? 0 : totals[1] / totals[0];
  const double deviation = mine.mean - centre;
  double sums[] = {mine.count * deviation, mine.m2 + mine.count * deviation * deviation};
  team.sum(sums);
  if (!plan.writes(team)) return;

  const Moments moments =
      Deviations<double>{1, centre, sums[0], sums[1]}.moments(totals[0], output.scaling.centred);
  if (message.values) {
    message.store(team.index(), moments.count, moments.mean, moments.m2);
  } else {
    output.store(team.index(), output.from(moments));
    output.update_running(team.index(), moments);
  }
}

__global__ void merge_rank_moments_kernel(const Message all, int ranks, StatisticsOutput output) {
  const int64_t channel = thread_in_grid();
  if (channel >= all.channels) return;
  Moments moments{0, 0, 0};
  for (int rank = 0; rank < ranks; ++rank) {
    const Message message = all.of_rank(rank);
    moments = merge(moments, {message.count(), message.first(channel), message.second(channel)});
  }
  output.scaling = variance_scaling(moments.count, output.scaling.eps);
  output.store(channel, output.from(moments));
  output.update_running(channel, moments);
}

void merge_moments(const Moments* partials, const ChannelShape& shape,
                   const StatisticsOutput& output, Exchange* exchange, const Queue& queue,
                   Workspace& workspace) {
  const MergePlan plan(shape);
  const Message mine = take_messages(exchange, shape.groups, workspace);
  queue.launch(merge_moments_kernel, MergeTeam::grid(plan.teams), partials, plan, output, mine);
  if (!exchange) return;
  const Message all = gather(mine, *exchange, workspace.context);
  queue.launch(merge_rank_moments_kernel, thread_per(all.channels), all, exchange->size(), output);
}

__device__ __forceinline__ void store_gradient(const ParameterGradient& gradient, int64_t index,
                                               double value) {
  if (!gradient.data) return;
  write(gradient, index, gradient.accumulate ? read<double>(gradient, index) + value : value);
}

template <class Real>
__global__ void __launch_bounds__(largest_block, 1)
    merge_sums_kernel(const PartialSums<Real> partials, const MergePlan plan,
                      const SumsOutput<Real> output, const Message message, double count) {
  MergeTeam team(plan.teams);
  const int64_t group = plan.groups.divide(team.index()).remainder;
  // A weight that the whole group shares is applied at the end, outside the loop.
  const bool weigh_entries = output.weight.data && !output.weight_per_group;
  double sums[] = {0, 0};
  const auto add = [&](int64_t index, double weight) {
    if (partials.dy) sums[0] += partials.dy[index] * weight;
    if (partials.dy_normalized) sums[1] += partials.dy_normalized[index] * weight;
  };
  if (weigh_entries) {
    plan.each_entry(team, [&](int64_t index, int64_t channel) {
      add(index, read<Real>(output.weight, channel));
    });
  } else {
    plan.each_entry(team, [&](int64_t index, int64_t) { add(index, 1); });
  }
  team.sum(sums);
  if (!plan.writes(team)) return;

  store_gradient(output.dbias, group, sums[0]);
  store_gradient(output.dweight, group, sums[1]);
  if (message.values) {
    message.store(group, count, sums[0], sums[1]);
  } else if (output.corrections) {
    const double weight =
        output.weight.data && !weigh_entries ? read<Real>(output.weight, group) : 1;
    output.corrections[team.index()] = correction_from<Real>(
        output.scaling, sums[0] * weight, sums[1] * weight, output.rstd[team.index()]);
  }
}

template <class Real>
__global__ void merge_rank_sums_kernel(const Message all, int ranks,
                                       const SumsOutput<Real> output) {
  const int64_t channel = thread_in_grid();
  if (channel >= all.channels) return;
  double count = 0, sum = 0, normalized_sum = 0;
  for (int rank = 0; rank < ranks; ++rank) {
    const Message message = all.of_rank(rank);
    count += message.count();
    sum += message.first(channel);
    normalized_sum += message.second(channel);
  }
  const double weight = output.weight.data ? read<Real>(output.weight, channel) : 1;
  output.corrections[channel] =
      correction_from<Real>(variance_scaling(count, output.scaling.eps), sum * weight,
                            normalized_sum * weight, output.rstd[channel]);
}

template <class Real>
void merge_sums(PartialSums<Real> partials, const ChannelShape& shape,
                const SumsOutput<Real>& output, Exchange* exchange, int64_t count,
                const Queue& queue, Workspace& workspace) {
  const MergePlan plan(shape);
  const Message mine = take_messages(exchange, shape.groups, workspace);
  queue.launch(merge_sums_kernel<Real>, MergeTeam::grid(plan.teams), partials, plan, output, mine,
               static_cast<double>(count));
  if (!exchange) return;
  const Message all = gather(mine, *exchange, workspace.context);
  if (!output.corrections) return;
  queue.launch(merge_rank_sums_kernel<Real>, thread_per(all.channels), all, exchange->size(),
               output);
}

template void merge_sums(PartialSums<float>, const ChannelShape&, const SumsOutput<float>&,
                         Exchange*, int64_t, const Queue&, Workspace&);
template void merge_sums(PartialSums<double>, const ChannelShape&, const SumsOutput<double>&,
                         Exchange*, int64_t, const Queue&, Workspace&);

__global__ void freeze_statistics_kernel(int64_t channels, const StatisticsOutput output) {
  const int64_t channel = thread_in_grid();
  if (channel >= channels) return;
  const double variance = read<double>(output.running_var, channel);
  output.store(channel, {read<double>(output.running_mean, channel),
                         variance_scaling(1, output.scaling.eps).rstd(variance)});
  if (output.variance) output.variance[channel] = variance;
}

void freeze_statistics(int64_t channels, const StatisticsOutput& output, const Queue& queue) {
  queue.launch(freeze_statistics_kernel, thread_per(channels), channels, output);
}

}  // namespace pynorm::cuda
