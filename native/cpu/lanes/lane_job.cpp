// The driver for short statistics, forward and backward. Each unit is transposed into vector lanes,
// computed, and transposed back.
#include <cstring>
#include <utility>

#include "cpu/runtime/parameters.h"
#include "cpu/runtime/schedule.h"
#include "lane_problem.h"

namespace pynorm::cpu {
namespace {

// A unit stays in the L1 cache, and has enough lanes to amortize the work that is done once per
// row.
constexpr int64_t kUnitValues = 4096, kUnitRows = 128;
constexpr int64_t kMostGrains = 31;  // which bounds the float32 additions to a gradient
constexpr int64_t kLeastRun = 32;    // the fewest neighbouring values that are moved together

struct Unit {
  int64_t batch;
  Span items, groups;
  int64_t lanes, rows;
};

class Units {
 public:
  explicit Units(const LaneProblem& p)
      : values_(p.runs * p.run), groups_(Split::into(p.groups, most_groups_of(p))) {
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
  // Groups that share an item's own parameters stay together, so that its gradients are complete
  // within one unit.
  static int64_t most_groups_of(const LaneProblem& p) {
    if (p.sets == SetFor::each_item && !p.weight.sharing) return p.groups;
    return std::max(kUnitRows / (p.runs * p.run), ceil_div(kLeastRun, p.run));
  }

  int64_t values_;
  Split groups_, items_;
};

// Transposes `width` neighbouring values of each item into as many rows of lanes, or back if not
// `inwards`. Lanes past the last item get zeros, which add nothing to a gradient.
void move_rows(char* items, int64_t stride, char* lanes, int64_t width, int64_t size,
               const Unit& unit, bool inwards) {
  const int64_t count = unit.items.count, row_bytes = unit.lanes * size;
  if (!inwards)
    return kernels().transpose(lanes, row_bytes, items, stride * size, width, count, size);
  if (count < unit.lanes) std::memset(lanes, 0, width * row_bytes);
  kernels().transpose(items, stride * size, lanes, row_bytes, count, width, size);
}

// A bump allocator over a unit's slot.
struct Room {
  double* take(int64_t count) { return std::exchange(unused, unused + count); }

  double* unused;
};

// Moves a parameter and its gradient between their arrays and a unit's lanes.
class UnitParameter {
 public:
  UnitParameter(const LaneProblem& p, const ItemParameter& parameter, double if_absent)
      : p_(p), given_(parameter), if_absent_(if_absent), per_item_(p.sets == SetFor::each_item) {}

  // The number of values in one parameter set.
  int64_t length() const { return span({0, p_.groups}).count; }
  // The doubles that a slot needs for the parameter's index, values and gradient, and for a buffer
  // to transpose them through.
  int64_t room(const Units& units) const {
    return units.most_rows +
           3 * span({0, units.most_groups}).count * (per_item_ ? units.most_lanes : 1);
  }

  LaneParameter read(const Unit& unit, bool with_gradient, Room& room) const {
    const Span values = span(unit.groups);
    const int64_t count = values.count * (per_item_ ? unit.lanes : 1);
    auto* index = reinterpret_cast<int32_t*>(room.take(unit.rows));
    const LaneParameter lanes{index, room.take(count), with_gradient ? room.take(count) : nullptr};
    if (with_gradient) std::fill_n(lanes.gradient, count, 0.0);
    for (int32_t run = 0; run < p_.runs; ++run) {
      const int32_t sharing = given_.sharing, width = unit.groups.count * p_.run;
      for (int32_t i = 0; sharing && i < values.count; ++i) index = std::fill_n(index, sharing, i);
      for (int32_t done = 0; !sharing && done < width; done += p_.run) {
        for (int32_t i = 0; i < p_.run; ++i) *index++ = run * p_.run + i;
      }
    }

    Vector from = given_.values;
    Span place{unit.batch * given_.batch_stride + values.begin, count};
    if (per_item_ && from.data) {
      const int64_t size = size_of(from.dtype);
      char* items = static_cast<char*>(from.data) +
                    (place.begin + unit.items.begin * given_.item_stride) * size;
      from.data = room.unused, place.begin = 0;
      move_rows(items, given_.item_stride, static_cast<char*>(from.data), values.count, size, unit,
                true);
    }
    read_parameter(from, given_.offset, if_absent_, place, lanes.values);
    return lanes;
  }

