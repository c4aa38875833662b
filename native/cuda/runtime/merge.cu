#include "launch_table.h"
#include "merge.cuh"
#include "operators.h"

namespace pynorm::cuda {

constexpr int merge_block = 256;
using MergeTeam = Team<double, 2, Extent::block>;

// A team per group of an array of partial results. A merge is bound by latency, so a thread
// computes few addresses and has several loads in flight. It walks along the longer of the outer
// and inner axes. Each walk has a `place`: one of the group's channels, and an index along the
// shorter axis.
class MergePlan {
 public:
  MergePlan() = default;
  explicit MergePlan(const ChannelShape& shape)
      : groups_(shape.groups),
        group_size_(shape.group_size()),
        inner_(shape.inner),
        sample_stride_(shape.outer * shape.channels * shape.inner) {
    const bool walks_inner = shape.inner > shape.outer;
    const int64_t outer_stride = shape.channels * shape.inner;
    length_ = std::max(shape.inner, shape.outer);
    places_ = std::min(shape.inner, shape.outer) * shape.group_size();
    walk_stride_ = walks_inner ? 1 : outer_stride, other_stride_ = walks_inner ? outer_stride : 1;

    constexpr int entries_per_sector = 8;
    const int64_t count = shape.samples * shape.groups;
    int64_t walkers = next_power_of_two(ceil_div(length_, launch_table.merge_entries));
    // Neighbouring teams share 32-byte memory sectors, unless that would leave few blocks or very
    // long walks.
    const bool are_neighbours = shape.group_size() * shape.inner == 1;
    int side_by_side = are_neighbours && count >= 8 * entries_per_sector ? entries_per_sector : 1;
    while (side_by_side > 1 && walkers * side_by_side > 2 * merge_block) side_by_side /= 2;
    place_lanes_ = std::min<int64_t>(next_power_of_two(places_), merge_block / side_by_side);
    walk_lanes_ = std::min<int64_t>(walkers, merge_block / side_by_side / place_lanes_);
    // Adjacent lanes read adjacent entries.
    place_shift_ = walks_inner ? ceil_log2(walk_lanes_) : 0;
    walk_shift_ = walks_inner ? 0 : ceil_log2(place_lanes_);
    teams = Teams(count, {place_lanes_ * walk_lanes_, side_by_side}, merge_block);
  }

  struct Group {
    int64_t sample;
    int64_t number, first;  // within its sample, and where its entries start
    int64_t places;         // none for a team with no group
  };

  __device__ __forceinline__ Group group_of(const MergeTeam& team) const {
    const auto [sample, group] = groups_.divide(team.index());
    return {sample, group, sample * sample_stride_ + group * group_size_.value() * inner_,
            team.index() < teams.count ? places_ : 0};
  }

  // Calls visit(channel, walk) for each of this thread's places. There, walk(load, use) calls
  // use(load(index in the array)) for its entries.
  template <int InFlight, class Visit>
  __device__ __forceinline__ void each_place(const MergeTeam& team, const Group& group,
                                             Visit visit) const {
    const int64_t start = team.member() >> walk_shift_ & (walk_lanes_ - 1);
    const int64_t step = walk_lanes_ * walk_stride_;
#pragma unroll 1
    for (int64_t place = team.member() >> place_shift_ & (place_lanes_ - 1); place < group.places;
         place += place_lanes_) {
      const auto at = group_size_.divide(place);
      int64_t index =
          group.first + at.quotient * other_stride_ + at.remainder * inner_ + start * walk_stride_;
      visit(group.number * group_size_.value() + at.remainder, [&](auto load, auto use) {
#pragma unroll 1
        for (int64_t left = length_ - start; left > 0; left -= InFlight * walk_lanes_) {
          const int reach = left < InFlight * merge_block ? left : InFlight * merge_block;
          decltype(load(0)) loaded[InFlight] = {};  // zeros add nothing
#pragma unroll
          for (int n = 0; n < InFlight; ++n, index += step) {
            if (n * walk_lanes_ < reach) loaded[n] = load(index);
          }
#pragma unroll
          for (int n = 0; n < InFlight; ++n) use(loaded[n]);
        }
      });
    }
  }

  __device__ __forceinline__ bool writes(const MergeTeam& team) const {
    return team.index() < teams.count && team.member() == 0;
  }

  Teams teams;

 private:
  Divisor groups_, group_size_;
  int64_t inner_, sample_stride_, length_, places_, walk_stride_, other_stride_;
  int place_lanes_, walk_lanes_, place_shift_, walk_shift_;
};

// What one rank tells the others: its count, then two arrays with one value per channel.
struct Message {
  double* values;  // null where there are no other ranks
  int64_t channels;

  PYNORM_INLINE int64_t size() const { return 1 + 2 * channels; }
  PYNORM_INLINE Message of_rank(int rank) const { return {values + rank * size(), channels}; }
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

