// Short statistics, both directions: each unit is moved into lanes, computed, and moved back.
#include <cstring>
#include <utility>

#include "lane_problem.h"
#include "cpu/runtime/parameters.h"
#include "cpu/runtime/schedule.h"

namespace pynorm::cpu {
namespace {

// A unit stays in the nearest cache, with lanes enough to repay what is done once for each row.
constexpr int64_t kUnitValues = 4096, kUnitRows = 128;
constexpr int64_t kMostGrains = 31;  // which bounds the float32 additions to a gradient
constexpr int64_t kLeastRun = 32;    // of neighbouring values that are moved together

struct Unit {
  int64_t batch;
  Span items, groups;
  int64_t lanes, rows;
};

class Units {
 public:
  explicit Units(const LaneProblem& p)
      : values_(p.runs * p.run),
        groups_(Split::into(p.groups, std::max(kUnitRows / values_, ceil_div(kLeastRun, p.run)))) {
    most_rows = groups_.length * values_;
    // An odd number of grains keeps the rows of a unit out of each other's cache sets.
    const int64_t grains =
        (std::clamp<int64_t>(kUnitValues / most_rows / kLaneGrain, 1, kMostGrains) - 1) | 1;
    const int64_t length = std::min(grains * kLaneGrain, p.items);
    items_ = {p.items, length, ceil_div(p.items, length)};
    most_lanes = ceil_div(length, kLaneGrain) * kLaneGrain;
    most_groups = groups_.length;
    count = p.batches * items_.pieces * groups_.pieces;
  }

  Unit operator[](int64_t index) const {
    const int64_t piece = index / groups_.pieces;
    const Span items = items_[piece % items_.pieces], groups = groups_[index % groups_.pieces];
    return {piece / items_.pieces, items, groups, ceil_div(items.count, kLaneGrain) * kLaneGrain,
            groups.count * values_};
  }

  int64_t count, most_rows, most_lanes, most_groups;

 private:
  int64_t values_;
  Split groups_, items_;
};

// Which of a parameter's values each row of a unit takes.
class ParameterRows {
 public:
  ParameterRows(const LaneProblem& p, int64_t sharing) : p_(p), sharing_(sharing) {}

  int64_t length() const { return sharing_ ? p_.groups * p_.run / sharing_ : p_.runs; }
  Span span(const Unit& unit) const {
    if (!sharing_) return {0, p_.runs};
    return {unit.groups.begin * p_.run / sharing_, unit.groups.count * p_.run / sharing_};
  }

  // Calls visit(row, index within the span).
  template <class Visit>
  void for_each_row(const Unit& unit, Visit visit) const {
    const int64_t width = unit.groups.count * p_.run, sharing = sharing_ ? sharing_ : width;
    for (int64_t row = 0, index = 0; row < unit.rows; index = sharing_ ? 0 : index) {
      for (const int64_t end = row + width; row < end; ++index) {
        for (int64_t k = 0; k < sharing; ++k) visit(row++, index);
      }
    }
  }

 private:
  const LaneProblem& p_;
  int64_t sharing_;
};

static_assert(sizeof(KernelMemory) >= kLaneMemory);

class Job : public OptionalSteps {
 public:
  Job(const LaneProblem& problem, const Units& units, const Work& work, Workspace& workspace)
      : p_(problem),
        units_(units),
        weights_(p_, p_.values_per_weight),
        biases_(p_, p_.values_per_bias),
        partials_(sums(p_) * work.blocks, length_of_partials(p_), true, workspace) {
    const int arrays =
        2 + p_.backward + !!p_.addend.data + (p_.total.data || p_.accumulate) + !!p_.dx_copy.data;
    slot_size =
        (arrays * units.most_rows + 2 * units.most_groups) * units.most_lanes + 5 * units.most_rows;
  }

  static bool sums(const LaneProblem& p) { return p.dweight.data || p.dbias.data; }
  static int64_t length_of_partials(const LaneProblem& p) {
    return std::max(ParameterRows(p, p.values_per_weight).length(),
                    ParameterRows(p, p.values_per_bias).length());
  }

  void apply(const Task& task, int64_t) const {
    const Unit unit = units_[task.unit];
    double* unused = task.slot;
    auto take = [&](int64_t count) { return std::exchange(unused, unused + count); };
    auto room_for = [&](const ItemArray& array) {
      if (!array.data) return LaneArray{};
      const int64_t doubles = unit.rows * unit.lanes * size_of(array.dtype) / 8;
      return LaneArray{reinterpret_cast<char*>(take(doubles)), array.dtype};
    };
    auto gathered = [&](const ItemArray& array) {
      return move(array, room_for(array), unit, true);
    };

    LaneTile tile{p_.runs,
                  unit.groups.count,
                  p_.run,
                  unit.lanes,
                  p_.scaling,
                  p_.activation,
                  p_.relu_threshold,
                  negligible_variance(p_.scaling, p_.runs * p_.run),
                  p_.from_output,
                  task.memory};
    tile.x = gathered(p_.x), tile.dy = gathered(p_.dy), tile.addends[0] = gathered(p_.addend);
    tile.addends[1] = p_.accumulate ? gathered(p_.out) : room_for(p_.total);
    tile.out = room_for(p_.out), tile.dx_copy = room_for(p_.dx_copy);
    tile.mean = take(tile.groups * unit.lanes), tile.rstd = take(tile.groups * unit.lanes);
    double* values = take(unit.rows);
    tile.weight = spread(p_.weight, 1, p_.weight_offset, weights_, unit, values, take(unit.rows));
    tile.bias = spread(p_.bias, 0, 0, biases_, unit, values, take(unit.rows));
    const Unit next = units_[std::min(task.unit + 1, units_.count - 1)];
    tile.next_x = upcoming(p_.x, next), tile.next_dy = upcoming(p_.dy, next);
    tile.target = upcoming(p_.out, unit);
    if (p_.backward) {
      if (sums(p_))
        tile.dweight = take(2 * unit.rows),
        tile.dbias = std::fill_n(tile.dweight, 2 * unit.rows, 0.0) - unit.rows;
      if (!p_.mean) std::fill_n(tile.mean, tile.groups * unit.lanes, 0.0);
      move_statistics(tile, unit);
      kernels().run_in_lanes(tile);
      if (sums(p_)) add_to_partials(task, tile, unit);
    } else {
      kernels().run_in_lanes(tile);
      move_statistics(tile, unit);
      move(p_.total, tile.addends[1], unit, false);
    }
    move(p_.out, tile.out, unit, false), move(p_.dx_copy, tile.dx_copy, unit, false);
  }

