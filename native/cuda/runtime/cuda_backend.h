// What the Python binding needs of the CUDA back end. No CUDA header is needed to use it.
#pragma once

#include "backend.h"

namespace pynorm::cuda {

// Throws std::runtime_error, saying what to do, where there is no driver or no device.
const Backend* backend();

// Zero where there is no driver.
int device_count();

}  // namespace pynorm::cuda
