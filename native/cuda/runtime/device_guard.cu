// cudaSetDevice creates the device's context, which takes hundreds of megabytes. A thread that has
// chosen no device reports device 0, so restoring the device by number would create a context on
// device 0 in every rank. The guard restores the thread's context instead, which may be none.
#include <cuda.h>

#include "device_guard.h"
#include "queue.h"

namespace pynorm::cuda {
namespace {

// Finds a driver function through the runtime, so that the library still loads where there is no
// driver.
template <class Function>
Function* driver_function(const char* name) {
  void* address = nullptr;
#if CUDART_VERSION >= 12050
  const cudaError_t status =
      cudaGetDriverEntryPointByVersion(name, &address, 12000, cudaEnableDefault, nullptr);
#else
  const cudaError_t status = cudaGetDriverEntryPoint(name, &address, cudaEnableDefault, nullptr);
#endif
  check(status == cudaSuccess && !address ? cudaErrorInsufficientDriver : status, "use the driver");
  return reinterpret_cast<Function*>(address);
}

struct Driver {
  decltype(cuCtxGetCurrent)* get = driver_function<decltype(cuCtxGetCurrent)>("cuCtxGetCurrent");
  decltype(cuCtxSetCurrent)* set = driver_function<decltype(cuCtxSetCurrent)>("cuCtxSetCurrent");
};

const Driver& driver() {
  static const Driver loaded;
  return loaded;
}

CUcontext current_context() {
  CUcontext context = nullptr;
  return driver().get(&context) == CUDA_SUCCESS ? context : nullptr;
}

int runtimes_device() {
  int device;
  check(cudaGetDevice(&device), "use CUDA");
  return device;
}

}  // namespace

// With no context, the runtime may still name the device of an earlier guard.
int current_device() {
  const int device = runtimes_device();
  return device == 0 || current_context() ? device : 0;
}

DeviceGuard::DeviceGuard(int device) {
  if (runtimes_device() == device && (device == 0 || current_context())) return;
  previous_ = current_context();
  check(cudaSetDevice(device), "select the arrays' device");
}

DeviceGuard::~DeviceGuard() {
  if (previous_) driver().set(*previous_);
}

}  // namespace pynorm::cuda
