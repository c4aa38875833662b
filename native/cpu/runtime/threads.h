// The one place that starts threads.
#pragma once

#include <cstdint>

namespace pynorm::cpu {

// How many threads a pass over this much memory is worth.
int threads_for(int64_t bytes);

// Each thread starts on its own run of consecutive tasks, the same from call to call, and so finds
// its data in its own cache. Then it helps its neighbours, whose cores may be slower or shared.
// The body must not throw.
using RangeBody = void (*)(const void* state, int thread, int64_t begin, int64_t end);
void parallel_ranges(int threads, int64_t tasks, bool backwards, RangeBody body, const void* state);

// Calls body(thread, task) for every task. If `backwards`, each run is taken from its end.
template <class Body>
void parallel_for(int threads, int64_t tasks, const Body& body, bool backwards = false) {
  auto range = [&](int thread, int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) body(thread, backwards ? begin + end - 1 - i : i);
  };
  parallel_ranges(
      threads, tasks, backwards,
      [](const void* state, int thread, int64_t begin, int64_t end) {
        (*static_cast<const decltype(range)*>(state))(thread, begin, end);
      },
      &range);
}

}  // namespace pynorm::cpu
