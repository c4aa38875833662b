// Runs a grid, one cluster at a time, with a fiber per CUDA thread.
//
// Each warp runs as far ahead as the barriers let it, and so does each block of a cluster. The
// order of clusters, blocks, warps and lanes changes all the time. Code that lacks a barrier
// therefore reads poison or stale values, where on a card it would fail only now and then.
#include <algorithm>
#include <deque>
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

struct Thread {
  Fiber fiber;
  uint3 index;
  Waiting waiting;
  uint64_t offered;
};

class Scheduler {
 public:
  void run(const cudaLaunchConfig_t& config, int cluster, const std::function<void()>& body) {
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
    (*self.body_)();
    self.wait(Waiting::finished);
  }
}

}  // namespace

void run_grid(const cudaLaunchConfig_t& config, int cluster, const std::function<void()>& thread) {
  scheduler.run(config, cluster, thread);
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

void* in_cluster_block(const void* address, unsigned rank) {
  return scheduler.shared_of(rank) + (static_cast<const char*>(address) - shared);
}

}  // namespace emulator

// Kernels are built with -fsanitize=alignment, which calls this where a card would fault.
extern "C" void __ubsan_handle_type_mismatch_v1(void*, void*) {
  emulator::scheduler.fail({cudaErrorMisalignedAddress, "a misaligned address"});
}
