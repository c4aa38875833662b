// The calls of the CUDA runtime that pynorm makes, with the limits of real cards. A launch has
// finished when it returns, and returns any fault that the kernel met.
#include <cxxabi.h>
#include <dlfcn.h>

#include <algorithm>
#include <iterator>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <sstream>
#include <string_view>
#include <utility>

#include "emulator.h"

namespace emulator {
namespace {

struct Card {
  int architecture, multiprocessors, shared_bytes;
  int full_cluster = 8;  // of blocks that each take a whole multiprocessor
};

// Most have few multiprocessors, so that small arrays already make a persistent grid loop.
constexpr Card cards[] = {{90, 4, 232448}, {90, 4, 232448}, {90, 4, 232448},   {90, 132, 232448},
                          {86, 4, 101376}, {75, 4, 65536},  {90, 4, 232448, 2}};
constexpr size_t default_shared_bytes = 48 * 1024, max_parameter_bytes = 4096;

std::mutex mutex;
std::map<std::pair<int, const void*>, size_t> raised_shared_limits;  // by device and kernel

thread_local int current_device = 0;
thread_local Fault last_fault{cudaSuccess, ""};
thread_local std::optional<std::string> launch_log;

const Card& card() { return cards[current_device]; }

int max_cluster(const cudaLaunchConfig_t& config) {
  return 2 * config.dynamicSmemBytes > size_t(card().shared_bytes) ? card().full_cluster : 8;
}

// The most threads that __launch_bounds__ allows.
uint64_t launch_bound(const void* kernel) {
#ifdef __x86_64__
  constexpr std::string_view landing_pad = "\xf3\x0f\x1e\xfa", no_op = "\x90";
#else
  constexpr std::string_view landing_pad = "\x5f\x24\x03\xd5", no_op = "\x1f\x20\x03\xd5";
#endif
  const char* code = static_cast<const char*>(kernel);
  const auto take = [&](std::string_view instruction) {
    return std::string_view(code, instruction.size()) == instruction &&
           (code += instruction.size());
  };
  take(landing_pad);
  uint64_t warps = 0;
  while (take(no_op)) ++warps;
  return warps ? 32 * warps : 1024;
}

template <class Action>
cudaError_t attempt(Action action) {
  try {
    action();
    return cudaSuccess;
  } catch (const Fault& fault) {
    last_fault = fault;
    return fault.status;
  }
}

void require(bool condition, cudaError_t status, const char* detail) {
  if (!condition) throw Fault{status, detail};
}

void require_device(int device) {
  require(device >= 0 && device < int(std::size(cards)), cudaErrorInvalidDevice,
          "invalid device ordinal");
}

Attributes attributes_of(const cudaLaunchConfig_t& config) {
  Attributes found;
  for (unsigned i = 0; i < config.numAttrs; ++i) {
    const cudaLaunchAttribute& attribute = config.attrs[i];
    require(card().architecture >= 90, cudaErrorNotSupported, "launch attributes need Hopper");
    if (attribute.id == cudaLaunchAttributeProgrammaticStreamSerialization) {
      found.early = attribute.val.programmaticStreamSerializationAllowed;
      continue;
    }
    require(attribute.id == cudaLaunchAttributeClusterDimension, cudaErrorNotSupported,
            "this launch attribute is not emulated");
    const auto size = attribute.val.clusterDim;
    require(size.x >= 1 && int(size.x) <= max_cluster(config) && size.y == 1 && size.z == 1 &&
                config.gridDim.x % size.x == 0,
            cudaErrorInvalidClusterSize, "invalid cluster size");
    found.cluster = size.x;
  }
  return found;
}

size_t shared_limit(const void* kernel) {
  const std::lock_guard lock(mutex);
  const auto raised = raised_shared_limits.find({current_device, kernel});
  return raised == raised_shared_limits.end() ? default_shared_bytes : raised->second;
}

void check_limits(const cudaLaunchConfig_t& config, const void* kernel, size_t parameter_bytes) {
  const dim3 grid = config.gridDim, block = config.blockDim;
  const uint64_t threads = uint64_t{block.x} * block.y * block.z;
  require(threads >= 1 && threads <= 1024 && block.z <= 64, cudaErrorInvalidConfiguration,
          "invalid block size");
  require(threads <= launch_bound(kernel), cudaErrorInvalidValue, "beyond its launch bounds");
  require(grid.x && grid.y && grid.z && grid.x <= INT32_MAX && std::max(grid.y, grid.z) <= 65535,
          cudaErrorInvalidConfiguration, "invalid grid size");
  require(config.dynamicSmemBytes <= shared_limit(kernel), cudaErrorInvalidValue,
          "too much shared memory");
  require(parameter_bytes <= max_parameter_bytes, cudaErrorInvalidValue, "too many parameters");
}

// As for a kernel of 128 registers.
int blocks_per_multiprocessor(const void* kernel, int threads, size_t shared_bytes) {
  if (shared_bytes > shared_limit(kernel)) return 0;
  return std::min<size_t>(512 / threads, card().shared_bytes / std::max<size_t>(shared_bytes, 1));
}

std::string name_of(const void* kernel) {
  Dl_info symbol;
  if (!dladdr(kernel, &symbol) || !symbol.dli_sname) return "unnamed";
  const std::unique_ptr<char, void (*)(void*)> name(
      abi::__cxa_demangle(symbol.dli_sname, nullptr, nullptr, nullptr), free);
  return name ? name.get() : symbol.dli_sname;
}

void record(const cudaLaunchConfig_t& config, const void* kernel, Attributes attributes) {
  if (!launch_log) return;
  std::ostringstream line;
  line << name_of(kernel) << '\t' << current_device << '\t'
       << reinterpret_cast<uintptr_t>(config.stream) << '\t' << config.gridDim.x << '\t'
       << attributes.cluster << '\t' << config.blockDim.x << '\t' << attributes.early << '\n';
  *launch_log += line.str();
}

}  // namespace

cudaError_t launch(const cudaLaunchConfig_t& config, const void* kernel, size_t parameter_bytes,
                   const std::function<void()>& thread) {
  return attempt([&] {
    check_limits(config, kernel, parameter_bytes);
    const Attributes attributes = attributes_of(config);
    record(config, kernel, attributes);
    wait_for_stream(config.stream);
    run_grid(config, attributes, thread);
    check_margins();
  });
}

}  // namespace emulator

