#include "tracing.h"

#include <algorithm>
#include <memory>

namespace pynorm {
namespace {

void set_shape(Array& array, const std::vector<int64_t>& shape) {
  if (shape.size() > Array::max_dims) refuse("an array has more than 64 axes");
  array.ndim = static_cast<int>(shape.size());
  std::copy(shape.begin(), shape.end(), array.shape);
  make_dense(array, c_order(array));
}

// The checks want every array to have memory of its own, but never look into it.
void* imaginary_address(int row) { return reinterpret_cast<void*>(uintptr_t(row + 1) << 56); }

template <class Arrays>
std::vector<TracedArray> trace(const Norm& norm, const std::vector<TracedArray>& inputs,
                               const std::vector<int>& result_rows) {
  const auto held = std::unique_ptr<Arrays>(new Arrays);  // too large for a small stack
  Arrays& arrays = *held;
  const Operands operands(arrays);
  for (const TracedArray& input : inputs) {
    Array& array = array_in_row(arrays, input.row);
    array.data = imaginary_address(input.row);
    array.dtype = input.dtype;
    set_shape(array, input.shape);
  }
  std::vector<TracedArray> results;
  for (int row : result_rows) {
    Array& array = array_in_row(arrays, row);
    if (!array) describe_result(norm, operands, operands.row(row), array);
    array.data = imaginary_address(row);
    results.push_back({row, array.dtype, {array.shape, array.shape + array.ndim}});
  }
  check(norm, arrays);
  return results;
}

}  // namespace

std::vector<TracedArray> trace(const Norm& norm, bool backward,
                               const std::vector<TracedArray>& inputs,
                               const std::vector<int>& result_rows) {
  return (backward ? trace<Backward> : trace<Forward>)(norm, inputs, result_rows);
}

}  // namespace pynorm
