// A call as a tracer knows it: options, shapes and dtypes, but no memory.
#pragma once

#include "shapes.h"

namespace pynorm {

struct TracedArray {
  int row;  // in the table of operands
  DType dtype;
  std::vector<int64_t> shape;
};

// Returns the shapes and dtypes of the results in `result_rows`. Throws what the real call would.
std::vector<TracedArray> trace(const Norm& norm, bool backward,
                               const std::vector<TracedArray>& inputs,
                               const std::vector<int>& result_rows);

template <class Arrays>
Array& array_in_row(Arrays& arrays, int64_t row) {
  const Operands operands(arrays);
  if (row < 0 || row >= operands.size()) refuse("the table of operands has no row ", row);
  return member<Array>(arrays, operands.row(static_cast<int>(row)).array);
}

}  // namespace pynorm