  // Returns every rank's message, which follow this one in memory.
  Message gather(Exchange& exchange, const Context& context) const {
    exchange.all_gather(values, of_rank(1).values, size(), context);
    return of_rank(1);
  }
};

static Grid thread_per(int64_t items) { return {ceil_div(items, merge_block), merge_block}; }

template <class Real>
__device__ __forceinline__ void publish(const StatisticsPlan<Real>& plan, int64_t index,
                                        Statistic statistic) {
  plan.output.store(index, statistic);
  plan.normalizers[index] = normalizer_for<Real>(statistic);
}

template <class Real>
__global__ void __launch_bounds__(merge_block)
    merge_moments_kernel(const StatisticsPlan<Real> statistics, const MergePlan plan,
                         const Count<double> count, const Message message) {
  const StatisticsOutput& output = statistics.output;
  MergeTeam team(plan.teams);
  const auto group = plan.group_of(team);
  wait_for_previous_kernel();
  const auto running =
      plan.writes(team) ? output.running(team.index()) : StatisticsOutput::Running{};

  // Chan's update for many parts at once, around the first part's mean. That is accurate enough
  // unless the data is float64, which gets a second pass around the mean just found.
  Moments moments{
      0, group.places && output.scaling.centred ? statistics.partials[group.first].mean : 0, 0};
#pragma unroll 1
  for (int pass = 0; pass < (std::is_same_v<Real, double> ? 2 : 1); ++pass) {
    double sums[2] = {};
    plan.each_place<4>(team, group, [&](int64_t, auto walk) {
      walk([&](int64_t index) { return statistics.partials[index]; },
           [&](const Moments& part) {
             const double deviation = part.mean - moments.mean;
             sums[0] = fma(part.count, deviation, sums[0]);
             sums[1] += fma(part.count * deviation, deviation, part.m2);
           });
    });
    team.sum(sums);
    moments = Deviations<double>{1, moments.mean, sums[0], sums[1]}.moments(count,
                                                                            output.scaling.centred);
  }
  if (!plan.writes(team)) return;
  if (message.values) return message.store(team.index(), moments.count, moments.mean, moments.m2);
  publish(statistics, team.index(), output.from(moments));
  output.keep(team.index(), running, moments);
}

template <class Real>
__global__ void merge_rank_moments_kernel(const Message all, int ranks,
                                          const StatisticsPlan<Real> statistics) {
  wait_for_previous_kernel();
  const int64_t channel = thread_in_grid();
  if (channel >= all.channels) return;
  Moments moments{0, 0, 0};
  for (int rank = 0; rank < ranks; ++rank) {
    const Message message = all.of_rank(rank);
    moments = merge(moments, {message.count(), message.first(channel), message.second(channel)});
  }
  const Scaling scaling = variance_scaling(moments.count, statistics.output.scaling.eps);
  publish(statistics, channel, {moments.mean, scaling.rstd(moments.m2)});
  statistics.output.keep(channel, statistics.output.running(channel), moments);
}

template <class Real>
void merge_moments(const StatisticsPlan<Real>& statistics, const ChannelShape& partials,
                   int64_t count, const Queue& queue, Ranks ranks) {
  const MergePlan plan(partials);
  const Message mine{ranks.messages, partials.groups};
  queue.launch(merge_moments_kernel<Real>, MergeTeam::grid(plan.teams), statistics, plan,
               Count<double>::of(count), mine);
  if (!ranks.exchange) return;
  queue.launch(merge_rank_moments_kernel<Real>, thread_per(mine.channels),
               mine.gather(*ranks.exchange, queue.context()), ranks.exchange->size(), statistics);
}

template <class Real>
struct SumsJobs {
  struct Job {
    unsigned first_block = UINT32_MAX;
    MergePlan plan;
    PartialSums<Real> partials;
    SumsOutput<Real> output;
  } jobs[3];
};

template <class Real>
__device__ __forceinline__ Correction<Real> correction_from(const Scaling& scaling, double sum,
                                                            double normalized_sum, double rstd) {
  return {static_cast<Real>(scaling.mean_g(sum)),
          static_cast<Real>(scaling.mean_gx(normalized_sum, rstd))};
}

template <class Real>
__global__ void __launch_bounds__(merge_block)
    merge_sums_kernel(const __grid_constant__ SumsJobs<Real> all, const Message message,
                      double count) {
  const int number =
      (blockIdx.x >= all.jobs[1].first_block) + (blockIdx.x >= all.jobs[2].first_block);
  const auto& job = all.jobs[number];
  const MergePlan& plan = job.plan;
  const SumsOutput<Real>& output = job.output;
  MergeTeam team(plan.teams, blockIdx.x - job.first_block);
  const auto group = plan.group_of(team);
  wait_for_previous_kernel();

  // Either a group's sums or each of its channels' are multiplied by a weight.
  const auto weight_at = [&](int64_t index, bool applies) {
    const int64_t set = plan.group_of(team).sample * output.weight.stride;
    return Scalar(applies ? Vector{output.weight} : Vector{}, set + index);
  };
  const Scalar group_weight = weight_at(group.number, output.weight_per_group && group.places);
  double sums[2] = {};
  plan.template each_place<8>(team, group, [&](int64_t channel, auto walk) {
    const Scalar weight = weight_at(channel, !output.weight_per_group);
    double of_channel[2] = {};
    walk([&](int64_t index) { return job.partials.load(index); },
         [&](const Pack<Real, 2>& entry) { of_channel[0] += entry[0], of_channel[1] += entry[1]; });
    const double factor = output.weight_per_group ? 1 : weight.as<Real>(1) + output.weight_offset;
    sums[0] = fma(of_channel[0], factor, sums[0]), sums[1] = fma(of_channel[1], factor, sums[1]);
  });
  team.sum(sums);
  if (!plan.writes(team)) return;

  const double weight =
      output.weight_per_group ? group_weight.as<Real>(1) + output.weight_offset : 1;
  if (message.values && number == 0) {
    message.store(group.number, count, sums[0] * weight, sums[1] * weight);
  } else if (output.corrections) {
    output.corrections[team.index()] =
        correction_from<Real>(output.scaling, sums[0] * weight, sums[1] * weight,
                              output.scaling.clamped ? output.rstd[team.index()] : 0);
  }
  store_gradient(output.dbias, team.index(), sums[0]);
  store_gradient(output.dweight, team.index(), sums[1]);
}

template <class Real>
__global__ void merge_rank_sums_kernel(const Message all, int ranks,
                                       const SumsOutput<Real> output) {
  wait_for_previous_kernel();
  const int64_t channel = thread_in_grid();
  if (channel >= all.channels) return;
  double count = 0, sum = 0, normalized_sum = 0;
  for (int rank = 0; rank < ranks; ++rank) {
    const Message message = all.of_rank(rank);
    count += message.count();
    sum += message.first(channel);
    normalized_sum += message.second(channel);
  }
  output.corrections[channel] =
      correction_from<Real>(variance_scaling(count, output.scaling.eps), sum, normalized_sum, 0);
}

template <class Real>
void merge_sums(const std::vector<SumsToMerge<Real>>& merges, const Queue& queue, Ranks ranks,
                int64_t count) {
  if (merges.empty()) return;
  SumsJobs<Real> all{};
  Grid grid{0, merge_block};
  for (size_t i = 0; i < merges.size(); ++i) {
    const MergePlan plan(merges[i].shape);
    all.jobs[i] = {static_cast<unsigned>(grid.blocks), plan, merges[i].partials, merges[i].output};
    grid.blocks += plan.teams.batches;
    grid.shared_bytes = std::max<size_t>(grid.shared_bytes, MergeTeam::shared_bytes(plan.teams));
  }
  const Message mine{ranks.messages, merges[0].shape.groups};
  queue.launch(merge_sums_kernel<Real>, grid, all, mine, static_cast<double>(count));
  if (!ranks.exchange) return;
  const Message gathered = mine.gather(*ranks.exchange, queue.context());
  if (!merges[0].output.corrections) return;
  queue.launch(merge_rank_sums_kernel<Real>, thread_per(mine.channels), gathered,
               ranks.exchange->size(), merges[0].output);
}

// Runs a MiddleSum as a merge whose groups are single channels.
void sum(const MiddleSum& values, const Queue& queue) {
  merge_sums<double>({{{const_cast<double*>(values.from)},
                       {values.outer, values.count, values.inner, 1, values.inner},
                       {{}, values.to}}},
                     queue);
}

template <class Real>
__global__ void freeze_statistics_kernel(const StatisticsPlan<Real> statistics, int64_t channels) {
  wait_for_previous_kernel();
  const StatisticsOutput& output = statistics.output;
  const int64_t channel = thread_in_grid();
  if (channel >= channels) return;
  const StatisticsOutput::Running running = output.running(channel);
  const double mean = running.mean.as<double>(), variance = running.variance.as<double>();
  publish(statistics, channel, {mean, variance_scaling(1, output.scaling.eps).rstd(variance)});
  if (output.variance) output.variance[channel] = variance;
}

template <class Real>
void freeze_statistics(const StatisticsPlan<Real>& statistics, int64_t channels,
                       const Queue& queue) {
  queue.launch(freeze_statistics_kernel<Real>, thread_per(channels), statistics, channels);
}

#define PYNORM_INSTANTIATE(Real)                                                                 \
  template void merge_moments(const StatisticsPlan<Real>&, const ChannelShape&, int64_t,         \
                              const Queue&, Ranks);                                              \
  template void merge_sums(const std::vector<SumsToMerge<Real>>&, const Queue&, Ranks, int64_t); \
  template void freeze_statistics(const StatisticsPlan<Real>&, int64_t, const Queue&);
PYNORM_INSTANTIATE(float)
PYNORM_INSTANTIATE(double)

}  // namespace pynorm::cuda
