#include <memory>
#include <sstream>
#include <thread>
#include <utility>

#include "cuda/runtime/queue.h"
#include "cuda/runtime/streams.h"
#include "nccl_communicator.h"

namespace pynorm::cuda::nccl {
namespace {

using namespace std::chrono_literals;

// Queuing takes microseconds, so a poll spins at first. Joining can take minutes.
constexpr auto spin_time = 2ms, sleep_time = 1ms, watch_interval = 50ms;
// An abort may not return until the other ranks abort too, so nobody waits longer than this for it.
constexpr auto release_time = 5s;

void pause(std::unique_lock<std::mutex>& lock, std::chrono::steady_clock::time_point since) {
  lock.unlock();
  if (std::chrono::steady_clock::now() - since < spin_time) {
    std::this_thread::yield();
  } else {
    std::this_thread::sleep_for(sleep_time);
  }
  lock.lock();
}

// A non-blocking NCCL launches from a thread of its own, where the handle of the per-thread stream
// would mean another stream. The legacy stream is ordered with all of those.
cudaStream_t usable_from_any_thread(void* stream) {
  return stream == cudaStreamPerThread ? cudaStreamLegacy : static_cast<cudaStream_t>(stream);
}

template <class Handle>
using Owned = std::unique_ptr<Handle, cudaError_t (*)(Handle*)>;

// Throws if a kernel has faulted. No collective is marked as finished after that, but every query
// returns the error.
void expect_sound_device(int device) {
  const DeviceGuard guard(device);
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;  // or it would spoil a capture
  cudaThreadExchangeStreamCaptureMode(&mode);
  cudaEvent_t event;
  cudaError_t status = cudaEventCreateWithFlags(&event, cudaEventDisableTiming);
  if (status == cudaSuccess) {
    status = cudaEventQuery(event);
    cudaEventDestroy(event);
  }
  cudaThreadExchangeStreamCaptureMode(&mode);
  cuda::check(status, "finish a collective");
}

// Waits for the device on another thread, since that wait has no timeout.
std::future<void> when_idle(int device) {
  std::packaged_task<void()> wait([device] {
    cuda::check(cudaSetDevice(device), "select the communicator's device");
    cuda::check(cudaDeviceSynchronize(), "wait for the replays of a graph");
  });
  std::future<void> idle = wait.get_future();
  std::thread(std::move(wait)).detach();
  return idle;
}

Owned<CUstream_st> create_stream() {
  cudaStream_t stream;
  cuda::check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "create a stream");
  return {stream, cudaStreamDestroy};
}

}  // namespace

Communicator::Communicator(const Library& library, const UniqueId& id, int rank, int size,
                           int device, double timeout)
    : library_(library),
      rank_(rank),
      size_(size),
      device_(device),
      timeout_(timeout),
      alarm_(size, device) {
  const DeviceGuard guard(device_);  // NCCL takes the current device
  Lock lock(mutex_);
  Config config;
  try {
    complete(lock, "join the other ranks", library_.init_rank(&handle_, size, id, rank, &config));
  } catch (const CommunicatorError&) {
    if (to_abort_) library_.abort(to_abort_);
    throw;
  }
  std::promise<void> released;
  released_ = released.get_future();
  std::thread(&Communicator::watch, this, std::move(released)).detach();
}

Communicator::~Communicator() {
  Lock lock(mutex_);
  drain(lock);
  abort_locked("the communicator was dropped");
  changed_.wait(lock, [&] { return !watched_; });
  wait_for_release(lock);
}

template <class Call>
void Communicator::queue(const char* action, void* callers_stream, Call call) {
  const std::lock_guard turn(turn_);
  const DeviceGuard guard(device_);
  const cudaStream_t stream = usable_from_any_thread(callers_stream);
  const Context context = cuda_context(device_, stream);
  const bool capturing = streams::is_capturing(device_, stream);
  Lock lock(mutex_);
  check_locked();
  captured_ |= capturing;
  try {
    complete(lock, action, call(stream));
    if (capturing) return;  // nothing runs yet

    // The clock starts first, since a launch blocks if the stream is stuck and full.
    const uint64_t number = ++last_queued_;
    queued_.push_back({number, Clock::now()});
    lock.unlock();
    alarm_.mark_finished(number, context);
  } catch (const std::exception& error) {
    if (!lock) lock.lock();
    abort_locked(error.what());
    wait_for_release(lock);  // NCCL's own thread may still have the stream and the buffers
    throw;
  }
}

void Communicator::all_gather(const void* mine, void* all, size_t bytes, void* stream) {
  queue("queue an all-gather", stream, [&](cudaStream_t usable) {
    return library_.all_gather(mine, all, bytes, Type::uint8, handle_, usable);
  });
}

void Communicator::all_reduce(const double* mine, double* sum, size_t count, void* stream) {
  queue("queue an all-reduce", stream, [&](cudaStream_t usable) {
    return library_.all_reduce(mine, sum, count, Type::float64, Reduction::sum, handle_, usable);
  });
}

void Communicator::exchange(const FramedExchange& exchange, const Context& context) {
  const size_t bytes = exchange.frame_bytes();
  Workspace workspace(*context.backend, context);
  char* const frames = workspace.take<char>(size_ * bytes);
  char* const mine = frames + rank_ * bytes;  // in place
  exchange.pack(mine, context);
  all_gather(mine, frames, bytes, context.stream);
  exchange.unpack(frames, context);
}

