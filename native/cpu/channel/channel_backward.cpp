// Group, instance and batch norm, backward: db = Σ dy and ds = Σ dy * x̂ per channel, merged per
// group, then one pass that writes dx.
#include <numeric>

#include "channel_job.h"
#include "cpu/runtime/drivers.h"
#include "cpu/runtime/parameters.h"
#include "wide_groups.h"

namespace pynorm::cpu {
namespace {

// With one sample, or parameters for each, a unit's sums are the whole gradient of its channels.
bool needs_partials(const ChannelBackward& p) {
  return (p.dweight.data || p.dbias.data) && p.shape.samples > 1 && !p.has(Stages::parameter_sets);
}

bool reduces(const ChannelBackward& p) {
  return !p.has(Stages::frozen) || p.dweight.data || p.dbias.data;
}

class Job : public ChannelJob {
 public:
  Job(const ChannelBackward& problem, const ChannelUnits& units, const Work& work,
      const Schedule& schedule, Workspace& workspace)
      : ChannelJob(problem, units, schedule, problem.skip.data ? 3 : 2, workspace),
        p_(problem),
        reduced_(shape_.outer, units.most_channels, shape_.inner, shape_.channels * shape_.inner,
                 p_.x.dtype),
        partials_(needs_partials(p_) * work.blocks, shape_.channels, true, workspace) {
    reduce_parts = reduces(p_) ? reduced_.parts() : 0;
    apply_parts = p_.dx.data || p_.dskip.data ? applied_.parts() : 0;
    slot_size = kColumnCount * units.most_channels + reduced_.sums_size();
  }

  void prepare(const Task& task) const {
    const auto unit = units_[task.unit];
    if (p_.mean) {
      spread(p_.mean + unit.groups.begin, task, unit, kMean);
    } else {
      std::fill_n(column(task, kMean), unit.channels.count, 0.0);
    }
    spread(p_.rstd + unit.groups.begin, task, unit, kRstd);
    read_parameters(task, unit);
  }

  void reduce(const Task& task, int64_t part) const {
    const auto unit = units_[task.unit];
    reduced_.run_tile(kGradientSums, tile_of(task, unit, false), part, unit.channels.count,
                      !caching_.prefetches_units, column(task, kColumnCount));
  }

  void merge(const Task& task) const {
    const auto unit = units_[task.unit];
    if (!reduces(p_)) return conclude(task, unit, 0);
    PartialSums sums =
        reduced_.merged(kGradientSums, column(task, kColumnCount), unit.channels.count);
    sums.count = static_cast<double>(shape_.values_per_group());
    weigh(task, unit, sums);
    if (p_.exchange) return post(weighted_sums(task, sums.count), unit);
    conclude(task, unit, sums.count);
    needs_partials(p_) ? add_to_partials(task, unit, sums) : write_parameters(sums, unit.channels);
  }

  template <class TaskOf>
  void exchange(const TaskOf& task_of) const {
    if (!p_.exchange) return;
    const PartialSums sums = gather(kGradientSums);
    for (int64_t index = 0; index < units_.count; ++index) {
      const Task task = task_of(index);
      const auto unit = units_[index];
      const PartialSums all = share_of(sums, unit);
      std::copy_n(all.first, unit.groups.count, column(task, kMeanG));
      std::copy_n(all.second, unit.groups.count, column(task, kMeanGx));
      conclude(task, unit, all.count);
      write_parameters(reduced_.total_in(column(task, kColumnCount)), unit.channels);
    }
  }

  void apply(const Task& task, int64_t part) const {
    const auto unit = units_[task.unit];
    Tile tile = tile_of(task, unit, true);
    tile.gain = column(task, kGain);
    tile.mean_g = column(task, kMeanG);
    tile.mean_gx = column(task, kMeanGx);
    tile.dx = output(tile, operand(p_.dx, task, unit), caching_, p_.accumulate_dx);
    tile.dskip = output(tile, operand(p_.dskip, task, unit), caching_, p_.accumulate_dskip);
    applied_.run_tile(kInputGradient, tile, part, unit.channels.count,
                      !caching_.holds_unit || !reduces(p_));
  }

  void finish() const {
    if (!needs_partials(p_)) return;
    partials_.total(1, [](int64_t, Span) {});
    write_parameters({partials_.dbias(0), partials_.dweight(0), 0}, {0, shape_.channels});
  }

