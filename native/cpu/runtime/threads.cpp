#include "threads.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <climits>
#include <cstdlib>

#ifdef _OPENMP
#include <omp.h>
#endif

#include "pynorm.h"
#include "quota.h"
#include "thread_pool.h"

namespace pynorm {
namespace {

std::atomic<int> requested_threads{0};

#ifdef _OPENMP

// OpenMP's threads do not survive a fork, and the child would wait for them for ever.
std::atomic<bool> is_forked_child{false};
[[maybe_unused]] const int fork_handler =
    pthread_atfork(nullptr, nullptr, [] { is_forked_child = true; });

// The team size does not depend on the work, since libgomp ends the threads that a smaller team
// leaves out. It is capped at the number of cores, since more threads would only add context
// switches.
int team_size() {
  static std::atomic<int> cores{0};  // cached, since asking is a system call
  const int wanted = get_num_threads();
  if (wanted > cores) cores = omp_get_num_procs();
  return std::min<int>(wanted, cores);
}

int default_threads() {
  static const int limit = std::getenv("OMP_NUM_THREADS") ? INT_MAX : cpu::read_quota();
  return std::min(omp_get_max_threads(), limit);
}

#endif

}  // namespace

void set_num_threads(int count) {
  constexpr int kMost = 4096;  // OpenMP ends the process if it cannot start a thread
  if (count < 0 || count > kMost) {
    throw std::invalid_argument("the number of threads must be from 1 to 4096, got " +
                                std::to_string(count));
  }
  requested_threads = count;
}

#ifdef _OPENMP
bool built_with_openmp() { return true; }

int get_num_threads() {
  if (is_forked_child) return 1;
  const int requested = requested_threads;
  return requested ? requested : default_threads();
}
#else
bool built_with_openmp() { return false; }
int get_num_threads() { return 1; }
#endif

namespace cpu {

int threads_for(int64_t bytes) {
  constexpr int64_t kBytesPerThread = 64 << 10;  // a few microseconds, as long as waking a thread
  if (bytes < 2 * kBytesPerThread) return 1;
  return static_cast<int>(std::min<int64_t>(get_num_threads(), bytes / kBytesPerThread));
}

void parallel_ranges(int threads, int64_t tasks, bool backwards, RangeBody body,
                     const void* state) {
  if (threads > 1 && tasks > 1) {
    SharedTasks shared(threads, tasks, backwards, body, state);
    if (const ThreadPool* pool = ThreadPool::of_this_thread()) {
      return pool->run(std::move(shared), threads);
    }
#ifdef _OPENMP
#pragma omp parallel num_threads(team_size())
    {
      const int thread = omp_get_thread_num(), team = std::min(omp_get_num_threads(), threads);
      if (thread < team) shared.work(thread, team);
    }
    return;
#endif
  }
  body(state, 0, 0, tasks);
  publish_stores();
}

}  // namespace cpu
}  // namespace pynorm
