// Describes any operator as a Walk for the general kernels, in x's own memory order if possible.
#include <memory>

#include "canonical.h"
#include "general_problem.h"
#include "parameter_layout.h"
#include "shapes.h"

namespace pynorm {
namespace {

// The arrays of a call, each with a stride for every axis of x.
class GeneralLayout {
 public:
  template <class Arrays>
  GeneralLayout(const Norm& norm, const Arrays& a, Staging& staging)
      : per_channel(is_channel_norm(norm.op)),
        kept(per_channel ? free_parameter_axes(norm, a.x) : ~reduced_axes(norm, a.x)),
        x_(a.x),
        staging_(staging),
        own_(plain_parameter_axes(norm, x_)),
        order_(memory_order(x_)) {
    if (per_channel && contains(kept, 0)) order_ = order_.with_innermost(~AxisSet{1});
    if (a.segments) {
      segment_count_ = a.segments.shape[0] - 1;
      order_ = {};
      order_.push(0), order_.push(1);
    }
    if (!per_channel) return;
    const int64_t samples = a.segments ? segment_count_ : contains(kept, 0) ? x_.shape[0] : 1;
    const int64_t groups = group_count(norm, x_), channels = x_.shape[channel_axis(norm, x_)];
    cells_ = {nullptr, DType::float64, {samples, groups, groups ? channels / groups : 0}};
  }

  int64_t group() const { return per_channel ? cells_.shape[2] : 1; }
  bool has_cells() const {
    return (per_channel ? element_count(cells_) : element_count(x_, c_order(x_).among(kept))) > 0;
  }
  int64_t statistics_without_cells() const {
    return per_channel ? cells_.shape[0] * cells_.shape[1] : 0;
  }
  Order order_of(const Array& statistic) const {
    return per_channel ? c_order(statistic) : order_.restricted_to(kept);
  }

  Vector input(Slot slot, const Array& array) {
    return place(slot, staging_.input(array, is_usable(array), order_));
  }
  Vector output(Slot slot, const Array& array, bool accumulate = false) {
    return place(slot, staging_.output(array, is_usable(array), order_, accumulate));
  }

  const uint8_t* mask(const Array& where) {
    if (!where) return nullptr;
    Array view = without_repeats(with_axes_of(x_, 0, where));
    view.dtype = DType::int8;  // back ends can copy int8, but not boolean
    const Order order = order_.among(long_axes(view));
    const bool usable = order_.size == 0 || view.shape[innermost()] == 1 || is_usable(view);
    return static_cast<uint8_t*>(
        place(Slot::where, staging_.whole_input(view, usable, order)).data);
  }

  // Stages a parameter in float64. In a channel norm it has a value for each cell, of one sample or
  // of all samples.
  const double* parameter(Slot slot, const Array& array) {
    if (!array) return nullptr;
    Array view = without_repeats(with_axes_of(x_, own_, array));
    const void* data;
    if (per_channel) {
      Array values = by_cell(view);
      for (int axis : {1, 2}) values.shape[axis] = cells_.shape[axis];
      data = staging_.read_as(DType::float64, values, c_order(values));
      view.shape[__builtin_ctzll(own_)] = values.shape[1] * values.shape[2];
      if (slot == Slot::weight) weight_period = element_count(values);
      make_dense(view, c_order(view));
    } else {
      const Order order = order_.among(long_axes(view));
      data = staging_.read_as(DType::float64, view, order);
      make_dense(view, order);
    }
    place(slot, view);
    return static_cast<const double*>(data);
  }

  // Returns where the kernels write each cell's share of a channel norm's dweight or dbias.
  double* cell_shares(const Array& gradient, bool accumulate) {
    if (!gradient) return nullptr;
    const ParameterLayout layout(cells_, 0, {}, c_order(cells_), staging_);
    const Array view = by_cell(with_axes_of(x_, own_, gradient));
    return in_float64(layout.gradient(view, accumulate), element_count(cells_));
  }

  // A feature norm's dweight or dbias is a separate reduction, with one cell per gradient value.
  AxisSet axes_of(const Array& gradient) const { return varying_axes(x_, own_, gradient); }
  double* sums_for(const Array& gradient, bool accumulate) {
    if (!gradient) return nullptr;
    const Array view = with_axes_of(x_, own_, gradient);
    return in_float64(staging_.gradient(view, order_.among(long_axes(view)), accumulate),
                      element_count(view));
  }

  // Call this after all arrays have been staged. Cells run along `cell_axes`.
  const Walk* walk(AxisSet cell_axes) {
    int64_t cells = 1;
    for (int i = order_.size - 1; i >= 0; --i) {
      const int axis = order_.axes[i];
      if (contains(kept, axis)) steps_[axis][Slot::cell] = cells, cells *= x_.shape[axis];
    }
    walk_ = {};
    segment_count_ >= 0 ? walk_segments() : walk_axes(cell_axes);
    return &walk_;
  }

  const bool per_channel;
  const AxisSet kept;  // the axes that are not reduced within a cell
  int64_t weight_period = 0;

