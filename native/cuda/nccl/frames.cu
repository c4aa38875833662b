#include <algorithm>
#include <atomic>
#include <iterator>
#include <memory>

#include "cuda/device/intrinsics.cuh"
#include "cuda/runtime/queue.h"
#include "cuda/runtime/streams.h"
#include "frames.h"

namespace pynorm::cuda {

constexpr int frame_block = 256;

__global__ void pack_frame_kernel(const FramedExchange exchange, FrameHeader* frame) {
  wait_for_previous_kernel();
  if (threadIdx.x == 0) *frame = exchange.header;
  double* const values = reinterpret_cast<double*>(frame + 1);
  for (int64_t i = threadIdx.x; i < exchange.capacity; i += blockDim.x) {
    values[i] = i < exchange.count ? exchange.mine[i] : 0;
  }
}

static __device__ bool is_sound(const FramedExchange& exchange, int rank,
                                const FrameHeader& theirs) {
  Alarm::Memory& alarm = *exchange.alarm.memory;
  if (alarm.aborted) return false;
  bool agrees = true;
  for (int i = 0; i < FrameHeader::word_count; ++i) {
    agrees &= theirs.words[i] == exchange.header.words[i];
  }
  if (agrees) return true;
  Alarm::Report& report = alarm.reports[rank];
  if (!report.filed) {
    report.mine = exchange.header;
    report.theirs = theirs;
    __threadfence_system();
    report.filed = true;
    alarm.disagreed = true;
  }
  return false;
}

// Runs a block per rank. One thread decides whether the frame is sound, so a bad frame is NaN
// throughout, including its count. One NaN count makes the whole merge NaN, and leaves the running
// statistics unchanged.
__global__ void unpack_frames_kernel(const FramedExchange exchange, const char* frames,
                                     size_t frame_bytes) {
  wait_for_previous_kernel();
  const int rank = blockIdx.x;
  const auto* frame = reinterpret_cast<const FrameHeader*>(frames + rank * frame_bytes);
  const bool spoilt = __syncthreads_or(threadIdx.x == 0 && !is_sound(exchange, rank, *frame));
  const double* const values = reinterpret_cast<const double*>(frame + 1);
  for (int64_t i = threadIdx.x; i < exchange.count; i += blockDim.x) {
    exchange.all[rank * exchange.count + i] = spoilt ? NAN : values[i];
  }
}

__global__ void mark_finished_kernel(volatile uint64_t* slot, uint64_t number) { *slot = number; }

void FramedExchange::pack(void* frame, const Context& context) const {
  Queue(context).launch(pack_frame_kernel, {1, frame_block}, *this,
                        static_cast<FrameHeader*>(frame));
}

void FramedExchange::unpack(const void* frames, const Context& context) const {
  Queue(context).launch(unpack_frames_kernel, {alarm.ranks, frame_block}, *this,
                        static_cast<const char*>(frames), frame_bytes());
}

// The memory is never freed: a captured graph may refer to it for ever, and cudaFreeHost would
// wait for the whole device.
Alarm::Alarm(int ranks, int device) : ranks(ranks) {
  const DeviceGuard guard(device);
  void* block;
  check(cudaHostAlloc(&block, sizeof(Memory) + ranks * sizeof(Report),
                      cudaHostAllocMapped | cudaHostAllocPortable),
        "allocate pinned memory");
  auto* const reports = reinterpret_cast<Report*>(static_cast<Memory*>(block) + 1);
  std::uninitialized_value_construct_n(reports, ranks);
  memory = new (block) Memory{false, false, reports, {}};
}

std::optional<Disagreement> Alarm::disagreement() const {
  if (!memory->disagreed) return std::nullopt;
  for (int rank = 0; rank < ranks; ++rank) {
    const Report& report = memory->reports[rank];
    if (!report.filed) continue;
    std::atomic_thread_fence(std::memory_order_acquire);
    return Disagreement{rank, report.mine, report.theirs};
  }
  return std::nullopt;
}

void Alarm::mark_finished(uint64_t number, const Context& context) const {
  volatile uint64_t* const slot = memory->finished + number % std::size(memory->finished);
  const DeviceGuard guard(context.device);
  // A plain launch, which cannot start before the collective has ended.
  const cudaLaunchConfig_t config{1, 1, 0, static_cast<cudaStream_t>(context.stream), nullptr, 0};
  check(cudaLaunchKernelEx(&config, mark_finished_kernel, slot, number), "launch a kernel");
}

uint64_t Alarm::last_finished() const {
  uint64_t last = 0;
  for (const uint64_t number : memory->finished) last = std::max(last, number);
  return last;
}

void download(const void* from, void* to, size_t bytes, const Context& context) {
  if (streams::is_capturing(context.device, context.stream)) {
    throw CommunicatorError(
        "this exchange must wait for the GPU, which a CUDA graph cannot capture. Use NCCL, and run "
        "every layer once before the capture");
  }
  const DeviceGuard guard(context.device);
  const auto stream = static_cast<cudaStream_t>(context.stream);
  // A copy to pageable memory would wait too, but may keep other threads out of CUDA meanwhile.
  check(cudaStreamSynchronize(stream), "wait for the stream");
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, stream), "copy to the host");
  check(cudaStreamSynchronize(stream), "wait for the stream");
}

// Pageable memory has been staged when the copy returns, so the caller may free it at once.
void upload(const void* from, void* to, size_t bytes, const Context& context) {
  const DeviceGuard guard(context.device);
  const auto stream = static_cast<cudaStream_t>(context.stream);
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyHostToDevice, stream), "copy to the device");
}

}  // namespace pynorm::cuda
