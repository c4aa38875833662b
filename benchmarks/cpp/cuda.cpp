#include <cuda_runtime.h>

#include "device.h"

namespace device {
namespace {

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

}  // namespace

const int64_t kBytes = 256 << 20;

pynorm::Context context() { return pynorm::cuda_context(0); }

std::shared_ptr<void> allocate(int64_t bytes) {
  // The kernels' scratch memory comes from this pool, which would shrink at each wait.
  cudaMemPool_t pool;
  uint64_t keep = UINT64_MAX;
  check(cudaDeviceGetDefaultMemPool(&pool, 0));
  check(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &keep));
  void* block;
  check(cudaMalloc(&block, bytes));
  return {block, cudaFree};
}

void upload(void* to, const void* from, int64_t bytes) {
  check(cudaMemcpy(to, from, bytes, cudaMemcpyHostToDevice));
}

void copy(void* to, const void* from, int64_t bytes) {
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice));
}

double seconds(const std::function<void()>& work) {
  cudaEvent_t start, stop;
  check(cudaEventCreate(&start));
  check(cudaEventCreate(&stop));
  check(cudaEventRecord(start));
  work();
  check(cudaEventRecord(stop));
  check(cudaEventSynchronize(stop));
  float milliseconds;
  check(cudaEventElapsedTime(&milliseconds, start, stop));
  check(cudaEventDestroy(start));
  check(cudaEventDestroy(stop));
  return milliseconds / 1e3;
}

}  // namespace device
