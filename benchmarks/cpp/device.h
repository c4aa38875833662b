// What the benchmarks need from the device that they time.
#pragma once

#include <functional>
#include <memory>

#include "pynorm.h"

namespace device {

// The largest size of x, well past the caches.
extern const int64_t kBytes;

pynorm::Context context();
std::shared_ptr<void> allocate(int64_t bytes);
void upload(void* to, const void* from, int64_t bytes);
void copy(void* to, const void* from, int64_t bytes);
double seconds(const std::function<void()>& work);

}  // namespace device
