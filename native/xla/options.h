// The options of a call as words, which a compiled program can hold.
#pragma once

#include "pynorm.h"

namespace pynorm::xla {

// `axes` comes out counted from the end, so that it means the same once vmap has put more axes
// before x's `ndim`.
std::vector<int64_t> pack(Norm norm, int ndim);
Norm unpack(const std::vector<int64_t>& words);

}  // namespace pynorm::xla
