// Layer, RMS and L2 norm, backward.
#include "cpu/runtime/drivers.h"
#include "cpu/runtime/schedule.h"
#include "feature_tiling.h"

namespace pynorm::cpu {
namespace {

bool wants_dweight_or_dbias(const FeatureBackward& p) { return p.dweight.data || p.dbias.data; }
// Whether dweight or dbias needs a sum over the statistics. With parameters per statistic they do
// not, since they are the sums that dx needs anyway.
bool wants_parameters(const FeatureBackward& p) {
  return wants_dweight_or_dbias(p) && !p.has(Stages::parameters_per_statistic);
}
bool wants_inputs(const FeatureBackward& p) { return p.dx.data || p.dgate.data; }
bool sums_dbias(const FeatureBackward& p) {
  return p.scaling.centred || p.bias.data || p.dbias.data;
}
int64_t set_count(const FeatureBackward& p) {
  return p.has(Stages::parameter_sets) ? p.shape.outer : 1;
}

// Along rows, the pass that writes dx also sums the parameters' gradients, which saves them a pass
// of their own. That pass is used even if dx is not wanted, so that the gradients have the same
// bits either way.
bool sums_with_dx(const FeatureBackward& p) {
  return wants_parameters(p) && (p.shape.rows || NarrowColumns::suits(p.shape));
}

// Whether dz should be kept from the first pass, because the activation is costly to recompute.
bool would_keep_dz(const FeatureBackward& p) {
  return p.shape.rows && p.shape.reduced <= kMaxSegment && wants_inputs(p) &&
         cost_of(p.pipeline.stages & kActivations) > 1;
}

// A slot holds a unit's two sums for each segment. They are merged into the first segment's.
//
// Where a set of parameters has too few rows to justify partial sums as long as a row, one thread
// takes each segment through all the rows. Its sums are then complete, and go straight to dweight
// and dbias.
class Job : public OptionalSteps {
 public:
  Job(const FeatureBackward& problem, const FeatureTiling& tiling, const Work& work,
      const Schedule& schedule, Workspace& workspace)
      : p_(problem),
        tiling_(tiling),
        applied_(tiling.at_least(schedule.least_apply_parts())),
        weight_(tiling.along_reduced(p_.weight), p_.weight_offset, 1, p_.shape, p_.x.dtype,
                schedule.threads, workspace),
        bias_(tiling.along_reduced(p_.bias), 0, 0, p_.shape, p_.x.dtype, schedule.threads,
              workspace),
        blocks_per_set_(work.blocks / set_count(p_)),
        by_segment_(work.whole_blocks),
        partials_(by_segment_ ? schedule.threads : wants_parameters(p_) * work.blocks,
                  by_segment_ ? applied_.length : p_.shape.reduced, sums_dbias(p_), workspace),
        columns_(p_.shape, schedule.threads, workspace),
        caching_((p_.gate.data ? 5 : 3) * tiling.bytes, 2 * tiling.unit_bytes, schedule.by_unit),
        keeps_dz_(would_keep_dz(p_) && schedule.by_unit) {
    if (sums_with_dx(p_) && p_.x.dtype != DType::float64) {
      recent_by_thread_ = schedule.by_unit || by_segment_;
      recent_stride_ = (by_segment_ ? 1 : applied_.pieces) * recent_part();
      // The padding keeps the hardware prefetcher, which runs past the end of a thread's sums, from
      // taking the next thread's cache lines on every row.
      recent_size_ = 2 * recent_stride_ + (schedule.by_unit && schedule.threads > 1) * kKiB;
      recent_ = workspace.take<float>((recent_by_thread_ ? schedule.threads : work.blocks) *
                                      recent_size_);
    }
    reduce_parts = wants_inputs(p_) || tiling.per_statistic ? tiling.segments.pieces : 0;
    apply_parts = applied_.pieces;
    slot_size = tiling.slot_size(reduce_parts) + tiling.size_of_parameters();
  }

  bool in_batches(Task& task) const {
    if (!tiling_.takes_batches() || !wants_inputs(p_)) return false;
    const auto unit = tiling_.unit(task);
    const Span row = tiling_.segments[0];
    Tile tile = tile_of(task, unit, row);
    add_results(unit, row, tile);
    if (wants_parameters(p_)) open_parameter_sums(task, 0, tile);
    plan_batches(tile);
    task.done = run_in_batches(kBackward, tile);
    if (task.done < tile.rows) return false;
    close_parameter_sums(task, row, tile);
    return true;
  }

  void prepare(const Task& task) const {
    if (!tiling_.per_statistic) return;
    tiling_.read_parameters(tiling_.unit(task), task.slot + slot_size);
  }

