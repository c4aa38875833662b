// Which device is current in this thread. No CUDA header is needed.
#pragma once

#include <optional>

struct CUctx_st;

namespace pynorm::cuda {

// Makes a device current for as long as it lives, and creates a context on no other.
class DeviceGuard {
 public:
  explicit DeviceGuard(int device);
  DeviceGuard(const DeviceGuard&) = delete;
  ~DeviceGuard();

 private:
  std::optional<CUctx_st*> previous_;  // if there was a switch; null if the thread had no context
};

int current_device();

}  // namespace pynorm::cuda
