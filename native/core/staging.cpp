#include "staging.h"

#include <algorithm>

#include "overlap.h"

namespace pynorm {

Staging::Staging(const Norm& norm, const Operands& operands, bool outputs_are_blank,
                 Workspace& workspace)
    : workspace_(workspace),
      operands_(operands),
      outputs_(norm, operands),
      outputs_are_blank_(outputs_are_blank) {}

const Array& Staging::input(const Array& array, bool usable, const Order& order,
                            const Array* output) {
  if (!array || (usable && !is_overwritten(array, true))) return array;
  auto is_in_the_way = [&](const OperandRow& row) {
    return row.role != Role::result && overlap(operands_[row.array], *output);
  };
  if (outputs_are_blank_ && output && *output && output->dtype == array.dtype &&
      std::none_of(operands_.begin(), operands_.end(), is_in_the_way)) {
    copy(array, *output);
    return *output;
  }
  return replace(array, array.dtype, order, true, false);
}

const Array& Staging::output(const Array& array, bool usable, const Order& order, bool accumulate) {
  return !array || usable ? array : replace(array, array.dtype, order, accumulate, true);
}

const Array& Staging::whole_input(const Array& array, bool usable, const Order& order) {
  if (usable && !is_overwritten(array, false)) return array;
  return replace(array, array.dtype, order, true, false);
}

Vector Staging::parameter(const Array& array, const Order& order) {
  if (!array) return {};
  return {whole_input(array, is_dense(array, order), order).data, array.dtype};
}

ParameterGradient Staging::gradient(const Array& array, const Order& order, bool accumulate) {
  if (!array) return {};
  return {{output(array, is_dense(array, order), order, accumulate).data, array.dtype}, accumulate};
}

const void* Staging::read_as(DType dtype, const Array& array, const Order& order) {
  if (!array || array.dtype == dtype) return parameter(array, order).data;
  return replace(array, dtype, order, true, false).data;
}

double* Staging::write_statistic(const Array& array, const Order& order, bool updates) {
  if (!array) return nullptr;
  const bool usable = array.dtype == DType::float64 && is_dense(array, order);
  return static_cast<double*>(usable ? array.data
                                     : replace(array, DType::float64, order, updates, true).data);
}

ParameterGradient Staging::summed_into(ParameterGradient to, int64_t outer, int64_t count,
                                       int64_t inner) {
  double* from = workspace_.take<double>(outer * count * inner);
  sums_.push_front({from, outer, count, inner, to});
  return {{from, DType::float64}};
}

void Staging::fill(Vector to, int64_t count, double value) {
  if (to.data && count > 0) workspace_.backend.fill(to, count, value, workspace_.context);
}

void Staging::clear(const Array& array, bool accumulate) {
  if (!accumulate) fill(gradient(array, memory_order(array), false), element_count(array), 0);
}

void Staging::finish() {
  for (const MiddleSum& sum : sums_) workspace_.backend.sum(sum, workspace_.context);
  for (const Replacement& replacement : replacements_) {
    if (replacement.destination) copy(replacement.array, replacement.destination);
  }
}

const Array& Staging::replace(const Array& array, DType dtype, const Order& order, bool read,
                              bool write) {
  Replacement& replacement = replacements_.emplace_front();
  if (write) replacement.destination = array;
  Array& dense = replacement.array = array;
  int64_t bytes;
  if (__builtin_mul_overflow(element_count(array), size_of(dtype), &bytes)) throw std::bad_alloc();
  dense.data = workspace_.take<char>(bytes);
  dense.dtype = dtype;
  make_dense(dense, order);
  if (read) copy(array, dense);
  return dense;
}

bool Staging::overwrites_any_input() const {
  return std::any_of(operands_.begin(), operands_.end(), [&](const OperandRow& row) {
    return row.role == Role::input &&
           is_overwritten(operands_[row.array], row.shape == ShapeRule::full);
  });
}

// The kernels read each element of a full-size input before they write that of a full-size output.
bool Staging::is_overwritten(const Array& input, bool elementwise) const {
  for (const OperandRow* row : outputs_) {
    const Array& output = operands_[row->array];
    if (elementwise && row->shape == ShapeRule::full && same_elements(input, output)) continue;
    if (overlap(input, output)) return true;
  }
  return false;
}

void Staging::copy(const Array& from, const Array& to) {
  if (element_count(to) == 0) return;
  Array source(from.data, from.dtype, {}), target(to.data, to.dtype, {});
  int ndim = 0;
  for (int axis : memory_order(to)) {
    const int64_t length = to.shape[axis];
    const bool merges = ndim > 0 && source.strides[ndim - 1] == from.strides[axis] * length &&
                        target.strides[ndim - 1] == to.strides[axis] * length;
    if (!merges) target.shape[ndim++] = 1;
    source.shape[ndim - 1] = target.shape[ndim - 1] *= length;
    source.strides[ndim - 1] = from.strides[axis];
    target.strides[ndim - 1] = to.strides[axis];
  }
  source.ndim = target.ndim = ndim;
  workspace_.backend.copy(source, target, workspace_.context);
}

}  // namespace pynorm
