#include "device_guard.h"
#include "queue.h"
#include "streams.h"

namespace pynorm::cuda::streams {

bool is_capturing(int device, void* stream) {
  const DeviceGuard guard(device);
  cudaStreamCaptureStatus capture;
  const cudaError_t status = cudaStreamIsCapturing(static_cast<cudaStream_t>(stream), &capture);
  // The default stream never captures, but gives this answer while a blocking one does.
  if (status == cudaErrorStreamCaptureImplicit) return cudaGetLastError(), false;
  check(status, "ask whether a stream is capturing");
  return capture != cudaStreamCaptureStatusNone;
}

void order(int device, void* first, void* then) {
  const DeviceGuard guard(device);
  if (is_capturing(device, first) != is_capturing(device, then)) return;
  cudaEvent_t event;
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "create an event");
  cudaError_t status = cudaEventRecord(event, static_cast<cudaStream_t>(first));
  if (status == cudaSuccess)
    status = cudaStreamWaitEvent(static_cast<cudaStream_t>(then), event, 0);
  cudaEventDestroy(event);  // which takes effect once the wait is over
  check(status, "order the streams of two libraries");
}

void wait_for(int device, void* stream) {
  const DeviceGuard guard(device);
  check(cudaStreamSynchronize(static_cast<cudaStream_t>(stream)), "wait for a stream");
}

}  // namespace pynorm::cuda::streams