 private:
  Tile tile_of(const Task& task, const ChannelUnits::Unit& unit, bool prefetch_next) const {
    Tile tile = tile_with_statistics(task);
    tile.x = operand(p_.x, task, unit, prefetch_next);
    tile.dy = operand(p_.dy, task, unit, prefetch_next);
    tile.skip = operand(p_.skip, task, unit, prefetch_next);
    return tile;
  }

  // Each group's Σ g and Σ g * x̂, which hold the weight. conclude() makes means of them in place.
  PartialSums weighted_sums(const Task& task, double count) const {
    return {column(task, kMeanG), column(task, kMeanGx), count};
  }

  void weigh(const Task& task, const ChannelUnits::Unit& unit, const PartialSums& sums) const {
    const double* weight = column(task, kWeight);
    const PartialSums weighted = weighted_sums(task, sums.count);
    const int64_t size = shape_.group_size();
    for (int64_t group = 0; group < unit.groups.count; ++group) {
      double g = 0, gx = 0;
      for (int64_t c = group * size; c < (group + 1) * size; ++c) {
        g += weight[c] * sums.first[c];
        gx += weight[c] * sums.second[c];
      }
      weighted.first[group] = g, weighted.second[group] = gx;
    }
  }

  // Finds gain, mean_g and mean_gx. Frozen statistics are constants, and have neither mean.
  void conclude(const Task& task, const ChannelUnits::Unit& unit, double count) const {
    const bool is_frozen = p_.has(Stages::frozen);
    const Scaling scaling = p_.scaling(is_frozen ? 0 : count);
    const double* rstd = p_.rstd + unit.groups.begin;
    double *gain = column(task, kGain), *mean_g = column(task, kMeanG),
           *mean_gx = column(task, kMeanGx);
    for (int64_t group = 0; group < unit.groups.count; ++group) {
      gain[group] = scaling.dx_gain(rstd[group]);
      mean_g[group] = is_frozen ? 0 : scaling.mean_g(mean_g[group]);
      mean_gx[group] = is_frozen ? 0 : scaling.mean_gx(mean_gx[group], rstd[group]);
    }
    for (Column which : {kGain, kMeanG, kMeanGx}) spread(column(task, which), task, unit, which);
  }

  void add_to_partials(const Task& task, const ChannelUnits::Unit& unit,
                       const PartialSums& sums) const {
    if (task.is_first) partials_.clear(task.block, {0, shape_.channels});
    int64_t first = unit.channels.begin % shape_.channels;
    for (int64_t done = 0; done < unit.channels.count; first = 0) {
      const int64_t count = std::min(unit.channels.count - done, shape_.channels - first);
      PartialSums block{partials_.dbias(task.block) + first, partials_.dweight(task.block) + first,
                        0};
      absorb(kGradientSums, block, {sums.first + done, sums.second + done, 0}, count);
      done += count;
    }
  }

  // Overwrites the sums where channels share a parameter.
  void write_parameters(const PartialSums& sums, Span channels) const {
    auto write = [&](double* values, int64_t sharing, ParameterGradient gradient) {
      const int64_t count = channels.count / sharing;
      for (int64_t i = 0; sharing > 1 && i < count; ++i) {
        values[i] = std::accumulate(values + i * sharing, values + (i + 1) * sharing, 0.0);
      }
      write_gradient(values, {channels.begin / sharing, count}, gradient);
    };
    write(sums.first, p_.channels_per_bias, p_.dbias);
    write(sums.second, p_.channels_per_weight, p_.dweight);
  }

  const ChannelBackward& p_;
  TileGrid reduced_;
  GradientPartials partials_;
};

}  // namespace

void solve(const ChannelBackward& problem, Workspace& workspace) {
  require_stages(problem.pipeline.stages, kChannelStages, "the CPU's kernels");
  if (has_wide_groups(problem)) return solve_in_slices(problem, workspace);
  const ChannelUnits units(problem, reduces(problem));
  Work work{units.count, units.count, units.effort, problem.exchange != nullptr};
  if (needs_partials(problem)) {
    work.blocks =
        std::clamp(GradientPartials::affordable_blocks(problem.shape.channels, true, units.bytes),
                   int64_t{1}, units.count);
  }
  const Schedule schedule(work);
  const Job job(problem, units, work, schedule, workspace);
  schedule.run(job, workspace);
  job.finish();
}

}  // namespace pynorm::cpu
