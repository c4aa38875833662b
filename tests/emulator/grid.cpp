// Runs a grid, one cluster at a time, with a fiber per CUDA thread.
//
// Each warp runs as far ahead as the barriers let it, and so does each block of a cluster. The
// order of clusters, blocks, warps and lanes changes all the time. Code that lacks a barrier
// therefore reads poison or stale values, where on a card it would fail only now and then.
// An asynchronous copy poisons its destination at once, and lands as late as it may.
#include <algorithm>
#include <deque>
#include <map>
#include <numeric>
#include <optional>
#include <random>
#include <utility>
#include <vector>

#include "emulator.h"
#include "fiber.h"

__thread uint3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

__thread char* shared;

namespace {

constexpr int warp_size = 32;
constexpr size_t shared_margin = 4096;
constexpr unsigned char margin_byte = 0xa5;

enum class Waiting { for_warp, for_block, for_cluster, finished };

struct Copy {
  uint4* to;
  const uint4* from;
  size_t group;
};

struct Thread {
  Fiber fiber;
  uint3 index;
  Waiting waiting;
  uint64_t offered;
  std::vector<Copy> copies;  // in flight
  size_t copy_groups = 0;
  bool waited_for_previous_kernel;
};

class Scheduler {
 public:
  void run(const cudaLaunchConfig_t& config, Attributes attributes,
           const std::function<void()>& body) {
    const int cluster = attributes.cluster;
    early_ = attributes.early;
    body_ = &body;
    config_ = config;
    cluster_ = cluster;
    block_threads_ = config.blockDim.x * config.blockDim.y * config.blockDim.z;
    threads_.resize(std::max<size_t>(threads_.size(), cluster * block_threads_));
    for (int i = 0; i < cluster * block_threads_; ++i) {
      threads_[i].fiber.reset(work);
      threads_[i].index = unflatten(i % block_threads_, config.blockDim);
    }
    blockDim = config.blockDim;
    gridDim = config.gridDim;
    block_shared_ = (config.dynamicSmemBytes + shared_margin) / sizeof(uint4) * sizeof(uint4);
    shared_.assign(cluster * block_shared_, static_cast<char>(margin_byte));

    const dim3 grid = config.gridDim;
    std::vector<int64_t> clusters(int64_t{grid.x} * grid.y * grid.z / cluster);
    std::iota(clusters.begin(), clusters.end(), 0);
    std::shuffle(clusters.begin(), clusters.end(), random_);
    for (const int64_t index : clusters) run_cluster(index * cluster);
  }

  // The rest is called on fibers.

  void wait(Waiting reason, uint64_t offered = 0) {
    Thread& thread = *current_;
    thread.waiting = reason;
    thread.offered = offered;
    thread.fiber.pause();
  }

  [[noreturn]] void fail(Fault fault) {
    if (!current_) throw fault;
    fault_ = std::move(fault);
    while (true) wait(Waiting::finished);
  }

  char* shared_of(unsigned rank) {
    if (rank >= unsigned(cluster_)) fail({cudaErrorIllegalAddress, "no such block in the cluster"});
    return shared_.data() + rank * block_shared_;
  }

  Thread& thread() { return *current_; }

  std::map<const void*, size_t> words_sent;  // by mbarrier, in its present phase
  uint64_t warp_values[warp_size];
  bool block_vote;

 private:
  static void work();

  static uint3 unflatten(int64_t index, dim3 size) {
    return {unsigned(index % size.x), unsigned(index / size.x % size.y),
            unsigned(index / size.x / size.y)};
  }

  // Runs `count` members from a random start in a random direction. All must stop for one reason.
  template <class Run>
  Waiting run_each(int count, const char* members, Run run) {
    const unsigned draw = random_();
    const int step = draw & 1 ? 1 : count - 1;
    int member = draw / 2 % count;
    const Waiting first = run(member);
    for (int i = 1; i < count; ++i) {
      member += step;
      if (member >= count) member -= count;
      if (run(member) == first) continue;
      throw Fault{cudaErrorLaunchFailure, std::string(members) + " disagree on where to wait"};
    }
    return first;
  }

  Waiting run_thread(Thread& thread) {
    current_ = &thread;
    threadIdx = thread.index;
    thread.fiber.resume();
    current_ = nullptr;
    if (fault_) throw *std::exchange(fault_, std::nullopt);
    return thread.waiting;
  }

  Waiting run_warp(int first, int lanes) {
    while (true) {
      const Waiting reason = run_each(lanes, "the lanes of a warp",
                                      [&](int lane) { return run_thread(threads_[first + lane]); });
      if (reason != Waiting::for_warp) return reason;
      if (lanes < warp_size) throw Fault{cudaErrorLaunchFailure, "a shuffle in a partial warp"};
      for (int lane = 0; lane < lanes; ++lane) warp_values[lane] = threads_[first + lane].offered;
    }
  }

  Waiting run_block(int rank) {
    const int first = rank * block_threads_, warps = (block_threads_ + warp_size - 1) / warp_size;
    while (true) {
      const Waiting reason = run_each(warps, "the warps of a block", [&](int warp) {
        const int start = warp * warp_size;
        return run_warp(first + start, std::min(warp_size, block_threads_ - start));
      });
      if (reason == Waiting::finished) retire_shared();
      if (reason != Waiting::for_block) return reason;
      block_vote = false;
      for (int i = 0; i < block_threads_; ++i) block_vote |= threads_[first + i].offered;
    }
  }