  void add_gradient(const LaneParameter& lanes, const Unit& unit, double* sums) const {
    const Span values = span(unit.groups);
    kernels().add_into(lanes.gradient, sums + values.begin, values.count);
  }

  void write_gradient_of_items(const LaneParameter& lanes, const Unit& unit, Room room) const {
    if (!given_.gradient.data) return;
    const Span values = span(unit.groups);
    double* items = room.unused;
    move_rows(reinterpret_cast<char*>(items), values.count, reinterpret_cast<char*>(lanes.gradient),
              values.count, sizeof(double), unit, false);
    const int64_t first = (unit.batch * p_.items + unit.items.begin) * length() + values.begin;
    const int64_t together = values.count == length() ? unit.items.count : 1;
    for (int64_t item = 0; item < unit.items.count; item += together) {
      write_gradient(items + item * values.count,
                     {first + item * length(), together * values.count}, given_.gradient);
    }
  }

  void write_gradient_of_set(const double* sums, int64_t set, Span piece) const {
    const int64_t count = std::min(piece.count, length() - piece.begin);
    if (count <= 0) return;
    write_gradient(sums + piece.begin, {set * length() + piece.begin, count}, given_.gradient);
  }

 private:
  // The values that some groups take.
  Span span(Span groups) const {
    if (!given_.sharing) return {0, p_.runs * p_.run};
    return {groups.begin * p_.run / given_.sharing, groups.count * p_.run / given_.sharing};
  }

  const LaneProblem& p_;
  const ItemParameter& given_;
  double if_absent_;
  bool per_item_;
};

bool wants_gradients(const LaneProblem& p) {
  return p.weight.gradient.data || p.bias.gradient.data;
}
bool needs_partials(const LaneProblem& p) {
  return wants_gradients(p) && p.sets != SetFor::each_item;
}
int64_t set_count(const LaneProblem& p) { return p.sets == SetFor::each_batch ? p.batches : 1; }
int64_t length_of_partials(const LaneProblem& p) {
  return std::max(UnitParameter(p, p.weight, 1).length(), UnitParameter(p, p.bias, 0).length());
}

static_assert(sizeof(KernelMemory) >= kLaneMemory);

class Job : public OptionalSteps {
 public:
  Job(const LaneProblem& problem, const Units& units, const Work& work, Workspace& workspace)
      : p_(problem),
        units_(units),
        weight_(p_, p_.weight, 1),
        bias_(p_, p_.bias, 0),
        is_backward_(p_.arrays[kDy].data),
        blocks_per_set_(work.blocks / set_count(p_)),
        partials_(needs_partials(p_) * work.blocks, length_of_partials(p_), true, workspace) {
    int arrays = 0;
    for (const ItemArray& array : p_.arrays) arrays += !!array.data + array.accumulate;
    slot_size = (arrays * units.most_rows + 2 * units.most_groups) * units.most_lanes +
                weight_.room(units) + bias_.room(units);
  }

