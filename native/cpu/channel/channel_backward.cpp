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
        partials_(needs_partials(p_) * work.blocks, shape_.channels, true, workspace),
        count_(p_.has(Stages::frozen) ? 0 : static_cast<double>(shape_.values_per_group())) {
    reduce_parts = reduces(p_) ? reduced_.parts() : 0;
    apply_parts = p_.dx.data || p_.dskip.data ? applied_.parts() : 0;
    slot_size = kColumnCount * column_size() + reduced_.sums_size();
  }

  bool in_batches(Task& task) const {
    if (!takes_batches(reduced_) || !p_.dx.data) return false;
    const auto unit = unit_of(task);
    prepare(task);
    Tile tile = tile_of(task, unit, false);
    add_results(task, unit, tile);
    const PartialSums sums = reduced_.total_in(column(task, kColumnCount));
    tile.first = sums.first, tile.second = sums.second;
    const bool starts = starts_block(task);
    add_to_parameters(task, run_in_batches(kBackward, tile, task), sums, starts);
    return task.done == unit.groups.count;
  }

  void prepare(const Task& task) const {
    const auto unit = unit_of(task);
    if (p_.mean) {
      spread(p_.mean + unit.groups.begin, task, unit, kMean);
    } else {
      std::fill_n(column(task, kMean), unit.channels.count, 0.0);
    }
    spread(p_.rstd + unit.groups.begin, task, unit, kRstd);
    read_parameters(task, unit);
  }

  void reduce(const Task& task, int64_t part) const {
    const auto unit = unit_of(task);
    reduced_.run_tile(kGradientSums, tile_of(task, unit, false), part, unit.channels.count,
                      !caching_.prefetches_units, column(task, kColumnCount));
  }

  void merge(const Task& task) const {
    const auto unit = unit_of(task);
    const PartialSums weighted = weighted_sums(task);
    if (p_.has(Stages::frozen)) {  // the statistics are constants
      std::fill_n(weighted.first, unit.channels.count, 0.0);
      std::fill_n(weighted.second, unit.channels.count, 0.0);
    }
    if (!reduces(p_)) return;
    const PartialSums sums =
        reduced_.merged(kGradientSums, column(task, kColumnCount), unit.channels.count);
    auto weigh = [&](const double* from, double* to) {
      kernels().weigh(from, column(task, kWeight), unit.channels.count, shape_.group_size(), to);
    };
    if (!p_.has(Stages::frozen))
      weigh(sums.first, weighted.first), weigh(sums.second, weighted.second);
    p_.exchange ? post(weighted, unit) : add_to_parameters(task, unit, sums, starts_block(task));
  }

  template <class TaskOf>
  void exchange(const TaskOf& task_of) const {
    if (!p_.exchange) return;
    const PartialSums sums = gather(kGradientSums);
    count_ = sums.count;
    for (int64_t index = 0; index < units_.count; ++index) {
      const Task task = task_of(index);
      const auto unit = units_[index];
      const PartialSums all = share_of(sums, unit);
      std::copy_n(all.first, unit.groups.count, column(task, kSumG));
      std::copy_n(all.second, unit.groups.count, column(task, kSumGx));
      write_parameters(reduced_.total_in(column(task, kColumnCount)), unit.channels);
    }
  }

  void apply(const Task& task, int64_t part) const {
    const auto unit = unit_of(task);
    Tile tile = tile_of(task, unit, true);
    add_results(task, unit, tile);
    tile.sum_g = column(task, kSumG), tile.sum_gx = column(task, kSumGx);
    tile.scaling = p_.scaling(count_);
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

  void add_results(const Task& task, const ChannelUnits::Unit& unit, Tile& tile) const {
    tile.pipeline = pipeline_for_tiles(p_);
    tile.gain = tile.rstd;
    tile.dx = output(tile, operand(p_.dx, task, unit), caching_, p_.accumulate_dx);
    tile.dskip = output(tile, operand(p_.dskip, task, unit), caching_, p_.accumulate_dskip);
  }

  // For each channel, its group's Σ g and Σ g * x̂, which hold the weight.
  PartialSums weighted_sums(const Task& task) const {
    return {column(task, kSumG), column(task, kSumGx), count_};
  }

  static bool starts_block(const Task& task) { return task.is_first && task.done == 0; }

  void add_to_parameters(const Task& task, const ChannelUnits::Unit& unit, const PartialSums& sums,
                         bool starts) const {
    if (!needs_partials(p_)) return write_parameters(sums, unit.channels);
    if (starts) partials_.clear(task.block, {0, shape_.channels});
    int64_t first = unit.channels.begin % shape_.channels;
    for (int64_t done = 0; done < unit.channels.count; first = 0) {
      const int64_t count = std::min(unit.channels.count - done, shape_.channels - first);
      kernels().add_into(sums.first + done, partials_.dbias(task.block) + first, count);
      kernels().add_into(sums.second + done, partials_.dweight(task.block) + first, count);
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
  mutable double count_;  // values per statistic, over all ranks after the exchange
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
