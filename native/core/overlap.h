// Whether arrays share memory. Arrays that merely interleave do not.
#pragma once

#include "pynorm.h"

namespace pynorm {

// These two do a bounded search, and answer true if contrived strides exhaust it.
bool overlap(const Array& a, const Array& b);
bool overlaps_itself(const Array& array);

// Whether each index names the same element in both.
bool same_elements(const Array& a, const Array& b);

}  // namespace pynorm
