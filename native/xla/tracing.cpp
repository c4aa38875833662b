#include "tracing.h"

#include <algorithm>
#include <cstring>
#include <tuple>

namespace pynorm::xla {
namespace {

// All but `axes`, whose words follow theirs.
auto options_of(Norm& n) {
  return std::tie(n.op, n.eps, n.weight_offset, n.eps_mode, n.channel_axis, n.activation,
                  n.num_groups, n.training, n.momentum, n.unbiased, n.dtype, n.total_dtype, n.block,
                  n.gate_activation, n.gate_first);
}

struct Writer {
  template <class Integer>
  void write(Integer value) {
    words.push_back(static_cast<int64_t>(value));
  }
  void write(double value) { std::memcpy(&words.emplace_back(), &value, sizeof value); }
  template <class T>
  void write(std::optional<T> value) {
    write(value.has_value());
    if (value) write(*value);
  }

  std::vector<int64_t> words;
};

struct Reader {
  int64_t next() {
    if (position == end) refuse("the options end too soon");
    return *position++;
  }
  template <class Integer>
  void read(Integer& value) {
    value = static_cast<Integer>(next());
  }
  void read(double& value) {
    const int64_t word = next();
    std::memcpy(&value, &word, sizeof value);
  }
  template <class T>
  void read(std::optional<T>& value) {
    if (next()) read(value.emplace());
  }

  std::vector<int64_t>::const_iterator position, end;
};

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
  Arrays arrays;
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

std::vector<int64_t> pack(Norm norm, int ndim) {
  Writer writer;
  std::apply([&](auto... options) { (writer.write(options), ...); }, options_of(norm));
  for (int64_t axis : norm.axes) writer.write(axis >= 0 && axis < ndim ? axis - ndim : axis);
  return writer.words;
}

Norm unpack(const std::vector<int64_t>& words) {
  Norm norm;
  Reader reader{words.begin(), words.end()};
  std::apply([&](auto&... options) { (reader.read(options), ...); }, options_of(norm));
  norm.axes.assign(reader.position, reader.end);
  return norm;
}

std::vector<TracedArray> trace(const Norm& norm, bool backward,
                               const std::vector<TracedArray>& inputs,
                               const std::vector<int>& result_rows) {
  return (backward ? trace<Backward> : trace<Forward>)(norm, inputs, result_rows);
}

std::vector<int> parameter_axes(const Norm& norm, int ndim) {
  Array x;
  set_shape(x, std::vector<int64_t>(ndim, 1));
  if (is_channel_norm(norm.op)) return {channel_axis(norm, x)};
  std::vector<int> axes;
  for (int axis = 0; axis < ndim; ++axis) {
    if (contains(reduced_axes(norm, x), axis)) axes.push_back(axis);
  }
  return axes;
}

}  // namespace pynorm::xla
