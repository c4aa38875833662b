// Group norm without positions is a layer norm of (samples, groups, group size) with parameters per
// group. As a channel norm it would need coefficients and sums for every value.
#include <memory>

#include "canonical.h"
#include "checks.h"

namespace pynorm {
namespace {

// Shorter rows are faster side by side, which a channel norm's are.
constexpr int64_t kLeastGroupSize = 32;

template <class Arrays>
bool run_if_rows(const Norm& norm, const Arrays& given, Workspace& workspace) {
  if (norm.op != Operator::group || norm.activation != Activation::none || given.skip) return false;
  const Array& x = given.x;
  const int channel = channel_axis(norm, x);
  const int64_t groups = norm.num_groups, size = x.shape[channel] / groups;
  if (size < kLeastGroupSize || element_count(x) != x.shape[0] * x.shape[channel]) return false;
  // Rows would need a parameter of any other shape repeated, perhaps to the size of x.
  for (const Array* parameter : {&given.weight, &given.bias}) {
    if (*parameter && (parameter->ndim > 1 || parameter->shape[0] != groups * size)) return false;
  }

  const auto reshaped = std::make_unique<Arrays>(given);  // too large for a small stack
  Arrays& arrays = *reshaped;
  const Operands operands(arrays);
  for (const OperandRow& row : operands) {
    Array& array = const_cast<Array&>(operands[row.array]);
    if (!array || row.shape == ShapeRule::statistic) continue;
    const bool is_full = row.shape == ShapeRule::full;
    const int64_t stride = array.strides[is_full ? channel : 0];
    array = {array.data,
             array.dtype,
             {is_full ? x.shape[0] : 1, groups, size},
             {array.strides[0], stride * size, stride}};
  }
  Norm layer(Operator::layer);
  layer.eps = norm.eps, layer.weight_offset = norm.weight_offset, layer.dtype = norm.dtype;
  Staging staging(layer, operands, arrays.outputs_are_blank, workspace);
  run_feature_norm(layer, arrays, staging, workspace);
  staging.finish();
  return true;
}

}  // namespace

bool run_groups_as_rows(const Norm& norm, const Forward& arrays, Workspace& workspace) {
  return run_if_rows(norm, arrays, workspace);
}

bool run_groups_as_rows(const Norm& norm, const Backward& arrays, Workspace& workspace) {
  return run_if_rows(norm, arrays, workspace);
}

}  // namespace pynorm
