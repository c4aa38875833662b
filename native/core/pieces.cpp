// A feature norm's kernels take a set of parameters for each outer index. Parameters of other
// shapes must be repeated for them, or x must be copied. Where that would take much memory, the
// call is cut along an axis that is not normalized, into pieces that need little or none.
#include <algorithm>
#include <memory>

#include "canonical.h"
#include "checks.h"

namespace pynorm {
namespace {

// A slice with fewer values is not worth the overhead of a call, unless there are few slices.
constexpr int64_t kLeastSliceValues = 1 << 15, kFewSlices = 32;

// Pieces of `length` along an axis of x.
struct Cut {
  int axis;
  int64_t length;
};

// The axis of an operand that runs along x's `axis`, or -1.
int axis_along(const Norm& norm, const Operands& operands, const OperandRow& row, int axis) {
  const Array& array = operands[row.array];
  if (!array) return -1;
  const std::vector<int> axes = axes_in_x(norm, row, operands.x().ndim, array.ndim);
  const int place = static_cast<int>(std::find(axes.begin(), axes.end(), axis) - axes.begin());
  return place < array.ndim && array.shape[place] > 1 ? place : -1;
}

// Whether every piece adds to this result, which is then summed in float64.
bool is_shared(const Norm& norm, const Operands& operands, const OperandRow& row, int axis) {
  return row.role == Role::result && operands[row.array] &&
         axis_along(norm, operands, row, axis) < 0;
}

int64_t bytes_of_shared_sums(const Norm& norm, const Operands& operands, int axis) {
  int64_t count = 0;
  for (const OperandRow& row : operands) {
    if (is_shared(norm, operands, row, axis)) count += element_count(operands[row.array]);
  }
  return count * sizeof(double);
}

template <class Arrays>
std::unique_ptr<Arrays> piece_of(const Norm& norm, const Arrays& whole, Cut cut, int64_t begin) {
  auto piece = std::make_unique<Arrays>(whole);  // too large for a small stack
  const Operands operands(whole);
  for (const OperandRow& row : operands) {
    const int axis = axis_along(norm, operands, row, cut.axis);
    if (axis < 0) continue;
    Array& array = member<Array>(*piece, row.array);
    array.data =
        static_cast<char*>(array.data) + begin * array.strides[axis] * size_of(array.dtype);
    array.shape[axis] = std::min(cut.length, array.shape[axis] - begin);
  }
  return piece;
}

// Prefers the axis that gives the fewest slices of length 1 that fit the budget. Otherwise chooses
// longer pieces that fit it, along the outermost axis whose shared sums are small.
template <class Arrays>
std::optional<Cut> choose_cut(const Norm& norm, const Arrays& arrays, int64_t budget,
                              Workspace& workspace) {
  const int64_t needed = bytes_for_parameters(norm, arrays, workspace);
  if (needed <= budget) return std::nullopt;
  const Array& x = arrays.x;
  int64_t most_slices = std::max(kFewSlices, element_count(x) / kLeastSliceValues);
  int64_t least_sums = INT64_MAX;
  std::optional<Cut> slices, pieces;
  for (int axis : memory_order(x).among(~reduced_axes(norm, x))) {
    const int64_t sums = bytes_of_shared_sums(norm, Operands(arrays), axis);
    if (x.shape[axis] <= most_slices &&
        sums + bytes_for_parameters(norm, *piece_of(norm, arrays, {axis, 1}, 0), workspace) <=
            budget) {
      slices = {axis, 1}, most_slices = x.shape[axis] - 1;
    }
    if (std::max(sums, budget / 4) < least_sums) {
      pieces = {axis, std::max<int64_t>(x.shape[axis] / ceil_div(needed, budget), 1)};
      least_sums = std::max(sums, budget / 4);
    }
  }
  return slices ? slices : pieces;
}

template <class Arrays>
void run_within(int64_t budget, const Norm& norm, const Arrays& given, Stages stages,
                Workspace& workspace) {
  const std::optional<Cut> cut = choose_cut(norm, given, budget, workspace);
  if (!cut) return run_whole(norm, given, stages, workspace);

  const auto whole = std::make_unique<Arrays>(given);
  const Operands operands(given);
  Staging staging(norm, operands, false, workspace);
  std::vector<Member> accumulating;
  for (const OperandRow& row : operands) {
    if (!is_shared(norm, operands, row, cut->axis)) continue;
    Array& sums = member<Array>(*whole, row.array);
    const Order order = memory_order(sums);
    const bool accumulates = std::exchange(member<bool>(*whole, row.accumulate), false);
    const ParameterGradient total = staging.gradient(operands[row.array], order, accumulates);
    sums.data = staging.summed_into(total, 1, 1, element_count(sums)).data;
    sums.dtype = DType::float64;
    make_dense(sums, order);
    accumulating.push_back(row.accumulate);
  }
  for (int64_t begin = 0; begin < given.x.shape[cut->axis]; begin += cut->length) {
    const Workspace::Scope scope(workspace);
    run_within(budget, norm, *piece_of(norm, *whole, *cut, begin), stages, workspace);
    for (Member flag : accumulating) member<bool>(*whole, flag) = true;
  }
  staging.finish();
}

template <class Arrays>
bool run_if_cut(const Norm& norm, const Arrays& arrays, Stages stages, Workspace& workspace) {
  if (is_channel_norm(norm.op) || !has_any(stages, Stages::broadcast)) return false;
  const Array& x = arrays.x;
  // Cutting never shortens a row, so the budget must allow for whole rows.
  const int64_t row = element_count(x, c_order(x).among(reduced_axes(norm, x)));
  const int64_t budget = std::max(scratch_budget(x), 2 * row * kMostBytesPerRepeat);
  if (bytes_for_parameters(norm, arrays, workspace) <= budget) return false;
  // A piece must not write what a later one reads.
  if (Staging(norm, Operands(arrays), false, workspace).overwrites_any_input()) return false;
  run_within(budget, norm, arrays, stages, workspace);
  return true;
}

}  // namespace

bool run_in_pieces(const Norm& norm, const Forward& arrays, Stages stages, Workspace& workspace) {
  return run_if_cut(norm, arrays, stages, workspace);
}

bool run_in_pieces(const Norm& norm, const Backward& arrays, Stages stages, Workspace& workspace) {
  return run_if_cut(norm, arrays, stages, workspace);
}

}  // namespace pynorm
