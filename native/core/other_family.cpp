// Calls that run better on the other family's kernels. Forward and backward must choose the same
// family, so the choice depends on shapes, and not on which gradients are wanted.
#include <memory>

#include "canonical.h"
#include "checks.h"
#include "parameter_layout.h"

namespace pynorm {
namespace {

// Group norm without positions is a layer norm of (samples, groups, group size) with parameters per
// group. As a channel norm it would need coefficients and sums for every value.
template <class Arrays>
bool run_groups_as_rows(const Norm& norm, const Arrays& given, Stages stages,
                        Workspace& workspace) {
  constexpr Stages kStages = kAffine | Stages::cast;
  constexpr int64_t kLeastGroupSize = 32;  // shorter rows are faster with one per vector lane
  if (norm.op != Operator::group || !is_within(stages, kStages)) return false;
  const Array& x = given.x;
  const int channel = channel_axis(norm, x);
  const int64_t groups = norm.num_groups, size = x.shape[channel] / groups;
  if (size < kLeastGroupSize || element_count(x) != x.shape[0] * x.shape[channel]) return false;
  for (const Array* parameter : {&given.weight, &given.bias}) {
    if (*parameter && parameter->shape[0] != groups * size) return false;
  }

  const auto arrays = std::make_unique<Arrays>(given);  // too large for a small stack
  for (const OperandRow& row : Operands(given)) {
    Array& array = member<Array>(*arrays, row.array);
    if (!array || row.shape == ShapeRule::statistic) continue;
    const bool is_full = row.shape == ShapeRule::full;
    const int64_t stride = array.strides[is_full ? channel : 0];
    array = {array.data,
             array.dtype,
             {is_full ? x.shape[0] : 1, groups, size},
             {array.strides[0], stride * size, stride}};
  }
  Norm layer = norm;
  layer.op = Operator::layer, layer.axes = {-1};
  run_whole(layer, *arrays, stages_of(layer, *arrays), workspace);
  return true;
}

// Appends one axis to `view` for all of `axes`, if `array` has all or none and they merge.
bool append_merged(const Array& array, const Order& axes, Array& view) {
  const Order own = axes.among(long_axes(array));
  const std::optional<int64_t> stride = merged_stride(array, own);
  if (!stride || (own.size != 0 && own.size != axes.size)) return false;
  view.shape[view.ndim] = element_count(array, own), view.strides[view.ndim++] = *stride;
  return true;
}

// A few long rows whose parameters vary along only some of the normalized axes are a group norm
// with one group, whose channels are those axes. As rows they would need the parameters repeated.
template <class Arrays>
bool run_rows_as_groups(const Norm& norm, const Arrays& given, Stages stages,
                        Workspace& workspace) {
  constexpr Stages kStages = kAffine | Stages::broadcast | kActivations | Stages::cast;
  if (!has_any(stages, Stages::broadcast) || !is_within(stages, kStages)) return false;
  const Array& x = given.x;
  const AxisSet reduced = reduced_axes(norm, x);
  const AxisSet varying =
      varying_axes(x, reduced, given.weight) | varying_axes(x, reduced, given.bias);
  const Order order = memory_order(x), samples = order.among(~reduced),
              channels = order.among(reduced & varying),
              positions = order.among(reduced & ~varying);
  const int64_t row_bytes = element_count(x, order.among(reduced)) * kMostBytesPerRepeat;
  if (channels.size == 0 || positions.size == 0 || row_bytes <= scratch_budget(x)) return false;
  // With the samples anywhere but outermost, x would be copied, which costs more than it saves.
  if (order.slice(0, samples.size).among(reduced).size != 0) return false;

  const auto arrays = std::make_unique<Arrays>(given);
  const Operands operands(given);
  for (const OperandRow& row : operands) {
    const Array& array = operands[row.array];
    if (!array) continue;
    const Array wide =
        with_axes_of(x, row.shape == ShapeRule::statistic ? ~reduced : reduced, array);
    Array& view = member<Array>(*arrays, row.array);
    view.ndim = 0;
    if (!append_merged(wide, samples, view) || !append_merged(wide, channels, view)) return false;
    for (int place = 0; place < positions.size && row.shape != ShapeRule::statistic; ++place) {
      append_merged(wide, positions.slice(place, place + 1), view);
    }
  }
  Norm group = norm;
  group.op = Operator::group, group.channel_axis = group.num_groups = 1;
  run_whole(group, *arrays, stages | only_if(!is_centred(norm.op), Stages::uncentred_groups),
            workspace);
  return true;
}

template <class Arrays>
bool run_if_better(const Norm& norm, const Arrays& arrays, Stages stages, Workspace& workspace) {
  return is_channel_norm(norm.op) ? run_groups_as_rows(norm, arrays, stages, workspace)
                                  : run_rows_as_groups(norm, arrays, stages, workspace);
}

}  // namespace

bool run_in_other_family(const Norm& norm, const Forward& a, Stages stages, Workspace& workspace) {
  return run_if_better(norm, a, stages, workspace);
}

bool run_in_other_family(const Norm& norm, const Backward& a, Stages stages, Workspace& workspace) {
  return run_if_better(norm, a, stages, workspace);
}

}  // namespace pynorm
