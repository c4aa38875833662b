// The steps of the general kernels' two directions, between the sums of cells and their results.
#include <cmath>

#include "cpu/channel/channel_tiling.h"
#include "cpu/runtime/caching.h"
#include "cpu/runtime/drivers.h"
#include "general_schedule.h"

namespace pynorm::cpu {
namespace {

class Job {
 protected:
  // `result` is y or dx.
  Job(const GeneralProblem& problem, const GeneralUnits& units, int arrays, Vector result,
      bool reads_result, bool accumulates = false)
      : units_(units), group_(problem.group), kernels_(*kernels().general) {
    constexpr Stages kPlain = kGeneralOnly | Stages::weight | Stages::bias | Stages::broadcast |
                              Stages::clamp | Stages::frozen | Stages::exchange;
    is_plain_ = problem.x.dtype == DType::float32 && is_within(problem.pipeline.stages, kPlain) &&
                !accumulates;
    const bool is_large =
        Caching(arrays * units.values * size_of(problem.x.dtype), 0, false).is_large;
    streams_ = is_large && result.data && !reads_result && !accumulates;
  }

  template <class Problem>
  void sum(void (*kernel)(const Problem&, const GeneralTile&), const Problem& problem,
           const GeneralTask& task, int64_t part, GeneralTile tile) const {
    tile.is_plain = is_plain_;
    units_.for_each_tile(task.unit, part, tile, [&](GeneralTile& each) {
      each.ahead = lookahead(each, each.across ? kRowsTogether : 1);
      kernel(problem, each);
    });
  }

  template <class Problem>
  void write(void (*kernel)(const Problem&, const GeneralTile&), const Problem& problem,
             const GeneralTask& task, int64_t part, GeneralTile tile) const {
    tile.is_plain = is_plain_, tile.streams = streams_;
    // If the inputs are in cache, the memory bandwidth is free to prefetch those of the next unit.
    const Offsets next = task.is_cached ? units_.distance_to_next(task.unit) : Offsets{};
    units_.for_each_tile(task.unit, part, tile, [&](GeneralTile each) {
      if (each.rows.length == 1) std::swap(each.sets, each.rows);
      const Offsets near = lookahead(each, 1);
      each.ahead = task.is_cached ? next : near;
      each.ahead[Slot::out] = streams_ ? 0 : near[Slot::out];
      kernel(problem, each);
    });
  }

  static Offsets lookahead(const GeneralTile& tile, int64_t least_rows) {
    constexpr int64_t kValues = 1024;
    Offsets ahead{};
    tile.rows.length == 1
        ? ahead.advance(tile.columns.steps, kValues)
        : ahead.advance(tile.rows.steps, std::max(kValues / tile.columns.length, least_rows));
    return ahead;
  }

  static Cells cleared(const GeneralTask& task) {
    for (double* array : {task.cells.count, task.cells.first, task.cells.second}) {
      std::fill_n(array, task.unit.cells.count, 0);
    }
    return task.cells;
  }

  Span statistics_of(const GeneralTask& task) const {
    return {task.unit.cells.begin / group_, task.unit.cells.count / group_};
  }

  // Gives each cell the value of its statistic. `to` may be `values`.
  PerCell spread(const double* values, double* to, const GeneralTask& task) const {
    if (group_ == 1) return {values, task.unit.cells.begin};
    repeat_each(values, statistics_of(task).count, group_, to);
    return {to, task.unit.cells.begin};
  }

  const GeneralUnits& units_;
  const int64_t group_;
  const GeneralKernels& kernels_;

 private:
  bool is_plain_, streams_;
};

class ForwardJob : Job {
 public:
  ForwardJob(const GeneralForward& p, const GeneralUnits& units)
      : Job(p, units, 2 + (p.skip.data != nullptr), p.y,
            p.y.data == p.x.data || p.y.data == p.skip.data),
        reduces(!p.has(Stages::frozen)),
        p_(p) {}