  void apply(const Task& task, int64_t) const {
    const Unit unit = units_[task.unit];
    Room room{task.slot};
    LaneTile tile{p_.runs,
                  unit.groups.count,
                  p_.run,
                  unit.lanes,
                  p_.scaling,
                  p_.pipeline,
                  negligible_variance(p_.scaling, p_.runs * p_.run),
                  task.memory};
    for (int which = 0; which < kLaneOperandCount; ++which) {
      const ItemArray& array = p_.arrays[which];
      if (!array.data) continue;
      auto take = [&] {
        return reinterpret_cast<char*>(
            room.take(unit.rows * unit.lanes * size_of(array.dtype) / 8));
      };
      const LaneArray lanes =
          tile.arrays[which] = {take(), array.dtype, array.accumulate ? take() : nullptr};
      if (which < kFirstLaneOutput) move(array, lanes.data, unit, true);
      if (lanes.earlier) move(array, lanes.earlier, unit, true);
    }
    tile.mean = room.take(tile.groups * unit.lanes),
    tile.rstd = room.take(tile.groups * unit.lanes);
    tile.weight = weight_.read(unit, wants_gradients(p_), room);
    tile.bias = bias_.read(unit, wants_gradients(p_), room);
    const Unit next = units_[std::min(task.unit + 1, units_.count - 1)];
    tile.next_x = upcoming(p_.arrays[kX], next), tile.next_dy = upcoming(p_.arrays[kDy], next);
    tile.target = upcoming(p_.arrays[is_backward_ ? kDx : kY], unit);

    if (is_backward_ && !p_.mean) std::fill_n(tile.mean, tile.groups * unit.lanes, 0.0);
    if (is_backward_) move_statistics(tile, unit);
    kernels().run_in_lanes(tile);
    if (!is_backward_) move_statistics(tile, unit);

    for (int which = kFirstLaneOutput; which < kLaneOperandCount; ++which) {
      if (p_.arrays[which].data) move(p_.arrays[which], tile.arrays[which].data, unit, false);
    }
    if (needs_partials(p_)) {
      if (task.is_first) partials_.clear(task.block, {0, length_of_partials(p_)});
      weight_.add_gradient(tile.weight, unit, partials_.dweight(task.block));
      bias_.add_gradient(tile.bias, unit, partials_.dbias(task.block));
    } else {
      weight_.write_gradient_of_items(tile.weight, unit, room);
      bias_.write_gradient_of_items(tile.bias, unit, room);
    }
  }

  void finish() const {
    if (!needs_partials(p_)) return;
    partials_.total(set_count(p_), [&](int64_t block, Span piece) {
      weight_.write_gradient_of_set(partials_.dweight(block), block / blocks_per_set_, piece);
      bias_.write_gradient_of_set(partials_.dbias(block), block / blocks_per_set_, piece);
    });
  }

  int64_t reduce_parts = 0, apply_parts = 1, slot_size;

 private:
  void move(const ItemArray& array, char* lanes, const Unit& unit, bool inwards) const {
    const bool groups_adjoin = array.group_stride == p_.run || p_.groups == 1;
    const int64_t size = size_of(array.dtype),
                  run = (groups_adjoin ? unit.groups.count : 1) * p_.run;
    const int64_t step = groups_adjoin ? array.run_stride : array.group_stride;
    const int64_t width = step == run ? unit.rows : run;
    int64_t offset = offset_of(array, unit);
    for (int64_t row = 0; row < unit.rows; row += width, offset += step) {
      move_rows(static_cast<char*>(array.data) + offset * size, array.item_stride,
                lanes + row * unit.lanes * size, width, size, unit, inwards);
    }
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
           unit.groups.begin * array.group_stride;
  }

  void move_statistics(const LaneTile& tile, const Unit& unit) const {
    const int64_t first =
        (unit.batch * p_.items + unit.items.begin) * p_.groups + unit.groups.begin;
    for (const auto& [all, lanes] : {std::pair{p_.mean, tile.mean}, {p_.rstd, tile.rstd}}) {
      if (!all) continue;
      move_rows(reinterpret_cast<char*>(all + first), p_.groups, reinterpret_cast<char*>(lanes),
                tile.groups, sizeof(double), unit, is_backward_);
    }
  }

  const LaneProblem& p_;
  const Units& units_;
  UnitParameter weight_, bias_;
  bool is_backward_;
  int64_t blocks_per_set_;
  GradientPartials partials_;
};

}  // namespace

void solve(const LaneProblem& problem, Workspace& workspace) {
  const Units units(problem);
  const int64_t values =
      problem.batches * problem.items * problem.runs * problem.groups * problem.run;
  Work work{units.count, units.count, values * 2 * int64_t{sizeof(float)}};
  work.one_step = true;
  if (needs_partials(problem)) {
    const int64_t sets = set_count(problem);
    const int64_t affordable = GradientPartials::affordable_blocks(
        sets * length_of_partials(problem), true, values * size_of(problem.arrays[kX].dtype));
    work.blocks = sets * std::clamp(affordable, int64_t{1}, units.count / sets);
  }
  const Job job(problem, units, work, workspace);
  Schedule(work).run(job, workspace);
  job.finish();
}

}  // namespace pynorm::cpu
