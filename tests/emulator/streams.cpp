// Streams, events and copies. Only a collective can keep an emulated stream busy. Work behind one
// blocks the thread that queues it, as it does on a card whose launch queue is full.
#include <algorithm>
#include <chrono>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

#include "emulator.h"

struct CUevent_st {
  std::vector<emulator::Completion> after;
};

namespace emulator {
namespace {

std::mutex mutex;
std::map<std::pair<int, cudaStream_t>, std::vector<Completion>> holds;
thread_local bool capturing = false;

bool is_complete(const Completion& completion) { return *completion; }

std::vector<Completion> holds_on(cudaStream_t stream) {
  int device;
  cudaGetDevice(&device);
  const std::lock_guard lock(mutex);
  const auto found = holds.find({device, stream});
  return found == holds.end() ? std::vector<Completion>() : found->second;
}

}  // namespace

void hold_stream(int device, cudaStream_t stream, const Completion& until) {
  const std::lock_guard lock(mutex);
  auto& held = holds[{device, stream}];
  held.erase(std::remove_if(held.begin(), held.end(), is_complete), held.end());
  held.push_back(until);
}

void wait_for_stream(cudaStream_t stream) {
  for (const Completion& completion : holds_on(stream)) {
    while (!*completion) std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
}

}  // namespace emulator

using namespace emulator;

#pragma GCC visibility push(default)
extern "C" {

// While on, this thread's streams claim to be capturing, and refuse what a graph cannot hold. Work
// still runs at once.
void emulator_set_capturing(bool on) { capturing = on; }

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  *status = capturing ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return cudaSuccess; }

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) {
  *stream = reinterpret_cast<cudaStream_t>(new char);
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  delete reinterpret_cast<char*>(stream);
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  if (capturing) return cudaErrorStreamCaptureUnsupported;
  wait_for_stream(stream);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                            cudaStream_t stream) {
  wait_for_stream(stream);
  memcpy(to, from, bytes);
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** block, size_t bytes, unsigned) {
  *block = allocate(bytes);
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  *event = new CUevent_st;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  if (capturing) return cudaErrorCapturedEvent;  // a card says so only when the event is queried
  event->after = holds_on(stream);
  return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  const bool is_done = std::all_of(event->after.begin(), event->after.end(), is_complete);
  return is_done ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}
}
#pragma GCC visibility pop
