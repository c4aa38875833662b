// Runs the three steps of every operator, reduce, merge and apply, over threads.
//
// A unit is a set of statistics that need nothing from the others, and its values are cut into
// parts. Where there are enough units, a thread takes each through all the steps while it is in
// cache (by unit). Otherwise all threads share the parts of a step before the next starts (by
// step). Units, blocks and the parts of a reduction follow from the shape alone, so both ways, and
// any number of threads, add the same numbers in the same order.
//
// By unit, small statistics have a fast path with the same bits: one kernel does all the steps for
// a batch of a few statistics at a time. The separate steps then take whatever that kernel has not
// finished.
#pragma once

#include <memory>

#include "backend.h"
#include "split.h"
#include "threads.h"
#include "tile.h"

namespace pynorm::cpu {

struct Work {
  int64_t units;
  int64_t blocks;            // runs of units that add into the same sums, and so are taken in order
  int64_t effort;            // the cost, as the bytes of x in a plain norm that takes as long
  bool all_at_once = false;  // all units end a step together, even on one thread
  bool whole_blocks = false;  // a block's units must end a step together
  bool one_step = false;      // the job only applies, in one part, so it always goes by unit
};

// The argument of a job's steps.
struct Task {
  int64_t unit, block;
  bool is_first, is_last;  // within its block
  double* slot;            // the unit's memory, from prepare to apply
  int thread;
  KernelMemory* memory;  // the thread's
  int64_t done = 0;      // how many of the unit's statistics batches have finished
};

class Schedule {
 public:
  explicit Schedule(Work work)
      : threads(threads_for(work.effort)), work_(work), memory_(memory_for(threads)) {
    // By unit unless more than a fifth of the threads' time would go idle. If the call fits the
    // cores' private caches, going by step would move its values between cores, so more idle time
    // is accepted.
    const int64_t turns = ceil_div(work.blocks, threads);
    const int64_t busy_fifths = threads > 4 && work.effort <= threads * kMiB / 2 ? 2 : 4;
    by_unit =
        work.one_step || (!work.all_at_once && 5 * work.blocks >= busy_fifths * turns * threads);
  }

  // The apply step has no sums to reorder, so its parts may depend on the number of threads.
  int64_t least_apply_parts() const { return by_unit ? 1 : threads; }

  // A job has reduce_parts, apply_parts and slot_size, and the steps prepare(task), reduce(task,
  // part), merge(task) and apply(task, part). With all_at_once, exchange(task_of) follows merge.
  // in_batches(task) sets task.done, and says whether that is the whole unit.
  template <class Job>
  void run(const Job& job, Workspace& workspace) const {
    const int64_t slot_size = ceil_div(job.slot_size, 16) * 16;  // threads share no cache line
    if (by_unit) return run_by_unit(job, slot_size, workspace);
    const int64_t wave = work_.all_at_once || work_.whole_blocks
                             ? work_.units
                             : std::clamp(kMiB / 8 / slot_size, int64_t{1}, work_.units);
    double* slots = workspace.take<double>(wave * slot_size);
    for (int64_t first = 0; first < work_.units; first += wave) {
      run_by_step(job, {first, std::min(wave, work_.units - first)}, slots, slot_size);
    }
  }

  const int threads;
  bool by_unit;

 private:
  using Memory = std::vector<std::unique_ptr<KernelMemory>>;

  // The calling thread keeps this memory for its next call, since allocating would slow a small
  // call.
  static const Memory& memory_for(size_t threads) {
    static thread_local Memory memory;
    while (memory.size() < threads) {
      memory.push_back(std::unique_ptr<KernelMemory>(new KernelMemory));
    }
    return memory;
  }

  int64_t first_unit(int64_t block) const {
    return work_.blocks == work_.units ? block : block * work_.units / work_.blocks;
  }
  int64_t block_of(int64_t unit) const {
    return work_.blocks == work_.units ? unit : ((unit + 1) * work_.blocks - 1) / work_.units;
  }

  template <class Job>
  void run_by_unit(const Job& job, int64_t slot_size, Workspace& workspace) const {
    double small_slot[64];  // saves the smallest calls an allocation
    double* slots =
        threads * slot_size <= 64 ? small_slot : workspace.take<double>(threads * slot_size);
    parallel_for(threads, work_.blocks, [&](int thread, int64_t block) {
      const int64_t begin = first_unit(block), end = first_unit(block + 1);
      for (int64_t unit = begin; unit < end; ++unit) {
        Task task{unit,
                  block,
                  unit == begin,
                  unit + 1 == end,
                  slots + thread * slot_size,
                  thread,
                  memory_[thread].get()};
        if (job.in_batches(task)) continue;
        job.prepare(task);
        for (int64_t part = 0; part < job.reduce_parts; ++part) job.reduce(task, part);
        job.merge(task);
        for (int64_t part = 0; part < job.apply_parts; ++part) job.apply(task, part);
      }
    });
  }

  template <class Job>
  void run_by_step(const Job& job, Span wave, double* slots, int64_t slot_size) const {
    auto task_of = [&](int64_t unit, int thread = 0) {
      const int64_t block = block_of(unit);
      return Task{unit,
                  block,
                  unit == first_unit(block),
                  unit + 1 == first_unit(block + 1),
                  slots + (unit - wave.begin) * slot_size,
                  thread,
                  memory_[thread].get()};
    };
    const int64_t end = wave.begin + wave.count;
    const int64_t first_block = block_of(wave.begin), blocks = block_of(end - 1) + 1 - first_block;
    auto for_each_unit = [&](int64_t block, int thread, auto step) {
      const int64_t stop = std::min(first_unit(block + 1), end);
      for (int64_t unit = std::max(first_unit(block), wave.begin); unit < stop; ++unit) {
        step(task_of(unit, thread));
      }
    };
    const int few = std::min(threads, threads_for(wave.count * slot_size * 8));

    parallel_for(few, wave.count,
                 [&](int thread, int64_t i) { job.prepare(task_of(wave.begin + i, thread)); });
    parallel_for(threads, wave.count * job.reduce_parts, [&](int thread, int64_t i) {
      job.reduce(task_of(wave.begin + i / job.reduce_parts, thread), i % job.reduce_parts);
    });
    parallel_for(few, blocks, [&](int thread, int64_t i) {
      for_each_unit(first_block + i, thread, [&](const Task& task) { job.merge(task); });
    });
    job.exchange(task_of);
    // Backwards, since what was read last is what the cache still holds.
    parallel_for(
        threads, blocks * job.apply_parts,
        [&](int thread, int64_t i) {
          for_each_unit(first_block + i / job.apply_parts, thread,
                        [&](const Task& task) { job.apply(task, i % job.apply_parts); });
        },
        job.reduce_parts > 0);
  }

  Work work_;
  const Memory& memory_;
};

// For a job to inherit the steps that it has no use for.
struct OptionalSteps {
  bool in_batches(Task&) const { return false; }
  void prepare(const Task&) const {}
  void reduce(const Task&, int64_t) const {}
  void merge(const Task&) const {}
  template <class TaskOf>
  void exchange(const TaskOf&) const {}
};

}  // namespace pynorm::cpu
