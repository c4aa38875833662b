// The CUDA runtime as the back end uses it: one device and stream per call, every result checked.
#pragma once

#include <cuda_runtime.h>

#include "backend.h"
#include "device_guard.h"
#include "launch_table.h"

namespace pynorm::cuda {

// Throws std::bad_alloc or std::runtime_error unless `status` is success.
void check(cudaError_t status, const char* action);

struct Device {
  int multiprocessors;
  int shared_bytes;  // the most that a block can have
  // Both of these need a Hopper card, and code that was compiled for one.
  int max_cluster;  // blocks
  bool has_dependent_launch;
};

struct Grid {
  int64_t blocks;
  int threads;
  int cluster = 1;
  size_t shared_bytes = 0;
};

// Launches kernels on the device and stream of a context, and never waits for them. Every kernel
// must call wait_for_previous_kernel() before it touches global memory.
class Queue {
 public:
  explicit Queue(const Context& context);

  const Device& device() const { return device_; }
  const Context& context() const { return context_; }

  template <class... Parameters, class... Arguments>
  void launch(void (*kernel)(Parameters...), const Grid& grid,
              const Arguments&... arguments) const {
    if (grid.blocks == 0) return;
    Attributes attributes;
    const auto config =
        configure(reinterpret_cast<const void*>(kernel), grid,
                  device_.has_dependent_launch && launch_table.dependent_launch, attributes);
    check(cudaLaunchKernelEx(&config, kernel, arguments...), "launch a kernel");
  }

  // How many of the grid's blocks the device runs at once.
  int64_t resident_blocks(const void* kernel, const Grid& grid) const;

 private:
  using Attributes = cudaLaunchAttribute[2];
  cudaLaunchConfig_t configure(const void* kernel, const Grid&, bool early, Attributes&) const;

  DeviceGuard guard_;
  const Context& context_;
  Device device_;
};

}  // namespace pynorm::cuda
