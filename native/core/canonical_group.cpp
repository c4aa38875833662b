// Group norm without positions is a layer norm of (samples, groups, group size) with parameters per
// group. As a channel norm it would need coefficients and sums for every value.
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

  Arrays arrays = given;
  const Operands operands(arrays);
  for (const OperandRow& row : operands) {
    Array& array = const_cast<Array&>(operands[row.array]);
    if (!array || row.shape == ShapeRule::statistic) continue;
    // A parameter may lack leading axes, or be a vector of one value per channel or group.
    const int own = array.ndim == 1 ? 0 : channel - (x.ndim - array.ndim);
    const int64_t count = own < 0 ? 1 : array.shape[own], stride = own < 0 ? 0 : array.strides[own];
    const int64_t samples = array.ndim == x.ndim ? array.shape[0] : 1;
    const int64_t width = count == groups * size ? size : 1;
    array = {array.data,
             array.dtype,
             {samples, count / width, width},
             {array.strides[0], stride * width, stride}};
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
