// Threads that the calling program lends. OpenMP would start a team for each of the program's
// threads that calls, and its idle threads would spin while the program's have work to do.
#pragma once

#include "shared_tasks.h"

namespace pynorm::cpu {

// While one lives, the calls on the thread that made it use it, and not OpenMP.
class ThreadPool {
 public:
  static ThreadPool* of_this_thread();

  virtual int size() const = 0;
  // Has task(data) run on some thread, some time. False if it never will.
  virtual bool schedule(void (*task)(void*), void* data) const = 0;

  // The caller works too, and never waits for a thread that has not begun: the pool may be busy.
  void run(SharedTasks tasks, int threads) const;

 protected:
  ThreadPool();
  ThreadPool(const ThreadPool&) = delete;
  ~ThreadPool();
};

}  // namespace pynorm::cpu