  void reduce(const Task& task, int64_t part) const {
    const auto unit = tiling_.unit(task);
    const Span segment = tiling_.segments[part];
    Tile tile = tile_of(task, unit, segment);
    if (!caching_.prefetches_units) look_ahead_in_inputs(kGradientSums, tile);
    const PartialSums sums = tiling_.sums_in(task.slot, part);
    tile.first = sums.first;
    tile.second = sums.second;
    columns_.run(kGradientSums, tile, task.thread);
  }

  void merge(const Task& task) const {
    if (reduce_parts == 0) return;
    const auto unit = tiling_.unit(task);
    PartialSums total = tiling_.sums_in(task.slot, 0);
    for (int64_t part = 1; part < reduce_parts; ++part) {
      absorb(kGradientSums, total, tiling_.sums_in(task.slot, part), unit.statistics());
    }
    if (tiling_.per_statistic) write_and_weigh(task, unit, total);
  }

  void apply(const Task& task, int64_t part) const {
    const auto unit = tiling_.unit(task);
    const Span segment = applied_[part];
    Tile tile = tile_of(task, unit, segment);
    if (!caching_.holds_unit || !wants_inputs(p_)) look_ahead_in_inputs(kInputGradient, tile);
    if (wants_parameters(p_)) open_parameter_sums(task, part, tile);
    if (wants_parameters(p_) && !sums_with_dx(p_)) {  // first: dx may overwrite dy
      run(kParameterSums, tile);
    }
    if (wants_inputs(p_) || sums_with_dx(p_)) write_dx(task, unit, segment, tile);
    close_parameter_sums(task, segment, tile);
  }

  void finish() const {
    if (by_segment_ || !wants_parameters(p_)) return;
    partials_.total(set_count(p_), [&](int64_t block, Span span) {
      write_parameters(block, block / blocks_per_set_, span, span.begin);
    });
  }

  int64_t reduce_parts, apply_parts, slot_size;

 private:
  // An array that holds `value`, 0 or 1, for each statistic of a tile.
  static const double* all(int value) {
    static_assert(kMaxStatistics <= kMaxSegment);
    return static_cast<const double*>(constant(value, DType::float64).data);
  }

  Tile tile_of(const Task& task, const FeatureTiling::Unit& unit, Span segment) const {
    Tile tile = tiling_.tile(unit, segment, task.memory, caching_, sums_dbias(p_));
    tile.x = tiling_.operand(p_.x, unit, segment);
    tile.dy = tiling_.operand(p_.dy, unit, segment);
    tile.mean = p_.mean ? p_.mean + unit.first_statistic : all(0);
    tile.rstd = p_.has(Stages::from_output) ? all(1) : p_.rstd + unit.first_statistic;
    tile.gain = p_.rstd + unit.first_statistic;
    tile.weight = weight_.segment(unit.outer.begin, segment, task.thread);
    tile.bias = bias_.segment(unit.outer.begin, segment, task.thread);
    if (tiling_.per_statistic) tiling_.use_parameters(task.slot + slot_size, tile);
    if (keeps_dz_) {
      tile.kept_dz = Operand{reinterpret_cast<char*>(task.memory->kept_dz + segment.begin),
                             DType::float32, 0, p_.shape.reduced * size_of(DType::float32)};
    }
    return tile;
  }

  // With parameters per statistic, the unweighted sums are dbias and dweight. This writes those,
  // and then multiplies the sums by the weight for dx.
  void write_and_weigh(const Task& task, const FeatureTiling::Unit& unit, PartialSums sums) const {
    const Span span{unit.first_statistic, unit.statistics()};
    write_gradient(sums.first, span, p_.dbias), write_gradient(sums.second, span, p_.dweight);
    const double* weight = tiling_.weights_in(task.slot + slot_size);
    for (int64_t i = 0; i < span.count; ++i)
      sums.first[i] *= weight[i], sums.second[i] *= weight[i];
  }

  void add_results(const FeatureTiling::Unit& unit, Span segment, Tile& tile) const {
    tile.dtotal = tiling_.operand(p_.dtotal, unit, segment);
    auto result = [&](const FeatureOperand& array, bool accumulate) {
      return output(tile, tiling_.operand(array, unit, segment), caching_, accumulate);
    };
    tile.dx = result(p_.dx, p_.accumulate_dx);
    if (p_.dx_copy.data) tile.dx_copy = result(p_.dx_copy, false);
    if (p_.dgate.data) tile.dgate = result(p_.dgate, p_.accumulate_dgate);
  }