void Communicator::all_gather_on_host(const void* mine, void* all, size_t bytes) {
  const DeviceGuard guard(device_);
  const Owned<CUstream_st> stream = create_stream();
  const Context context = cuda_context(device_, stream.get());
  Workspace workspace(*context.backend, context);
  char* const frames = workspace.take<char>(size_ * bytes);
  upload(mine, frames + rank_ * bytes, bytes, context);
  all_gather(frames + rank_ * bytes, frames, bytes, context.stream);
  download(frames, all, size_ * bytes, context);
  check();  // an abort ends the wait too
}

void Communicator::check() {
  const Lock lock(mutex_);
  check_locked();
}

void Communicator::drain() {
  Lock lock(mutex_);
  drain(lock);
  check_locked();
}

void Communicator::close() {
  const std::lock_guard turn(turn_);
  const DeviceGuard guard(device_);
  Lock lock(mutex_);
  drain(lock);
  check_locked();
  if (captured_) return abort_locked("the communicator is closed");
  complete(lock, "take leave of the other ranks", library_.finalize(handle_));
  const Result result = library_.destroy(std::exchange(handle_, nullptr));
  failure_ = "the communicator is closed";
  ended_at_ = Clock::now();
  changed_.notify_all();
  if (result != Result::success) throw CommunicatorError(library_.describe("close", result));
}

void Communicator::abort(const std::string& reason) {
  Lock lock(mutex_);
  abort_locked(reason);
  wait_for_release(lock);
}

void Communicator::watch(std::promise<void> released) {
  // Otherwise NCCL's abort would spoil a graph that another thread is capturing.
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  cudaThreadExchangeStreamCaptureMode(&mode);
  cudaSetDevice(device_);
  Lock lock(mutex_);
  while (!changed_.wait_for(lock, watch_interval, [&] { return !handle_; })) inspect();

  const auto abort = library_.abort;
  ncclComm* const handle = to_abort_;
  watched_ = false;
  changed_.notify_all();
  lock.unlock();  // from here on the communicator may be gone
  if (handle) abort(handle);
  released.set_value();
}

void Communicator::check_locked() const {
  if (!handle_) throw CommunicatorError(failure_);
}

// Polls until a non-blocking NCCL call has completed. Until then it has not reached its stream, and
// no other NCCL call is allowed.
void Communicator::complete(Lock& lock, const char* action, Result result) {
  const auto since = Clock::now();
  // A join may report success while still in progress.
  if (result == Result::success) result = state();
  while (result == Result::in_progress && !is_overdue(since)) {
    pause(lock, since);
    check_locked();
    result = state();
  }
  if (result == Result::success) return;
  const std::string reason =
      result == Result::in_progress ? timed_out(action) : library_.describe(action, result);
  abort_locked(reason);
  throw CommunicatorError(reason);
}

void Communicator::drain(Lock& lock) {
  const auto since = Clock::now();
  try {
    for (inspect(); !queued_.empty(); inspect()) {
      lock.unlock();
      expect_sound_device(device_);
      lock.lock();
      pause(lock, since);
    }
    if (captured_ && handle_) wait_for_replays(lock);
  } catch (const std::exception& error) {
    if (!lock) lock.lock();
    abort_locked(std::string("the device failed: ") + error.what());
  }
}

void Communicator::wait_for_replays(Lock& lock) {
  const auto since = Clock::now();
  std::future<void> idle = when_idle(device_);
  for (; idle.wait_for(0s) != std::future_status::ready; pause(lock, since)) {
    if (is_overdue(since)) abort_locked(timed_out("finish the replays of a graph"));
    if (!handle_) return;
  }
  idle.get();
  inspect();
}

// Waits for the watchdog's abort, since a process should not exit in the middle of one. The wait is
// skipped after a capture, because an abort cannot return while the graph lives.
void Communicator::wait_for_release(Lock& lock) {
  if (captured_) return;
  const auto [released, deadline] = std::pair(released_, ended_at_ + release_time);
  lock.unlock();
  released.wait_until(deadline);
  lock.lock();
}

// Forgets the collectives that have finished, and aborts if one never will.
void Communicator::inspect() {
  if (!handle_) return;
  const char* const action = "finish a collective";
  if (const Result result = state(); result != Result::success && result != Result::in_progress) {
    return abort_locked(library_.describe(action, result));
  }
  const uint64_t finished = alarm_.last_finished();  // NCCL runs them in order, on any streams
  while (!queued_.empty() && queued_.front().number <= finished) queued_.pop_front();
  if (!queued_.empty() && is_overdue(queued_.front().since)) abort_locked(timed_out(action));
}

Result Communicator::state() const {
  Result state;
  const Result asked = library_.get_async_error(handle_, &state);
  return asked == Result::success ? state : asked;
}

bool Communicator::is_overdue(Clock::time_point since) const {
  return Clock::now() - since > timeout_;
}

std::string Communicator::timed_out(const char* action) const {
  std::ostringstream text;
  text << "rank " << rank_ << " timed out after " << timeout_.count() << " s waiting to " << action
       << ": another rank has died or has not come";
  return text.str();
}

void Communicator::abort_locked(const std::string& reason) {
  if (!handle_) return;
  failure_ = reason;
  alarm_.mark_aborted();  // first, since the stream resumes as soon as NCCL aborts
  to_abort_ = std::exchange(handle_, nullptr);
  ended_at_ = Clock::now();
  queued_.clear();
  changed_.notify_all();
}

}  // namespace pynorm::cuda::nccl
