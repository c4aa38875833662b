#include <algorithm>
#include <map>
#include <mutex>
#include <tuple>

#include "queue.h"

namespace pynorm::cuda {

// Never launched: it shows what this build's code can do on a device.
__global__ void probe_kernel() {}

namespace {

constexpr size_t shared_bytes_without_opt_in = 48 * 1024;
constexpr int portable_cluster = 8;
constexpr bool graphs_take_dependent_launch = CUDART_VERSION >= 12030;

const char* remedy(cudaError_t status) {
  switch (status) {
    case cudaErrorInsufficientDriver:
    case cudaErrorStubLibrary:
    case cudaErrorSystemDriverMismatch:
      return "Install an NVIDIA driver at least as new as the CUDA toolkit that built pynorm";
    case cudaErrorNoDevice:
    case cudaErrorInvalidDevice:
      return "Check nvidia-smi and CUDA_VISIBLE_DEVICES";
    case cudaErrorNoKernelImageForDevice:
    case cudaErrorUnsupportedPtxVersion:
      return "Build pynorm again with CUDAARCHS set to this card's compute capability";
    default:
      return "The cause may be earlier work on this device; CUDA_LAUNCH_BLOCKING=1 shows which";
  }
}

// Remembers the driver's answers. Each call site has its own cache, since its lambda has its own
// type. No lock is held while asking: the driver may wait for a collective, which waits for a rank
// in another thread. Two threads may then both ask, and get the same answer.
template <class Key, class Query>
auto remembered(const Key& key, Query query) {
  static std::mutex mutex;
  static std::map<Key, decltype(query())> answers;
  {
    const std::lock_guard lock(mutex);
    if (const auto known = answers.find(key); known != answers.end()) return known->second;
  }
  const auto answer = query();
  const std::lock_guard lock(mutex);
  return answers.emplace(key, answer).first->second;
}

int attribute(cudaDeviceAttr name, int device) {
  int value;
  check(cudaDeviceGetAttribute(&value, name, device), "read the device's properties");
  return value;
}

// A new card that runs an older architecture's PTX has kernels without Hopper's instructions.
bool runs_hopper_code() {
  cudaFuncAttributes compiled;
  check(cudaFuncGetAttributes(&compiled, reinterpret_cast<const void*>(probe_kernel)),
        "load its kernels");
  return compiled.ptxVersion >= 90;
}

void allow_shared_bytes(const void* kernel, int bytes) {
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
        "raise a kernel's shared memory limit");
}

// The largest cluster of blocks that each use the maximum shared memory, as ours may.
int max_cluster(int device, int shared_bytes) {
  const auto kernel = reinterpret_cast<const void*>(probe_kernel);
  if (!runs_hopper_code() || !attribute(cudaDevAttrClusterLaunch, device)) return 1;

  allow_shared_bytes(kernel, shared_bytes);
  cudaLaunchConfig_t config{};
  config.dynamicSmemBytes = shared_bytes;
  config.gridDim = dim3(portable_cluster);
  config.blockDim = dim3(1024);
  int blocks = 1;  // a small partition of a card allows fewer than the portable size, or none
  if (cudaOccupancyMaxPotentialClusterSize(&blocks, kernel, &config)) cudaGetLastError();
  int size = portable_cluster;
  while (size > std::max(blocks, 1)) size /= 2;
  return size;
}

Device describe(int device) {
  return remembered(device, [&] {
    read_launch_environment();
    const int shared_bytes = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device);
    return Device{attribute(cudaDevAttrMultiProcessorCount, device), shared_bytes,
                  max_cluster(device, shared_bytes),
                  runs_hopper_code() && graphs_take_dependent_launch};
  });
}

}  // namespace

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the runtime would report it to the next caller too
  if (status == cudaErrorMemoryAllocation) throw std::bad_alloc();
  throw std::runtime_error(std::string("pynorm could not ") + action + ": " +
                           cudaGetErrorString(status) + " (" + cudaGetErrorName(status) + "). " +
                           remedy(status) + ".");
}

Queue::Queue(const Context& context)
    : guard_(context.device), context_(context), device_(describe(context.device)) {}

cudaLaunchConfig_t Queue::configure(const void* kernel, const Grid& grid, bool early,
                                    Attributes& attributes) const {
  if (grid.blocks > INT32_MAX) throw std::runtime_error("the array is too large for a CUDA grid");
  // Always the device's limit, so that threads with different needs cannot undo each other.
  if (grid.shared_bytes > shared_bytes_without_opt_in) {
    remembered(std::pair(context_.device, kernel), [&] {
      allow_shared_bytes(kernel, device_.shared_bytes);
      return true;
    });
  }
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(grid.blocks));
  config.blockDim = dim3(grid.threads);
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = static_cast<cudaStream_t>(context_.stream);
  config.attrs = attributes;
  const auto add = [&](cudaLaunchAttributeID id) -> cudaLaunchAttributeValue& {
    cudaLaunchAttribute& added = attributes[config.numAttrs++] = {};
    added.id = id;
    return added.val;
  };
  if (grid.cluster > 1) {
    add(cudaLaunchAttributeClusterDimension).clusterDim = {static_cast<unsigned>(grid.cluster), 1,
                                                           1};
  }
  if (early) {
    add(cudaLaunchAttributeProgrammaticStreamSerialization).programmaticStreamSerializationAllowed =
        1;
  }
  return config;
}

int64_t Queue::resident_blocks(const void* kernel, const Grid& grid) const {
  const std::tuple key(context_.device, kernel, grid.threads, grid.cluster, grid.shared_bytes);
  return remembered(key, [&] {
    Attributes attributes;
    const auto config = configure(
        kernel, {grid.cluster, grid.threads, grid.cluster, grid.shared_bytes}, false, attributes);
    int count;
    check(grid.cluster > 1 ? cudaOccupancyMaxActiveClusters(&count, kernel, &config)
                           : cudaOccupancyMaxActiveBlocksPerMultiprocessor(
                                 &count, kernel, grid.threads, grid.shared_bytes),
          "size a grid");
    return int64_t{count} * (grid.cluster > 1 ? grid.cluster : device_.multiprocessors);
  });
}

}  // namespace pynorm::cuda
