// Layer, RMS and L2 norm, forward.
#include <utility>

#include "cpu/runtime/drivers.h"
#include "cpu/runtime/schedule.h"
#include "feature_tiling.h"
#include "quantizer.h"

namespace pynorm::cpu {
namespace {

const FeatureOperand& normalized(const FeatureForward& p) { return p.total.data ? p.total : p.x; }

// The add is elementwise, so rows that are contiguous in every operand can be joined into one.
void join_rows(Tile& tile) {
  bool adjoin = true;
  tile.for_each_operand([&](const Operand& operand) {
    adjoin &= operand.row_stride == tile.width * size_of(operand.dtype);
  });
  if (adjoin) tile.width *= std::exchange(tile.rows, 1);
}

// A slot holds a unit's rstd, then its mean and m2 for each segment.
class Job : public OptionalSteps {
 public:
  Job(const FeatureForward& problem, const FeatureTiling& tiling, const Schedule& schedule,
      Workspace& workspace)
      : p_(problem),
        tiling_(tiling),
        applied_(tiling.at_least(schedule.least_apply_parts())),
        weight_(tiling.along_reduced(p_.weight), p_.weight_offset, 1, p_.shape,
                normalized(p_).dtype, schedule.threads, workspace),
        bias_(tiling.along_reduced(p_.bias), 0, 0, p_.shape, normalized(p_).dtype, schedule.threads,
              workspace),
        quantizer_(p_, schedule.threads, workspace),
        columns_(p_.shape, schedule.threads, workspace),
        caching_(tiling.bytes * (p_.total.data  ? 4
                                 : p_.gate.data ? 3
                                                : 2),
                 tiling.unit_bytes, schedule.by_unit) {
    reduce_parts = tiling.segments.pieces;
    apply_parts = quantizer_ ? 1 : applied_.pieces;
    slot_size = tiling.slot_size(reduce_parts) + tiling.size_of_parameters();
    auto is_read = [&](const FeatureOperand& out) {
      return out.data == p_.x.data || out.data == p_.residual.data || out.data == p_.gate.data;
    };
    streams_y_ = caching_.is_large && !is_read(p_.y);
    if (p_.total.data && !is_read(p_.total) && caching_.prefetches_units) {
      totals_ = workspace.take<char>(schedule.threads * totals_stride());
    }
  }

  bool in_batches(Task& task) const {
    // An RMS norm with a bias has the moments of one form and the result of another.
    const bool has_two_forms = p_.bias.data && !p_.scaling.centred;
    if (!tiling_.takes_batches() || p_.residual.data || quantizer_ || has_two_forms) return false;
    const auto unit = tiling_.unit(task);
    const Span row = tiling_.segments[0];
    Tile tile = tiling_.tile(unit, row, task.memory, caching_);
    tile.x = tiling_.operand(p_.x, unit, row);
    tile.y = {tiling_.operand(p_.y, unit, row), streams_y_};
    tile.weight = weight_.segment(unit.outer.begin, row, task.thread);
    tile.bias = bias_.segment(unit.outer.begin, row, task.thread);
    tile.negligible_variance = negligible_variance(p_.scaling, p_.shape.reduced);
    if (p_.mean) tile.first = p_.mean + unit.first_statistic;
    if (p_.rstd) tile.found_rstd = p_.rstd + unit.first_statistic;
    plan_batches(tile);
    task.done = run_in_batches(kForward, tile);
    return task.done == tile.rows;
  }

  void reduce(const Task& task, int64_t part) const {
    const auto unit = tiling_.unit(task);
    const Span segment = tiling_.segments[part];
    Tile tile = tiling_.tile(unit, segment, task.memory, caching_);
    // The other stages run after the moments.
    tile.pipeline.stages = tile.pipeline.stages & Stages::gate_x;
    if (!p_.has(Stages::gate_x)) tile.gate = {};
    if (p_.residual.data) add_residual(task, unit, segment, tile);
    tile.x = source(task, unit, segment);
    if (!caching_.prefetches_units) {
      if (!p_.residual.data) look_ahead_in_inputs(kMoments, tile);
    } else if (p_.residual.data) {
      tile.x.ahead = to_next(p_.residual, tile.x, unit, segment);
    }
    tile.negligible_variance = negligible_variance(p_.scaling, p_.shape.reduced);
    const PartialSums sums = tiling_.sums_in(task.slot, part);
    tile.first = sums.first;
    tile.second = sums.second;
    columns_.run(kMoments, tile, task.thread);
  }

  void merge(const Task& task) const {
    const auto unit = tiling_.unit(task);
    const int64_t count = unit.statistics();
    PartialSums total = tiling_.sums_in(task.slot, 0);
    for (int64_t part = 1; part < reduce_parts; ++part) {
      // Without a mean, m2 is a plain sum.
      absorb(p_.scaling.centred ? kMoments : kGradientSums, total, tiling_.sums_in(task.slot, part),
             count);
    }
    kernels().rstd(p_.scaling, total.second, task.slot, count);
    if (p_.mean) std::copy_n(total.first, count, p_.mean + unit.first_statistic);
    if (p_.rstd) std::copy_n(task.slot, count, p_.rstd + unit.first_statistic);
    if (tiling_.per_statistic) tiling_.read_parameters(unit, task.slot + slot_size);
  }