  // With d = x - centre, m2 = Σd² - (Σd)² / n. A cell is summed around zero, and again around its
  // mean if that subtraction has lost more bits than float64 has to spare.
  void reduce(const GeneralTask& task, int64_t part) const {
    GeneralTile tile{};
    tile.sums = cleared(task);
    sum(kernels_.sum_deviations, p_, task, part, tile);
    const auto [count, first, second] = task.cells;
    const int64_t cells = task.unit.cells.count;
    if (!p_.scaling.centred) return void(std::fill_n(first, cells, 0));

    const double spare = p_.x.dtype == DType::float64 ? 1 : 0x1p16;
    double* centre = task.spare[0];
    for (int64_t i = 0; i < cells; ++i) {
      const double mean = first[i] / std::max(count[i], 1.0), excess = first[i] * mean;
      const double m2 = second[i] - excess;
      centre[i] = excess <= spare * m2 || !std::isfinite(mean) ? 0 : mean;
      first[i] = mean, second[i] = m2;
    }
    if (std::all_of(centre, centre + cells, [](double each) { return each == 0; })) return;

    tile.sums = cleared(task), tile.mean = {centre, task.unit.cells.begin};
    sum(kernels_.sum_deviations, p_, task, part, tile);
    for (int64_t i = 0; i < cells; ++i) {
      const double rest = first[i] / std::max(count[i], 1.0), m2 = second[i] - first[i] * rest;
      first[i] = centre[i] + rest, second[i] = m2 < 0 ? 0 : m2;
    }
  }

  void absorb(Cells total, Cells other, int64_t cells) const {
    for (int64_t i = 0; i < cells; ++i) put(total, i, merge(get(total, i), get(other, i)));
  }

  void finish(const GeneralTask& task) const {
    for (int64_t i = 0; group_ > 1 && i < statistics_of(task).count; ++i) {
      put(task.cells, i, merge_group(task.cells.from(i * group_)));
    }
  }

  // Leaves each cell's mean in `first`, and its rstd in `second`.
  void conclude(const GeneralTask& task) const {
    const auto [count, mean, second] = task.cells;
    const Span statistics = statistics_of(task);
    auto take = [&](const double* from, double* to) {
      if (from) std::copy_n(from + statistics.begin, statistics.count, to);
    };
    auto publish = [&](const double* from, double* to) {
      if (to) std::copy_n(from, statistics.count, to + statistics.begin);
    };
    take(p_.given_mean, mean), take(p_.given_variance, second), take(p_.given_rstd, second);
    if (reduces) {
      for (int64_t i = 0; (p_.running_mean || p_.running_var) && i < statistics.count; ++i) {
        p_.update_running(statistics.begin + i, get(task.cells, i));
      }
      for (int64_t i = 0; p_.averages && i < statistics.count; ++i) {
        second[i] /= std::max(count[i], 1.0);
      }
    }
    publish(count, p_.count), publish(mean, p_.mean), publish(second, p_.variance);
    if (!p_.given_rstd) kernels().rstd(p_.scaling, second, second, statistics.count);
    publish(second, p_.rstd);
    if (p_.scaling.centred) spread(mean, mean, task);
    spread(second, second, task);
  }

  void apply(const GeneralTask& task, int64_t part) const {
    if (!p_.y.data) return;
    GeneralTile tile{};
    if (p_.scaling.centred) tile.mean = {task.cells.first, task.unit.cells.begin};
    tile.rstd = {task.cells.second, task.unit.cells.begin};
    write(kernels_.write_y, p_, task, part, tile);
  }

  const bool reduces;

 private:
  static Moments get(Cells cells, int64_t i) {
    return {cells.count[i], cells.first[i], cells.second[i]};
  }
  static void put(Cells cells, int64_t i, Moments moments) {
    cells.count[i] = moments.count, cells.first[i] = moments.mean, cells.second[i] = moments.m2;
  }

  // Merges a group's cells by Chan's formula, shifted by the mean of the first cell that has
  // values.
  Moments merge_group(Cells cells) const {
    int64_t filled = 0;
    while (filled + 1 < group_ && cells.count[filled] == 0) ++filled;
    Moments total{0, cells.first[filled], 0};
    double shift = 0;
    for (int64_t i = 0; i < group_; ++i) {
      total.count += cells.count[i], shift += cells.count[i] * (cells.first[i] - total.mean);
    }
    total.mean += shift / std::max(total.count, 1.0);
    for (int64_t i = 0; i < group_; ++i) {
      const double deviation = cells.first[i] - total.mean;
      total.m2 += cells.second[i] + cells.count[i] * deviation * deviation;
    }
    return total;
  }