 private:
  int innermost() const { return order_.axes[order_.size - 1]; }
  bool is_usable(const Array& array) const {
    return !array || order_.size == 0 || array.shape[innermost()] == 1 ||
           array.strides[innermost()] == 1;
  }

  // Shrinks axes of stride 0 to length 1, so that copying a broadcast array does not expand it.
  static Array without_repeats(Array view) {
    for (int axis = 0; axis < view.ndim; ++axis) {
      if (view.strides[axis] == 0) view.shape[axis] = std::min<int64_t>(view.shape[axis], 1);
    }
    return view;
  }

  Vector place(Slot slot, const Array& array) {
    for (int axis = 0; axis < array.ndim; ++axis) {
      steps_[axis][slot] = array.shape[axis] == 1 ? 0 : array.strides[axis];
    }
    return {array ? array.data : nullptr, array.dtype};
  }

  // A channel norm's parameter as (samples, groups, channels of a group), with 1 where it is
  // shared.
  Array by_cell(const Array& view) const {
    const int channel = __builtin_ctzll(own_);
    const int64_t values = view.shape[channel], stride = values == 1 ? 0 : view.strides[channel];
    const int64_t groups = values == 1 ? 1 : cells_.shape[1], size = values / groups;
    return {view.data,
            view.dtype,
            {view.shape[0], groups, size},
            {view.strides[0], stride * size, size == 1 ? 0 : stride}};
  }

  double* in_float64(ParameterGradient to, int64_t count) {
    if (to.dtype != DType::float64 || to.accumulate) to = staging_.summed_into(to, 1, 1, count);
    return static_cast<double*>(to.data);
  }

  void walk_segments() {
    Offsets per_segment{}, per_row = steps_[0];
    per_segment[Slot::cell] = std::exchange(per_row[Slot::cell], 0);
    push(walk_.sets, {segment_count_, per_segment});
    push(walk_.rows, {x_.shape[0], per_row});
    walk_.columns = {x_.shape[1], steps_[1]}, walk_.across = true;
  }

  void walk_axes(AxisSet cell_axes) {
    bool is_open = false;  // whether walk_.columns holds the axes visited last
    walk_.columns = {1, {}};
    const bool is_empty = element_count(x_) == 0;
    for (int axis : is_empty ? order_.among(cell_axes) : order_) {
      const Dimension next{x_.shape[axis], steps_[axis]};
      const bool is_kept = contains(cell_axes, axis);
      if (is_open && is_kept == walk_.across && merges(walk_.columns, next)) {
        walk_.columns = {walk_.columns.length * next.length, next.steps};
        continue;
      }
      if (is_open) push(walk_.across ? walk_.sets : walk_.rows, walk_.columns);
      walk_.columns = next, walk_.across = is_kept, is_open = true;
    }
    if (walk_.sets.size == 0) push(walk_.sets, {1, {}});
    if (walk_.rows.size == 0) push(walk_.rows, {is_empty ? 0 : 1, {}});
  }

  static bool merges(const Dimension& outer, const Dimension& inner) {
    for (int slot = 0; slot < kSlotCount; ++slot) {
      if (outer.steps.of[slot] != inner.steps.of[slot] * inner.length) return false;
    }
    return true;
  }

  static void push(Dimensions& list, const Dimension& next) {
    if (list.size == Dimensions::kMost) {
      refuse("with where, stats or moments, x may have ", Dimensions::kMost,
             " reduced axes that do not merge, and as many others");
    }
    list.at[list.size++] = next;
  }