  void finish() const {
    if (!sums(p_)) return;
    partials_.total(1, [](int64_t, Span) {});
    write_gradient(partials_.dweight(0), {0, weights_.length()}, p_.dweight);
    write_gradient(partials_.dbias(0), {0, biases_.length()}, p_.dbias);
  }

  int64_t reduce_parts = 0, apply_parts = 1, slot_size;

 private:
  // Between `width` neighbouring values of each item, and as many rows of lanes. Lanes past the
  // last item get zeros, which add nothing to a gradient.
  static void move(char* items, int64_t stride, char* lanes, int64_t width, int64_t size,
                   const Unit& unit, bool inwards) {
    const int64_t count = unit.items.count, row_bytes = unit.lanes * size;
    if (!inwards)
      return kernels().transpose(lanes, row_bytes, items, stride * size, width, count, size);
    if (count < unit.lanes) std::memset(lanes, 0, width * row_bytes);
    kernels().transpose(items, stride * size, lanes, row_bytes, count, width, size);
  }

  LaneArray move(const ItemArray& array, LaneArray lanes, const Unit& unit, bool inwards) const {
    if (!array.data) return lanes;
    const int64_t size = size_of(array.dtype), run = unit.groups.count * p_.run;
    const int64_t width = array.run_stride == run ? unit.rows : run;
    int64_t offset = offset_of(array, unit);
    for (int64_t row = 0; row < unit.rows; row += width, offset += array.run_stride) {
      move(static_cast<char*>(array.data) + offset * size, array.item_stride,
           lanes.data + row * unit.lanes * size, width, size, unit, inwards);
    }
    return lanes;
  }

  Upcoming upcoming(const ItemArray& array, const Unit& unit) const {
    if (!array.data) return {};
    const int64_t size = size_of(array.dtype);
    const char* start = static_cast<char*>(array.data) + offset_of(array, unit) * size;
    if (array.item_stride == 1) return {start, unit.lanes * size, array.run_stride * size};
    if (array.item_stride == unit.rows) return {start, unit.lanes * unit.rows * size};
    return {start, unit.rows * size, array.item_stride * size};
  }

  int64_t offset_of(const ItemArray& array, const Unit& unit) const {
    return unit.batch * array.batch_stride + unit.items.begin * array.item_stride +
           unit.groups.begin * p_.run;
  }

  void move_statistics(const LaneTile& tile, const Unit& unit) const {
    const int64_t first =
        (unit.batch * p_.items + unit.items.begin) * p_.groups + unit.groups.begin;
    for (const auto& [all, lanes] : {std::pair{p_.mean, tile.mean}, {p_.rstd, tile.rstd}}) {
      if (!all) continue;
      move(reinterpret_cast<char*>(all + first), p_.groups, reinterpret_cast<char*>(lanes),
           tile.groups, sizeof(double), unit, p_.backward);
    }
  }

  static const double* spread(Parameter parameter, double if_absent, double offset,
                              const ParameterRows& rows, const Unit& unit, double* values,
                              double* per_row) {
    if (!parameter.data) return std::fill_n(per_row, unit.rows, if_absent), per_row;
    const Span span = rows.span(unit);
    read_doubles(parameter, {unit.batch * parameter.stride + span.begin, span.count}, values);
    rows.for_each_row(unit, [&](int64_t row, int64_t i) { per_row[row] = values[i] + offset; });
    return per_row;
  }

  void add_to_partials(const Task& task, const LaneTile& tile, const Unit& unit) const {
    if (task.is_first) partials_.clear(task.block, {0, length_of_partials(p_)});
    double* dweight = partials_.dweight(task.block) + weights_.span(unit).begin;
    double* dbias = partials_.dbias(task.block) + biases_.span(unit).begin;
    weights_.for_each_row(unit, [&](int64_t row, int64_t i) { dweight[i] += tile.dweight[row]; });
    biases_.for_each_row(unit, [&](int64_t row, int64_t i) { dbias[i] += tile.dbias[row]; });
  }

  const LaneProblem& p_;
  const Units& units_;
  ParameterRows weights_, biases_;
  GradientPartials partials_;
};

}  // namespace

void solve(const LaneProblem& problem, Workspace& workspace) {
  const Units units(problem);
  const int64_t values =
      problem.batches * problem.items * problem.runs * problem.groups * problem.run;
  Work work{units.count, units.count, values * 2 * int64_t{sizeof(float)}};
  work.one_step = true;
  if (Job::sums(problem)) {
    const int64_t affordable = GradientPartials::affordable_blocks(
        Job::length_of_partials(problem), true, values * size_of(problem.x.dtype));
    work.blocks = std::clamp(affordable, int64_t{1}, units.count);
  }
  const Job job(problem, units, work, workspace);
  Schedule(work).run(job, workspace);
  job.finish();
}

}  // namespace pynorm::cpu
