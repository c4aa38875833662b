#include "cuda_backend.h"
#include "operators.h"

namespace pynorm::cuda {
namespace {

class CudaBackend final : public Backend {
 public:
  void run(const FeatureForward& problem, Workspace& workspace) const override {
    cuda::run(problem, Queue(workspace.context), workspace);
  }
  void run(const FeatureBackward& problem, Workspace& workspace) const override {
    (problem.shape.rows ? run_rows : run_columns)(problem, Queue(workspace.context), workspace);
  }
  void run(const ChannelForward& problem, Workspace& workspace) const override {
    cuda::run(problem, Queue(workspace.context), workspace);
  }
  void run(const ChannelBackward& problem, Workspace& workspace) const override {
    cuda::run(problem, Queue(workspace.context), workspace);
  }
  void run(const GeneralForward& problem, Workspace& workspace) const override {
    cuda::run(problem, Queue(workspace.context), workspace);
  }
  void run(const GeneralBackward& problem, Workspace& workspace) const override {
    cuda::run(problem, Queue(workspace.context), workspace);
  }

  void copy(const Array& from, const Array& to, const Context& context) const override {
    cuda::copy(from, to, Queue(context));
  }
  void fill(Vector to, int64_t count, double value, const Context& context) const override {
    cuda::fill(to, count, value, Queue(context));
  }
  void sum(const MiddleSum& values, const Context& context) const override {
    cuda::sum(values, Queue(context));
  }

  void* allocate(size_t bytes, const Context& context) const override {
    const DeviceGuard guard(context.device);
    void* block;
    check(cudaMallocAsync(&block, bytes, static_cast<cudaStream_t>(context.stream)),
          "allocate scratch memory");
    return block;
  }
  void release(void* block, const Context& context) const noexcept override {
    try {
      const DeviceGuard guard(context.device);
      check(cudaFreeAsync(block, static_cast<cudaStream_t>(context.stream)), "free scratch memory");
    } catch (const std::exception&) {
      // Only a broken device fails here, and its next use reports that.
    }
  }
};

}  // namespace

const Backend* backend() {
  static const CudaBackend instance;
  int count;
  check(cudaGetDeviceCount(&count), "use CUDA");
  return &instance;
}

int device_count() {
  int count;
  if (cudaGetDeviceCount(&count) == cudaSuccess) return count;
  cudaGetLastError();
  return 0;
}

}  // namespace pynorm::cuda

pynorm::Context pynorm::cuda_context(int device, void* stream, Allocator* allocator) {
  return {cuda::backend(), device, stream, allocator};
}