  void write_dx(const Task& task, const FeatureTiling::Unit& unit, Span segment, Tile& tile) const {
    if (caching_.prefetches_units) {
      tile.x.ahead = tiling_.to_next(p_.x, unit);
      tile.dy.ahead = tiling_.to_next(p_.dy, unit);
      tile.gate.ahead = tiling_.to_next(p_.gate, unit);
    }
    add_results(unit, segment, tile);
    if (tile.dtotal.data) tile.dtotal.ahead = lookahead(tile, tile.dtotal);
    look_ahead_in_output(tile, tile.dx);
    tile.sum_g = reduce_parts ? tiling_.sums_in(task.slot, 0).first : all(0);
    tile.sum_gx = reduce_parts ? tiling_.sums_in(task.slot, 0).second : all(0);
    columns_.run(kInputGradient, tile, task.thread);
  }

  // Whole cache lines, with room for a last vector that starts anywhere.
  int64_t recent_part() const { return (ceil_div(applied_.length, 16) + 1) * 16; }

  void open_parameter_sums(const Task& task, int64_t part, Tile& tile) const {
    const int64_t block = by_segment_ ? task.thread : task.block;
    const Span span{by_segment_ ? 0 : applied_[part].begin, applied_[part].count};
    const bool starts = task.is_first && task.done == 0;
    if (starts) partials_.clear(block, span);
    tile.dweight = partials_.dweight(block) + span.begin;
    if (sums_dbias(p_)) tile.dbias = partials_.dbias(block) + span.begin;
    if (!recent_) return;
    tile.earlier_rows = task.done;
    tile.recent_dweight = recent_ + (by_segment_ ? 0 : part * recent_part()) +
                          (recent_by_thread_ ? task.thread : task.block) * recent_size_;
    tile.recent_dbias = tile.recent_dweight + recent_stride_;
    if (!starts) return;
    std::fill_n(tile.recent_dweight, recent_part(), 0.0f);
    if (sums_dbias(p_)) std::fill_n(tile.recent_dbias, recent_part(), 0.0f);
  }

  void close_parameter_sums(const Task& task, Span segment, const Tile& tile) const {
    // The float32 sums are flushed at the same rows for any number of threads, since that decides
    // how they are rounded.
    const int64_t units = std::max<int64_t>(kMostRecentRows / tiling_.unit_statistics, 1);
    if (recent_ && (task.is_last || (task.unit + 1) % units == 0)) {
      kernels().empty_into(tile.recent_dweight, tile.dweight, segment.count);
      if (tile.dbias) kernels().empty_into(tile.recent_dbias, tile.dbias, segment.count);
    }
    if (by_segment_ && task.is_last) write_parameters(task.thread, task.block, segment);
  }

  // The sums of `span` start at `offset` in their block.
  void write_parameters(int64_t block, int64_t set, Span span, int64_t offset = 0) const {
    span.begin += set * p_.shape.reduced;
    write_gradient(partials_.dweight(block) + offset, span, p_.dweight);
    if (p_.dbias.data) write_gradient(partials_.dbias(block) + offset, span, p_.dbias);
  }

  const FeatureBackward& p_;
  const FeatureTiling& tiling_;
  Split applied_;
  FeatureParameter weight_, bias_;
  int64_t blocks_per_set_;
  bool by_segment_;
  GradientPartials partials_;
  NarrowColumns columns_;
  Caching caching_;
  bool keeps_dz_;
  // Float32 sums of the latest rows. A thread that takes a block from end to end reuses one buffer.
  float* recent_ = nullptr;
  int64_t recent_stride_ = 0, recent_size_ = 0;
  bool recent_by_thread_ = false;
};

}  // namespace

void solve(const FeatureBackward& problem, Workspace& workspace) {
  static_assert(kMaxSegment <= kMostKept);
  const int64_t most_rows =
      would_keep_dz(problem) ? kMostKept / problem.shape.reduced : kMaxStatistics;
  const FeatureTiling tiling(problem, problem.x.dtype, kUnitsForAnyTeam, most_rows);
  Work work{tiling.units, tiling.units, tiling.effort};
  if (wants_parameters(problem)) {
    const int64_t sets = set_count(problem);
    const int64_t affordable = GradientPartials::affordable_blocks(
        sets * problem.shape.reduced, sums_dbias(problem), tiling.bytes);
    work.whole_blocks = affordable == 0;
    work.all_at_once = work.whole_blocks && tiling.segments.pieces > 1;
    work.blocks = sets * std::clamp(affordable, int64_t{1}, tiling.units / sets);
  }
  const Schedule schedule(work);
  const Job job(problem, tiling, work, schedule, workspace);
  schedule.run(job, workspace);
  job.finish();
}

}  // namespace pynorm::cpu