  void run_cluster(int64_t first_block) {
    words_sent.clear();
    for (int rank = 0; rank < cluster_; ++rank) {
      memset(shared_of(rank), poison, config_.dynamicSmemBytes);
    }
    const auto run = [&](int rank) {
      blockIdx = unflatten(first_block + rank, config_.gridDim);
      shared = shared_of(rank);
      return run_block(rank);
    };
    while (run_each(cluster_, "the blocks of a cluster", run) != Waiting::finished) {
    }
  }

  // A block's shared memory dies with it, even while its cluster goes on.
  void retire_shared() {
    memset(shared, poison, config_.dynamicSmemBytes);
    if (std::all_of(shared + config_.dynamicSmemBytes, shared + block_shared_,
                    [](unsigned char byte) { return byte == margin_byte; })) {
      return;
    }
    throw Fault{cudaErrorIllegalAddress, "a write past the end of shared memory"};
  }

  const std::function<void()>* body_;
  cudaLaunchConfig_t config_;
  int cluster_, block_threads_;
  bool early_;
  std::deque<Thread> threads_;
  Thread* current_ = nullptr;
  std::vector<char> shared_;
  size_t block_shared_;
  std::optional<Fault> fault_;
  std::minstd_rand random_;
};

// One per host thread, so that several can drive devices at once.
thread_local Scheduler scheduler;

void Scheduler::work() {
  Scheduler& self = scheduler;
  self.current_->fiber.begin();
  while (true) {
    Thread& thread = self.thread();
    thread.copies.clear();
    thread.waited_for_previous_kernel = false;
    (*self.body_)();
    if (self.early_ && !thread.waited_for_previous_kernel) {
      self.fail({cudaErrorLaunchFailure, "a thread did not wait for the previous kernel"});
    }
    if (!thread.copies.empty()) self.fail({cudaErrorLaunchFailure, "a copy outlived its thread"});
    self.wait(Waiting::finished);
  }
}

}  // namespace

void run_grid(const cudaLaunchConfig_t& config, Attributes attributes,
              const std::function<void()>& thread) {
  scheduler.run(config, attributes, thread);
}

const uint64_t* exchange_in_warp(unsigned mask, uint64_t value) {
  Scheduler& self = scheduler;
  if (mask != 0xffffffff) self.fail({cudaErrorNotSupported, "only whole warps can shuffle here"});
  self.wait(Waiting::for_warp, value);
  return self.warp_values;
}

bool block_barrier(bool vote) {
  scheduler.wait(Waiting::for_block, vote);
  return scheduler.block_vote;
}

void cluster_barrier() { scheduler.wait(Waiting::for_cluster); }

void start_copy(void* shared, const void* global) {
  if ((reinterpret_cast<uintptr_t>(shared) | reinterpret_cast<uintptr_t>(global)) % sizeof(uint4)) {
    scheduler.fail({cudaErrorMisalignedAddress, "a misaligned address"});
  }
  Thread& thread = scheduler.thread();
  memset(shared, poison, sizeof(uint4));
  thread.copies.push_back(
      {static_cast<uint4*>(shared), static_cast<const uint4*>(global), thread.copy_groups});
}

void wait_for_copies(size_t groups_left_in_flight) {
  Thread& thread = scheduler.thread();
  ++thread.copy_groups;
  auto copy = thread.copies.begin();
  for (; copy != thread.copies.end() && copy->group + groups_left_in_flight < thread.copy_groups;
       ++copy) {
    *copy->to = *copy->from;
  }
  thread.copies.erase(thread.copies.begin(), copy);
}

// A word lands at once, which is the worst for a block that has yet to read the one before.
void send_word(uint32_t word, unsigned block, uint32_t* place, const void* mbarrier) {
  const auto there = [&](const void* here) {
    return scheduler.shared_of(block) + (static_cast<const char*>(here) - shared);
  };
  memcpy(there(place), &word, sizeof word);
  ++scheduler.words_sent[there(mbarrier)];
}

// Every block sends to every other before it waits, so this is where the cluster meets.
void wait_for_words(const void* mbarrier, size_t words, unsigned phase) {
  cluster_barrier();
  if (threadIdx.x != 0) return;
  auto& completed = *static_cast<uint64_t*>(const_cast<void*>(mbarrier));
  if (std::exchange(scheduler.words_sent[mbarrier], 0) != words || completed++ != phase) {
    scheduler.fail(
        {cudaErrorLaunchFailure, "an mbarrier would complete at the wrong time, or never"});
  }
}

void wait_for_previous_kernel() { scheduler.thread().waited_for_previous_kernel = true; }

}  // namespace emulator

// Kernels are built with -fsanitize=alignment, which calls this where a card would fault.
extern "C" void __ubsan_handle_type_mismatch_v1(void*, void*) {
  emulator::scheduler.fail({cudaErrorMisalignedAddress, "a misaligned address"});
}
