// How a team of threads shares the tasks of parallel_ranges(), whoever starts the threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <vector>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include "threads.h"

namespace pynorm::cpu {

// Sets a thread's rounding mode and handling of subnormals, for this object's lifetime.
class FloatMode {
 public:
  explicit FloatMode(const std::fenv_t* mode) {
    std::fegetenv(&own_);
    std::fesetenv(mode);
  }
  FloatMode(const FloatMode&) = delete;
  ~FloatMode() { std::fesetenv(&own_); }

 private:
  std::fenv_t own_;
};

// Streaming stores are weakly ordered, so a fence must come before the thread reports that it is
// done.
inline void publish_stores() {
#ifdef __SSE2__
  _mm_sfence();
#endif
}

class SharedTasks {
 public:
  static constexpr int kUsualVisits = 8;

  SharedTasks(int threads, int64_t tasks, bool backwards, RangeBody body, const void* state)
      : runs_(threads), tasks_(tasks), backwards_(backwards), body_(body), state_(state) {
    std::fegetenv(&callers_mode_);
  }

  // Works through this thread's own run of tasks, and then steals from the next `visits` - 1 runs.
  void work(int thread, int team, int visits = kUsualVisits) {
    const FloatMode mode(&callers_mode_);  // or the bits would depend on who takes a task
    for (int visit = 0; visit < std::min(team, visits); ++visit) {
      const int owner = (thread + visit) % team;
      const int64_t first = tasks_ * owner / team, count = tasks_ * (owner + 1) / team - first;
      const int64_t chunks = std::min(count, kMostChunks);
      for (int64_t taken; (taken = runs_[owner].chunks_taken++) < chunks;) {
        const int64_t chunk = backwards_ ? chunks - 1 - taken : taken;
        body_(state_, thread, first + count * chunk / chunks, first + count * (chunk + 1) / chunks);
      }
    }
    publish_stores();
  }

 private:
  static constexpr int64_t kMostChunks = 16;

  struct alignas(64) Run {
    std::atomic<int> chunks_taken{0};
  };

  std::vector<Run> runs_;
  int64_t tasks_;
  bool backwards_;
  RangeBody body_;
  const void* state_;
  std::fenv_t callers_mode_;
};

}  // namespace pynorm::cpu
