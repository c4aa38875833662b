#include "threads.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <climits>
#include <cstdlib>
#include <fstream>
#include <vector>

#ifdef _OPENMP
#include <omp.h>
#endif
#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include "formulas.h"

namespace pynorm {
namespace {

std::atomic<int> requested_threads{0};

#ifdef _OPENMP

// OpenMP's threads do not survive a fork, and the child would wait for them for ever.
std::atomic<bool> is_forked_child{false};
[[maybe_unused]] const int fork_handler =
    pthread_atfork(nullptr, nullptr, [] { is_forked_child = true; });

// The container's quota in whole CPUs, from cgroup v2 or v1.
int read_cpu_quota() {
  int64_t quota = 0, period = 0;
  if (!(std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period)) {
    std::ifstream("/sys/fs/cgroup/cpu/cpu.cfs_quota_us") >> quota;
    std::ifstream("/sys/fs/cgroup/cpu/cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? static_cast<int>(ceil_div(quota, period)) : INT_MAX;
}

int default_threads() {
  static const int limit = std::getenv("OMP_NUM_THREADS") ? INT_MAX : read_cpu_quota();
  return std::min(omp_get_max_threads(), limit);
}

#endif

// Streaming stores are weakly ordered, so they are made visible before anyone is told.
void publish_stores() {
#ifdef __SSE2__
  _mm_sfence();
#endif
}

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
  constexpr int64_t kBytesPerThread = 64 << 10;  // a few microseconds, as is waking a thread
  if (bytes < 2 * kBytesPerThread) return 1;
  return static_cast<int>(std::min<int64_t>(get_num_threads(), bytes / kBytesPerThread));
}

void parallel_ranges([[maybe_unused]] int threads, int64_t tasks, [[maybe_unused]] bool backwards,
                     RangeBody body, const void* state) {
#ifdef _OPENMP
  if (threads > 1 && tasks > 1) {
    struct alignas(64) Run {
      std::atomic<int> chunks_taken{0};
    };
    constexpr int kMostChunks = 16, kMostRunsVisited = 8;
    std::vector<Run> runs(threads);
    // Always the whole team: libgomp ends the threads that a smaller one leaves out.
#pragma omp parallel num_threads(get_num_threads())
    {
      const int thread = omp_get_thread_num(), team = std::min(omp_get_num_threads(), threads);
      for (int visit = 0; thread < team && visit < std::min(team, kMostRunsVisited); ++visit) {
        const int owner = (thread + visit) % team;
        const int64_t first = tasks * owner / team, count = tasks * (owner + 1) / team - first;
        const int64_t chunks = std::min<int64_t>(count, kMostChunks);
        for (int64_t taken; (taken = runs[owner].chunks_taken++) < chunks;) {
          const int64_t chunk = backwards ? chunks - 1 - taken : taken;
          body(state, thread, first + count * chunk / chunks, first + count * (chunk + 1) / chunks);
        }
      }
      publish_stores();
    }
    return;
  }
#endif
  body(state, 0, 0, tasks);
  publish_stores();
}

}  // namespace cpu
}  // namespace pynorm
