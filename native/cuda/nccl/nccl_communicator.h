// One rank of an NCCL communicator, with the timeout that NCCL lacks. No CUDA header is needed.
#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <future>
#include <mutex>

#include "frames.h"
#include "nccl_library.h"

namespace pynorm::cuda::nccl {

// Collectives are queued on the caller's stream and not waited for. A watchdog thread aborts the
// communicator when one fails or is overdue, which frees the stream; from then on every call throws
// CommunicatorError. Any thread may call, but all ranks must queue collectives in the same order.
//
// A thread that is stuck behind a collective, in a copy or a launch, may hold the driver's lock. So
// the watchdog never asks CUDA how far the stream has got, but reads marks in host memory.
class Communicator {
 public:
  // Returns once all `size` ranks have joined. The timeout is in seconds.
  Communicator(const Library&, const UniqueId&, int rank, int size, int device, double timeout);
  Communicator(const Communicator&) = delete;
  // Lets this rank's collectives and replays finish, but does not wait for other ranks to close.
  ~Communicator();

  void all_gather(const void* mine, void* all, size_t bytes, void* stream);
  void all_reduce(const double* mine, double* sum, size_t count, void* stream);
  // Packs, gathers and unpacks, with scratch memory from the context.
  void exchange(const FramedExchange&, const Context&);
  // For host memory. Waits for the result.
  void all_gather_on_host(const void* mine, void* all, size_t bytes);

  // Throws if the communicator has failed or is closed.
  void check();
  // Waits for every collective queued so far, and checks. Once a graph has captured one, that means
  // waiting for the whole device, as a replay may be on any stream.
  void drain();
  // Drains, and then finalizes the communicator together with the other ranks.
  void close();
  void abort(const std::string& reason);

  const Alarm& alarm() const { return alarm_; }

 private:
  using Clock = std::chrono::steady_clock;
  using Lock = std::unique_lock<std::mutex>;

  struct Queued {
    uint64_t number;
    Clock::time_point since;
  };

  template <class Call>
  void queue(const char* action, void* stream, Call call);
  void watch(std::promise<void> released);

  // These need the lock on mutex_, and those that wait give it up between polls.
  void check_locked() const;
  void complete(Lock&, const char* action, Result started);
  void drain(Lock&);
  void wait_for_replays(Lock&);
  void wait_for_release(Lock&);
  void inspect();
  Result state() const;
  bool is_overdue(Clock::time_point since) const;
  std::string timed_out(const char* action) const;
  void abort_locked(const std::string& reason);

  const Library library_;
  const int rank_, size_, device_;
  const std::chrono::duration<double> timeout_;
  const Alarm alarm_;

  std::mutex turn_;   // held for a whole call, as NCCL takes one at a time; taken before mutex_
  std::mutex mutex_;  // guards what follows, and is never held while waiting for a stream
  ncclComm* handle_ = nullptr;
  std::string failure_;           // why there is no handle
  ncclComm* to_abort_ = nullptr;  // the handle, on its way to the watchdog
  Clock::time_point ended_at_;
  std::deque<Queued> queued_;
  uint64_t last_queued_ = 0;
  bool captured_ = false;
  bool watched_ = true;  // while the watchdog may touch this object
  std::condition_variable changed_;
  std::shared_future<void> released_;  // ready once NCCL has released all its resources
};

}  // namespace pynorm::cuda::nccl