  const Array& x_;
  Staging& staging_;
  AxisSet own_;  // the axes of a plain parameter
  Order order_;
  int64_t segment_count_ = -1;
  Array cells_;  // of a channel norm: (samples, groups, channels of a group)
  Offsets steps_[Array::max_dims] = {};
  Walk walk_;
};

template <class Arrays>
void describe(GeneralProblem& problem, const Norm& norm, const Arrays& a, Stages stages,
              GeneralLayout& layout) {
  const bool is_given = has_any(stages, Stages::given_statistics);
  problem.pipeline = pipeline_of(norm, a.x, stages | only_if(is_given, Stages::frozen));
  problem.group = layout.group();
  problem.scaling = {is_centred(norm.op), has_any(stages, Stages::clamp), 1, norm.eps};
  problem.averages = norm.op != Operator::l2;
  problem.exchange = has_any(stages, Stages::exchange) ? norm.exchange : nullptr;
  if (a.segments) problem.segments = {a.segments.data, a.segments.dtype, a.segments.strides[0]};
  problem.where = layout.mask(a.where);
  problem.x = layout.input(Slot::x, a.x);
  problem.skip = layout.input(Slot::skip, a.skip);
  problem.weight = layout.parameter(Slot::weight, a.weight);
  problem.bias = layout.parameter(Slot::bias, a.bias);
  problem.weight_offset = a.weight ? norm.weight_offset : 0;
}

void solve(const Norm& norm, const Forward& a, Stages stages, GeneralLayout& layout,
           Staging& staging, Workspace& workspace) {
  auto read = [&](const Array& array) {
    return staging.read_statistic(array, layout.order_of(array));
  };
  auto write = [&](const Array& array, bool updates = false) {
    return staging.write_statistic(array, layout.order_of(array), updates);
  };
  GeneralForward problem{};
  problem.count = write(a.count), problem.variance = write(a.variance);
  problem.mean = write(a.mean), problem.rstd = write(a.rstd);
  if (!layout.has_cells()) {  // groups of no channels still have statistics
    const int64_t count = layout.statistics_without_cells();
    for (double* zero : {problem.count, problem.variance, problem.mean})
      staging.fill(zero, count, 0);
    return staging.fill(problem.rstd, count, variance_scaling(0, norm.eps).rstd(0));
  }
  describe(problem, norm, a, stages, layout);
  if (a.given_rstd) {
    problem.given_mean = read(a.given_mean), problem.given_rstd = read(a.given_rstd);
  } else if (problem.has(Stages::frozen)) {
    problem.given_mean = read(a.running_mean), problem.given_variance = read(a.running_var);
  } else {
    problem.running_mean = write(a.running_mean, true);
    problem.running_var = write(a.running_var, true);
  }
  problem.momentum = norm.momentum, problem.unbiased = norm.unbiased;
  problem.y = layout.output(Slot::out, a.y);
  problem.walk = layout.walk(layout.kept);
  workspace.backend.run(problem, workspace);
}

// This must run before dx is written, because dx may overwrite dy.
void sum_feature_gradients(GeneralBackward problem, const Backward& a, GeneralLayout& layout,
                           Workspace& workspace) {
  problem.pipeline.stages = problem.pipeline.stages | Stages::frozen;
  auto sum = [&](const Array& gradient, double* dbias, double* dweight) {
    if (!gradient) return;
    problem.walk = layout.walk(layout.axes_of(gradient));
    problem.cell_dz = dbias, problem.cell_dz_standard = dweight;
    const Workspace::Scope scope(workspace);
    workspace.backend.run(problem, workspace);
  };
  double* dweight = layout.sums_for(a.dweight, a.accumulate_dweight);
  double* dbias = layout.sums_for(a.dbias, a.accumulate_dbias);
  if (dweight && layout.axes_of(a.dweight) == layout.axes_of(a.dbias)) {
    return sum(a.dweight, dbias, dweight);
  }
  sum(a.dweight, nullptr, dweight), sum(a.dbias, dbias, nullptr);
}

void solve(const Norm& norm, const Backward& a, Stages stages, GeneralLayout& layout,
           Staging& staging, Workspace& workspace) {
  if (!layout.has_cells() || (!layout.per_channel && element_count(a.x) == 0)) {
    staging.clear(a.dweight, a.accumulate_dweight);
    staging.clear(a.dbias, a.accumulate_dbias);
    return;
  }
  GeneralBackward problem{};
  describe(problem, norm, a, stages, layout);
  problem.dy = layout.input(Slot::dy, a.dy);
  problem.mean = staging.read_statistic(a.mean, layout.order_of(a.mean));
  problem.rstd = staging.read_statistic(a.rstd, layout.order_of(a.rstd));
  const Vector dx = layout.output(Slot::out, a.dx, a.accumulate_dx);
  problem.dskip = layout.output(Slot::dskip, a.dskip, a.accumulate_dskip);
  problem.accumulate_dx = dx.data && a.accumulate_dx;
  problem.accumulate_dskip = a.accumulate_dskip;
  if (layout.per_channel) {
    problem.weight_period = std::max<int64_t>(layout.weight_period, 1);
    problem.cell_dz_standard = layout.cell_shares(a.dweight, a.accumulate_dweight);
    problem.cell_dz = layout.cell_shares(a.dbias, a.accumulate_dbias);
  } else {
    layout.walk(layout.kept);  // this may throw, so it runs before anything is written
    sum_feature_gradients(problem, a, layout, workspace);
    if (!a.dx) return;
  }
  problem.dx = dx;
  problem.walk = layout.walk(layout.kept);
  workspace.backend.run(problem, workspace);
}

template <class Arrays>
void run(const Norm& norm, const Arrays& arrays, Stages stages, Workspace& workspace) {
  Staging staging(norm, Operands(arrays), arrays.outputs_are_blank, workspace);
  // Too large for a small stack.
  const auto layout = std::make_unique<GeneralLayout>(norm, arrays, staging);
  solve(norm, arrays, stages, *layout, staging, workspace);
  if (has_any(stages, Stages::exchange) && !layout->has_cells()) {
    exchange_nothing(norm.exchange, staging, workspace);
  }
  staging.finish();
}

}  // namespace

void run_general(const Norm& norm, const Forward& arrays, Stages stages, Workspace& workspace) {
  run(norm, arrays, stages, workspace);
}

void run_general(const Norm& norm, const Backward& arrays, Stages stages, Workspace& workspace) {
  run(norm, arrays, stages, workspace);
}

}  // namespace pynorm
