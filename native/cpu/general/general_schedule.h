// Runs reduce, merge and apply over the units of a walk. A thread takes a unit through all three
// while it is in cache, unless the unit is a large share of the call or ranks exchange statistics.
// Then all threads share its parts, a step at a time.
#pragma once

#include "backend.h"
#include "cpu/runtime/threads.h"
#include "cpu/runtime/tile.h"
#include "general_units.h"

namespace pynorm::cpu {

// The argument of a job's steps.
struct GeneralTask {
  GeneralUnits::Unit unit;
  Cells cells;
  double* spare[2];  // the thread's own, with room for the unit's cells
  bool is_cached;    // this thread has just reduced the unit
};

// A job has `reduces`, and these steps, on the task's cells:
//   reduce(task, part)          sets them from a part
//   absorb(cells, other, count) merges two sets of them
//   finish(task)                once they hold all of this rank's values
//   conclude(task)              once they hold all ranks', turns them into what apply needs
//   apply(task, part)
template <class Job>
class GeneralSchedule {
 public:
  GeneralSchedule(const Job& job, const GeneralProblem& problem, const GeneralUnits& units,
                  Workspace& workspace)
      : job_(job),
        problem_(problem),
        units_(units),
        workspace_(workspace),
        threads_(threads_for(cost_of(problem.pipeline.stages) * 4 *
                             (units.values + problem.walk->cells()))),
        stride_(ceil_div(units.most_cells, 8) * 8 + 8),
        memory_(workspace.take<double>(threads_ * kArraysPerThread * stride_)) {}

  void run() {
    for (int64_t index = 0; index < units_.count; ++index) {
      const GeneralUnits::Unit unit = units_[index];
      if (!is_shared(unit)) continue;
      for (int64_t part = 0; part < unit.parts(); ++part) parts_.push_back({shared_.size(), part});
      shared_.push_back({unit, shared_cells_});
      shared_cells_ += 3 * unit.cells.count * (job_.reduces ? unit.parts() : 1);
    }
    if (!shared_.empty()) run_shared();
    if (static_cast<int64_t>(shared_.size()) == units_.count) return;
    parallel_for(threads_, units_.count, [&](int thread, int64_t index) {
      const GeneralUnits::Unit unit = units_[index];
      if (!is_shared(unit)) run_alone(unit, thread);
    });
  }

 private:
  static constexpr int kArraysPerThread = 8;

  struct SharedUnit {
    GeneralUnits::Unit unit;
    int64_t place;  // the offset of its first part's cells
  };
  struct Part {
    size_t unit;
    int64_t number;
  };

  bool is_shared(const GeneralUnits::Unit& unit) const {
    return problem_.exchange ||
           (threads_ > 1 && unit.parts() > 1 && unit.values > units_.values / (4 * threads_));
  }

  static Cells cells_at(double* first, int64_t stride) {
    return {first, first + stride, first + 2 * stride};
  }
  double* own(int thread, int array) const {
    return memory_ + (thread * kArraysPerThread + array) * stride_;
  }

  void run_alone(const GeneralUnits::Unit& unit, int thread) const {
    GeneralTask task{
        unit, cells_at(own(thread, 0), stride_), {own(thread, 6), own(thread, 7)}, false};
    if (job_.reduces) {
      GeneralTask later = task;
      later.cells = cells_at(own(thread, 3), stride_);
      job_.reduce(task, 0);
      for (int64_t part = 1; part < unit.parts(); ++part) {
        job_.reduce(later, part);
        job_.absorb(task.cells, later.cells, unit.cells.count);
      }
      job_.finish(task);
      task.is_cached = unit.values <= 1 << 17;
    }
    job_.conclude(task);
    for (int64_t part = 0; part < unit.parts(); ++part) job_.apply(task, part);
  }

  void run_shared() {
    double* all = workspace_.take<double>(shared_cells_);
    auto task_of = [&](int thread, size_t index, int64_t part = 0) {
      const auto& [unit, place] = shared_[index];
      const Cells cells = cells_at(all + place + 3 * part * unit.cells.count, unit.cells.count);
      return GeneralTask{unit, cells, {own(thread, 6), own(thread, 7)}, false};
    };
    const int few = std::min(threads_, threads_for(shared_cells_ * sizeof(double)));
    if (job_.reduces) {
      parallel_for(threads_, parts_.size(), [&](int thread, int64_t i) {
        job_.reduce(task_of(thread, parts_[i].unit, parts_[i].number), parts_[i].number);
      });
      parallel_for(few, shared_.size(), [&](int thread, int64_t index) {
        const GeneralTask task = task_of(thread, index);
        for (int64_t part = 1; part < task.unit.parts(); ++part) {
          job_.absorb(task.cells, task_of(thread, index, part).cells, task.unit.cells.count);
        }
        job_.finish(task);
      });
    }
    if (problem_.exchange) exchange(task_of);
    parallel_for(few, shared_.size(),
                 [&](int thread, int64_t index) { job_.conclude(task_of(thread, index)); });
    // Backwards, since what was read last is what the cache still holds.
    parallel_for(
        threads_, parts_.size(),
        [&](int thread, int64_t i) {
          job_.apply(task_of(thread, parts_[i].unit), parts_[i].number);
        },
        job_.reduces);
  }

  // Merges the ranks' cells in rank order, so that all ranks get the same bits.
  template <class TaskOf>
  void exchange(const TaskOf& task_of) const {
    const int64_t cells = problem_.walk->cells();
    const int ranks = problem_.exchange->size();
    double* messages = workspace_.take<double>((1 + ranks) * 3 * cells);
    auto message = [&](int index) { return cells_at(messages + index * 3 * cells, cells); };
    auto copy = [](Cells from, Cells to, int64_t count) {
      for (auto array : {&Cells::count, &Cells::first, &Cells::second}) {
        std::copy_n(from.*array, count, to.*array);
      }
    };
    for (size_t index = 0; index < shared_.size(); ++index) {
      const GeneralTask task = task_of(0, index);
      copy(task.cells, message(0).from(task.unit.cells.begin), task.unit.cells.count);
    }
    problem_.exchange->all_gather(messages, message(1).count, 3 * cells, workspace_.context);
    for (int rank = 1; rank < ranks; ++rank) job_.absorb(message(1), message(1 + rank), cells);
    for (size_t index = 0; index < shared_.size(); ++index) {
      const GeneralTask task = task_of(0, index);
      copy(message(1).from(task.unit.cells.begin), task.cells, task.unit.cells.count);
    }
  }

  const Job& job_;
  const GeneralProblem& problem_;
  const GeneralUnits& units_;
  Workspace& workspace_;
  const int threads_;
  const int64_t stride_;
  double* const memory_;
  std::vector<SharedUnit> shared_;
  std::vector<Part> parts_;
  int64_t shared_cells_ = 0;
};

}  // namespace pynorm::cpu
