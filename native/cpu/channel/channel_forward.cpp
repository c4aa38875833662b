// Group, instance and batch norm, forward.
#include "channel_job.h"
#include "checks.h"
#include "cpu/runtime/drivers.h"
#include "cpu/runtime/parameters.h"
#include "wide_groups.h"

namespace pynorm::cpu {
namespace {

class Job : public ChannelJob {
 public:
  Job(const ChannelForward& problem, const ChannelUnits& units, const Schedule& schedule,
      Workspace& workspace)
      : ChannelJob(problem, units, schedule, problem.skip.data ? 2 : 1, workspace),
        p_(problem),
        // A group's channels are neighbours, so the reduction sees each group as one channel.
        reduced_(shape_.outer, units.most_groups, shape_.group_size() * shape_.inner,
                 shape_.channels * shape_.inner, p_.x.dtype) {
    reduce_parts = p_.has(Stages::frozen) ? 0 : reduced_.parts();
    apply_parts = applied_.parts();
    slot_size = kSumG * column_size() + reduced_.sums_size();
  }

  bool in_batches(Task& task) const {
    if (!takes_batches(reduced_)) return false;
    const auto unit = unit_of(task);
    read_parameters(task, unit);
    Tile tile = tile_with_statistics(task);
    tile.x = operand(p_.x, task, unit), tile.skip = operand(p_.skip, task, unit);
    tile.y = output(tile, operand(p_.y, task, unit), caching_);
    const PartialSums moments = reduced_.total_in(sums(task));
    tile.first = moments.first, tile.second = moments.second;
    tile.found_rstd = column(task, kRstd), tile.negligible_variance = p_.eps;
    publish(task, run_in_batches(kForward, tile, task).groups, moments);
    return task.done == unit.groups.count;
  }

  void reduce(const Task& task, int64_t part) const {
    const auto unit = unit_of(task);
    Tile tile(task.memory, caching_.is_near);
    tile.x = operand(p_.x, task, unit);
    tile.negligible_variance = p_.eps;
    if (p_.has(Stages::uncentred_groups)) tile.form = Form::uncentred;
    reduced_.run_tile(kMoments, tile, part, unit.groups.count, !caching_.prefetches_units,
                      sums(task));
  }

  void merge(const Task& task) const {
    const auto unit = unit_of(task);
    if (p_.has(Stages::frozen)) {  // a variance is the m2 of a count of 1
      const PartialSums running{sums(task), sums(task) + unit.groups.count, 1};
      read_doubles(p_.running_mean, unit.groups, running.first);
      read_doubles(p_.running_var, unit.groups, running.second);
      return conclude(task, unit, running);
    }
    const PartialSums moments = reduced_.merged(kMoments, sums(task), unit.groups.count);
    p_.exchange ? post(moments, unit) : conclude(task, unit, moments);
  }

  template <class TaskOf>
  void exchange(const TaskOf& task_of) const {
    if (!p_.exchange) return;
    const PartialSums moments = gather(kMoments);
    if (p_.running_var.data) check_running_variance(moments.count, p_.unbiased);
    for (int64_t unit = 0; unit < units_.count; ++unit) {
      conclude(task_of(unit), units_[unit], share_of(moments, units_[unit]));
    }
  }

  void apply(const Task& task, int64_t part) const {
    const auto unit = unit_of(task);
    Tile tile = tile_with_statistics(task);
    tile.x = operand(p_.x, task, unit, true);
    tile.skip = operand(p_.skip, task, unit, true);
    tile.y = output(tile, operand(p_.y, task, unit), caching_);
    applied_.run_tile(kNormalize, tile, part, unit.channels.count,
                      !caching_.holds_unit || p_.has(Stages::frozen));
  }

 private:
  double* sums(const Task& task) const { return column(task, kSumG); }

  void conclude(const Task& task, const ChannelUnits::Unit& unit,
                const PartialSums& moments) const {
    double* rstd = column(task, kRstd);
    kernels().rstd(p_.scaling(moments.count), moments.second, rstd, unit.groups.count);
    publish(task, unit.groups, moments);
    spread(moments.first, task, unit, kMean);
    spread(rstd, task, unit, kRstd);
    read_parameters(task, unit);
  }

  // Writes the statistics that the caller wants, with each group's rstd from its column.
  void publish(const Task& task, Span groups, const PartialSums& moments) const {
    if (!p_.has(Stages::frozen) && moments.count > 0) {
      update_running(groups, moments, column(task, kMean));
    }
    if (p_.mean) std::copy_n(moments.first, groups.count, p_.mean + groups.begin);
    if (p_.rstd) std::copy_n(column(task, kRstd), groups.count, p_.rstd + groups.begin);
    for (int64_t i = 0; p_.variance && i < groups.count; ++i) {
      p_.variance[groups.begin + i] = moments.count == 0 ? 0 : moments.second[i] / moments.count;
    }
  }

  void update_running(Span channels, const PartialSums& moments, double* scratch) const {
    auto update = [&](Vector running, auto batch_value) {
      if (!running.data) return;
      read_doubles(running, channels, scratch);
      for (int64_t i = 0; i < channels.count; ++i) {
        scratch[i] = running_average(scratch[i], batch_value(i), p_.momentum);
      }
      write_doubles(scratch, channels, running);
    };
    update(p_.running_mean, [&](int64_t i) { return moments.first[i]; });
    update(p_.running_var, [&](int64_t i) {
      return batch_variance({moments.count, moments.first[i], moments.second[i]}, p_.unbiased);
    });
  }

  const ChannelForward& p_;
  TileGrid reduced_;
};

}  // namespace

void solve(const ChannelForward& problem, Workspace& workspace) {
  require_stages(problem.pipeline.stages, kChannelStages, "the CPU's kernels");
  if (has_wide_groups(problem)) return solve_in_slices(problem, workspace);
  const ChannelUnits units(problem, !problem.has(Stages::frozen));
  const Schedule schedule({units.count, units.count, units.effort, problem.exchange != nullptr});
  schedule.run(Job(problem, units, schedule, workspace), workspace);
}

}  // namespace pynorm::cpu
