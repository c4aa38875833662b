// A call as a tracer knows it: options, shapes and dtypes, but no memory.
#pragma once

#include "shapes.h"

namespace pynorm::xla {

// The options as words, which a compiled program can hold. `axes` comes out counted from the end,
// so that it means the same once vmap has put more axes before x's `ndim`.
std::vector<int64_t> pack(Norm norm, int ndim);
Norm unpack(const std::vector<int64_t>& words);

struct TracedArray {
  int row;  // in the table of operands
  DType dtype;
  std::vector<int64_t> shape;
};

// The results in these rows. Throws what the call itself would.
std::vector<TracedArray> trace(const Norm& norm, bool backward,
                               const std::vector<TracedArray>& inputs,
                               const std::vector<int>& result_rows);

// The axes of x that a parameter has, if it does not broadcast.
std::vector<int> parameter_axes(const Norm& norm, int ndim);

template <class Arrays>
Array& array_in_row(Arrays& arrays, int64_t row) {
  const Operands operands(arrays);
  if (row < 0 || row >= operands.size()) refuse("the table of operands has no row ", row);
  return const_cast<Array&>(operands[operands.row(static_cast<int>(row)).array]);
}

}  // namespace pynorm::xla
