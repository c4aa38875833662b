// Threads that the calling program lends. OpenMP would start a team for each of the program's
// threads that calls, and its idle threads would spin while the program's have work to do.
#pragma once

#include "shared_tasks.h"

namespace pynorm::cpu {

// While a ThreadPool lives, calls on the thread that made it use it instead of OpenMP.
class ThreadPool {
 public:
  static ThreadPool* of_this_thread();

  virtual int size() const = 0;
  // Schedules task(data) to run on some thread. Returns false if it never will.
  virtual bool schedule(void (*task)(void*), void* data) const = 0;

  // The caller works too, and never waits for a thread that has not begun: the pool may be busy.
  void run(SharedTasks tasks, int threads) const;

 protected:
  ThreadPool();
  ThreadPool(const ThreadPool&) = delete;
  ~ThreadPool();
};

}  // namespace pynorm::cpu