  const GeneralForward& p_;
};

class BackwardJob : Job {
 public:
  BackwardJob(const GeneralBackward& p, const GeneralUnits& units)
      : Job(p, units, 3 + (p.skip.data != nullptr), p.dx,
            p.dx.data == p.dy.data || p.dx.data == p.x.data, p.accumulate_dx),
        reduces(p.reduces()),
        p_(p) {}

  void reduce(const GeneralTask& task, int64_t part) const {
    GeneralTile tile = with_statistics(task);
    tile.sums = cleared(task);
    sum(kernels_.sum_gradients, p_, task, part, tile);
  }

  void absorb(Cells total, Cells other, int64_t cells) const {
    for (auto array : {&Cells::count, &Cells::first, &Cells::second}) {
      kernels().add_into(other.*array, total.*array, cells);
    }
  }

  void finish(const GeneralTask& task) const {
    const auto [count, first, second] = task.cells;
    const Span cells = task.unit.cells;
    if (p_.cell_dz) std::copy_n(first, cells.count, p_.cell_dz + cells.begin);
    if (p_.cell_dz_standard) std::copy_n(second, cells.count, p_.cell_dz_standard + cells.begin);
    if (!p_.corrects()) return;
    for (int64_t done = 0, run; p_.weight && p_.weight_period && done < cells.count; done += run) {
      const int64_t place = (cells.begin + done) % p_.weight_period;
      run = std::min(cells.count - done, p_.weight_period - place);
      for (int64_t i = 0; i < run; ++i) {
        const double weight = p_.weight[place + i] + p_.weight_offset;
        first[done + i] *= weight, second[done + i] *= weight;
      }
    }
    for (int64_t i = 0; group_ > 1 && i < statistics_of(task).count; ++i) {
      double totals[3] = {};
      for (int64_t cell = i * group_; cell < (i + 1) * group_; ++cell) {
        totals[0] += count[cell], totals[1] += first[cell], totals[2] += second[cell];
      }
      count[i] = totals[0], first[i] = totals[1], second[i] = totals[2];
    }
  }

  // Leaves each cell's mean_g in `first`, and its mean_gx in `second`.
  void conclude(const GeneralTask& task) const {
    if (!p_.corrects()) return;
    const auto [count, first, second] = task.cells;
    const Span statistics = statistics_of(task);
    const Scaling scaling = p_.scaling;
    for (int64_t i = 0; i < statistics.count; ++i) {
      const double divisor = p_.averages ? std::max(count[i], 1.0) : 1;
      first[i] = scaling.mean_g(first[i] / divisor);
      second[i] = scaling.mean_gx(second[i] / divisor, p_.rstd[statistics.begin + i]);
    }
    spread(first, first, task), spread(second, second, task);
  }

  void apply(const GeneralTask& task, int64_t part) const {
    if (!p_.dx.data && !p_.dskip.data) return;
    GeneralTile tile = with_statistics(task);
    if (p_.corrects()) {
      tile.mean_g = {task.cells.first, task.unit.cells.begin};
      tile.mean_gx = {task.cells.second, task.unit.cells.begin};
    }
    write(kernels_.write_dx, p_, task, part, tile);
  }

  const bool reduces;

 private:
  GeneralTile with_statistics(const GeneralTask& task) const {
    GeneralTile tile{};
    tile.mean = {p_.mean}, tile.rstd = {p_.rstd};
    if (group_ == 1) return tile;
    const int64_t first = statistics_of(task).begin;
    tile.mean = spread(p_.mean + first, task.spare[0], task);
    tile.rstd = spread(p_.rstd + first, task.spare[1], task);
    return tile;
  }

  const GeneralBackward& p_;
};

template <class Job, class Problem>
void solve_with(const Problem& problem, Workspace& workspace) {
  require_stages(problem.pipeline.stages, GeneralProblem::kStages, "the CPU's general kernels");
  const GeneralUnits units(problem);
  const Job job(problem, units);
  GeneralSchedule<Job>(job, problem, units, workspace).run();
}

}  // namespace

void solve(const GeneralForward& problem, Workspace& workspace) {
  solve_with<ForwardJob>(problem, workspace);
}

void solve(const GeneralBackward& problem, Workspace& workspace) {
  solve_with<BackwardJob>(problem, workspace);
}

}  // namespace pynorm::cpu