  void apply(const Task& task, int64_t part) const {
    const auto unit = tiling_.unit(task);
    if (!quantizer_) {
      const Span segment = applied_[part];
      return normalize(task, unit, segment, {tiling_.operand(p_.y, unit, segment), streams_y_});
    }
    quantizer_.write(tiling_.operand(p_.y, unit, {}), unit.statistics(), unit.first_statistic,
                     task.thread, [&](Span rows, Span columns, float* to) {
                       const Operand floats{reinterpret_cast<char*>(to), DType::float32, 0,
                                            columns.count * 4};
                       normalize(task, unit, columns, floats, &rows);
                     });
  }

  int64_t reduce_parts, apply_parts, slot_size;

 private:
  void normalize(const Task& task, const FeatureTiling::Unit& unit, Span segment, Output out,
                 const Span* some_rows = nullptr) const {
    Tile tile = tiling_.tile(unit, segment, task.memory, caching_, p_.bias.data);
    tile.x = source(task, unit, segment);
    if (caching_.prefetches_units) {
      tile.x.ahead = to_next(p_.x, tile.x, unit, segment);
      tile.gate.ahead = tiling_.to_next(p_.gate, unit);
    }
    if (!caching_.holds_unit) look_ahead_in_inputs(kNormalize, tile);
    tile.y = out;
    tile.weight = weight_.segment(unit.outer.begin, segment, task.thread);
    tile.bias = bias_.segment(unit.outer.begin, segment, task.thread);
    tile.mean = tiling_.sums_in(task.slot, 0).first;
    tile.rstd = task.slot;
    if (tiling_.per_statistic) tiling_.use_parameters(task.slot + slot_size, tile);
    if (some_rows) {
      tile.x.data += some_rows->begin * tile.x.row_stride;
      for (auto member : kStatisticInputs) {
        if (tile.*member) tile.*member += some_rows->begin;
      }
      tile.rows = some_rows->count;
    } else {
      look_ahead_in_output(tile, tile.y);
    }
    columns_.run(kNormalize, tile, task.thread);
  }

  // The prefetch distance from `from` to the next unit of `array`, or 0 if the two differ in dtype
  // or strides.
  int64_t to_next(const FeatureOperand& array, const Operand& from, const FeatureTiling::Unit& unit,
                  Span segment) const {
    const Operand here = tiling_.operand(array, unit, segment);
    if (here.dtype != from.dtype || here.row_stride != from.row_stride ||
        here.depth_stride != from.depth_stride)
      return 0;
    return reinterpret_cast<intptr_t>(here.data) - reinterpret_cast<intptr_t>(from.data) +
           tiling_.to_next(array, unit);
  }

  int64_t totals_stride() const { return ceil_div(tiling_.unit_bytes, kCacheLine) * kCacheLine; }

  // What is normalized. A total that is streamed to memory is read back from the thread's copy.
  Operand source(const Task& task, const FeatureTiling::Unit& unit, Span segment) const {
    if (!totals_) return tiling_.operand(normalized(p_), unit, segment);
    const FeatureOperand copy{totals_ + task.thread * totals_stride(), p_.total.dtype,
                              p_.shape.reduced * tiling_.inners.length,
                              p_.shape.rows ? p_.shape.reduced : 1,
                              p_.shape.rows ? 1 : tiling_.inners.length};
    return tiling_.operand(copy, {}, segment);
  }

  void add_residual(const Task& task, const FeatureTiling::Unit& unit, Span segment,
                    Tile tile) const {
    tile.x = tiling_.operand(p_.x, unit, segment);
    tile.residual = tiling_.operand(p_.residual, unit, segment);
    look_ahead_in_inputs(kAdd, tile);
    tile.total = {tiling_.operand(p_.total, unit, segment), totals_ != nullptr};
    look_ahead_in_output(tile, tile.total);
    if (totals_) tile.kept_total = source(task, unit, segment);
    join_rows(tile);
    columns_.run(kAdd, tile, task.thread);
  }

  const FeatureForward& p_;
  const FeatureTiling& tiling_;
  Split applied_;
  FeatureParameter weight_, bias_;
  Quantizer quantizer_;
  NarrowColumns columns_;
  Caching caching_;
  bool streams_y_;
  char* totals_ = nullptr;
};

}  // namespace

void solve(const FeatureForward& problem, Workspace& workspace) {
  const FeatureTiling tiling(problem, normalized(problem).dtype, 4 * get_num_threads());
  const Schedule schedule({tiling.units, tiling.units, tiling.effort});
  schedule.run(Job(problem, tiling, schedule, workspace), workspace);
}

}  // namespace pynorm::cpu