using namespace emulator;

// Python calls these through ctypes.
extern "C" {

// The log has a line per launch of the calling thread: kernel, device, stream, blocks, blocks per
// cluster, threads per block, and whether it may start early.
void emulator_start_log() { launch_log.emplace(); }
const char* emulator_end_log() {
  static thread_local std::string text;
  text = std::exchange(launch_log, std::nullopt).value_or("");
  return text.c_str();
}

cudaError_t cudaGetLastError() { return std::exchange(last_fault.status, cudaSuccess); }
const char* cudaGetErrorString(cudaError_t) { return last_fault.detail.c_str(); }
const char* cudaGetErrorName(cudaError_t) { return "emulated"; }

cudaError_t cudaGetDeviceCount(int* count) {
  *count = std::size(cards);
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = current_device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  return attempt([&] {
    require_device(device);
    current_device = device;
    bind_context(device);
  });
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  return attempt([&] {
    require_device(device);
    const std::map<cudaDeviceAttr, int> known{
        {cudaDevAttrMultiProcessorCount, cards[device].multiprocessors},
        {cudaDevAttrMaxSharedMemoryPerBlockOptin, cards[device].shared_bytes},
        {cudaDevAttrClusterLaunch, cards[device].architecture >= 90}};
    require(known.count(attribute), cudaErrorNotSupported, "this attribute is not emulated");
    *value = known.at(attribute);
  });
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  attributes->ptxVersion = attributes->binaryVersion = card().architecture;
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute attribute, int value) {
  return attempt([&] {
    require(attribute == cudaFuncAttributeMaxDynamicSharedMemorySize, cudaErrorNotSupported,
            "this attribute is not emulated");
    require(value <= card().shared_bytes, cudaErrorInvalidValue, "too much shared memory");
    const std::lock_guard lock(mutex);
    raised_shared_limits[{current_device, kernel}] = value;
  });
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void* kernel,
                                                          int threads, size_t shared_bytes) {
  *blocks = blocks_per_multiprocessor(kernel, threads, shared_bytes);
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveClusters(int* clusters, const void* kernel,
                                           const cudaLaunchConfig_t* config) {
  return attempt([&] {
    const dim3 block = config->blockDim;
    const int blocks =
        blocks_per_multiprocessor(kernel, block.x * block.y * block.z, config->dynamicSmemBytes);
    *clusters = blocks * card().multiprocessors / attributes_of(*config).cluster;
  });
}

cudaError_t cudaOccupancyMaxPotentialClusterSize(int* blocks, const void* kernel,
                                                 const cudaLaunchConfig_t* config) {
  return attempt([&] {
    require(card().architecture >= 90, cudaErrorNotSupported, "no clusters");
    *blocks = config->dynamicSmemBytes <= shared_limit(kernel) ? max_cluster(*config) : 0;
  });
}

cudaError_t cudaMallocAsync(void** block, size_t bytes, cudaStream_t) {
  return attempt([&] { *block = allocate(bytes); });
}

cudaError_t cudaFreeAsync(void* block, cudaStream_t) {
  return attempt([&] { release(block); });
}
}
