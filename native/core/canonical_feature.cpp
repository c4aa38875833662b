// Layer, RMS and L2 norm as (outer, inner, reduced), in x's own memory order where that can be.
#include <algorithm>

#include "canonical.h"
#include "checks.h"
#include "parameter_layout.h"
#include "stages.h"

namespace pynorm {
namespace {

class FeatureLayout {
 public:
  template <class Arrays>
  FeatureLayout(const Norm& norm, const Arrays& a, const Array& output, Staging& staging)
      : x_(a.x), axes_(reduced_axes(norm, x_)), staging_(staging) {
    AxisSet sets = 0;
    if (std::max(a.weight.ndim, a.bias.ndim) > static_cast<int>(norm.axes.size())) {
      const AxisSet varying = varying_axes(x_, axes_, a.weight) | varying_axes(x_, axes_, a.bias);
      per_statistic_ = !a.gate && !(varying & axes_) && (long_axes(x_) & axes_);
      if (!per_statistic_) sets = varying & ~axes_;
    }
    const Order order = staging.order_for(output);
    auto skip = [&](int place, bool reduced) {
      while (place < order.size && contains(axes_, order.axes[place]) == reduced) ++place;
      return place;
    };
    const int first = skip(0, false), last = skip(first, true);
    outer_ = order.slice(0, first);
    inner_ = order.slice(last, order.size);
    reduced_ = order.among(axes_);
    // The column kernels need adjacent reduced axes, one set of parameters for all columns of an
    // outer index, and a y that is not quantized.
    const bool rows = inner_.size == 0 || inner_.among(axes_ | sets).size > 0 || is_quantized(norm);
    if (rows) split_rows(order.among(~axes_), sets);
    order_ = rows ? outer_.followed_by(inner_).followed_by(reduced_) : order;
    shape = {element_count(x_, outer_), element_count(x_, inner_), element_count(x_, reduced_),
             rows};
    statistics = order_.restricted_to(~axes_);
    has_sets_ = sets != 0;
  }

  int64_t statistic_count() const { return shape.outer * shape.inner; }
  bool empty() const { return statistic_count() == 0 || shape.reduced == 0; }

  const Array& output(const Array& array, bool accumulate = false) const {
    return staging_.output(array, is_usable(array), order_, accumulate);
  }

  FeatureOperand input(const Array& array, const Array* output = nullptr) const {
    return operand(staging_.input(array, is_usable(array), order_, output));
  }

  FeatureOperand operand(const Array& array) const {
    if (!array) return {};
    return {array.data, array.dtype, *merged_stride(array, outer_), *merged_stride(array, inner_),
            *merged_stride(array, reduced_)};
  }

  ParameterLayout parameters() const {
    if (per_statistic_) return {x_, axes_, {}, outer_.followed_by(inner_), staging_};
    return {x_, axes_, has_sets_ ? outer_ : Order{}, reduced_, staging_};
  }

  Stages stages() const {
    return only_if(has_sets_, Stages::parameter_sets) |
           only_if(per_statistic_, Stages::parameters_per_statistic);
  }

  template <class Arrays>
  int64_t scratch_bytes(const Arrays& a, bool with_dweight, bool with_dbias) const {
    if (empty()) return 0;
    int64_t bytes = parameters().scratch_bytes(a.weight, with_dweight) +
                    parameters().scratch_bytes(a.bias, with_dbias);
    if (!has_sets_ || is_usable(x_)) return bytes;
    const Operands operands(a);
    for (const OperandRow& row : operands) {
      const Array& array = operands[row.array];
      if (row.shape != ShapeRule::full || !array || is_usable(array)) continue;
      bytes += element_count(array) * size_of(array.dtype);
    }
    return bytes;
  }

  float* scales(const Array& array) const {
    if (!array) return nullptr;
    const Order order = array.shape[array.ndim - 1] == 1 ? order_.among(~axes_) : order_;
    return static_cast<float*>(staging_.output(array, is_dense(array, order), order).data);
  }

  FeatureShape shape;
  Order statistics;

 private:
  // Splits the axes that are not reduced into outer and inner ones. The outer axes are as few as
  // the rows' strides allow, or are those along which the parameters vary. If the latter would need
  // a copy of x, the axes outside those become outer too, and the parameter sets are repeated.
  void split_rows(const Order& axes, AxisSet sets) {
    auto merge = [&](const Order& outer, const Order& inner) {
      return merged_stride(x_, outer) && merged_stride(x_, inner);
    };
    int count = 0;
    while (!merged_stride(x_, axes.slice(count, axes.size)) ||
           (sets && axes.slice(count, axes.size).among(sets).size > 0)) {
      ++count;
    }
    outer_ = axes.slice(0, count), inner_ = axes.slice(count, axes.size);
    if (!sets) return;
    const Order varying = axes.among(sets), others = axes.among(~sets);
    if (merge(varying, others) || inner_.size == 0 || !merge(outer_, inner_)) {
      outer_ = varying, inner_ = others;
    }
  }

  bool is_usable(const Array& array) const {
    return array && is_dense(array, shape.rows ? reduced_ : inner_) &&
           merged_stride(array, shape.rows ? inner_ : reduced_) && merged_stride(array, outer_);
  }

  const Array& x_;
  AxisSet axes_;
  Staging& staging_;
  Order order_, outer_, inner_, reduced_;
  bool has_sets_, per_statistic_ = false;
};

template <class Arrays>
void describe(FeatureProblem& problem, const Norm& norm, const Arrays& a, Stages stages,
              const FeatureLayout& layout) {
  problem.pipeline = pipeline_of(norm, a.x, stages | layout.stages());
  problem.shape = layout.shape;
  problem.scaling = variance_scaling(static_cast<double>(layout.shape.reduced), norm.eps);
  problem.scaling.centred = is_centred(norm.op);
  if (norm.op == Operator::l2) {
    problem.scaling.factor = 1;
    problem.scaling.clamped = norm.eps_mode == EpsMode::max;
  }
  if (layout.empty()) return;
  problem.weight = layout.parameters().read(a.weight);
  problem.weight_offset = a.weight ? norm.weight_offset : 0;
  problem.gate = layout.input(a.gate);
}

}  // namespace

void run_feature_norm(const Norm& norm, const Forward& a, Stages stages, Staging& staging,
                      Workspace& workspace) {
  const FeatureLayout layout(norm, a, a.y, staging);
  FeatureForward problem;
  describe(problem, norm, a, stages, layout);
  problem.quantization = {
      norm.block.value_or(layout.shape.reduced), layout.scales(a.scale),
      static_cast<const float*>(staging.read_as(DType::float32, a.fixed_scale, {}))};
  problem.mean = staging.write_statistic(a.mean, layout.statistics);
  problem.rstd = staging.write_statistic(a.rstd, layout.statistics);
  if (layout.empty()) {
    staging.fill(problem.mean, layout.statistic_count(), 0);
    staging.fill(problem.rstd, layout.statistic_count(), problem.scaling.rstd(0));
    staging.fill({problem.quantization.scale}, element_count(a.scale),
                 quantized_scale(0, a.y.dtype));
    return;
  }
  problem.bias = layout.parameters().read(a.bias);
  const Array &y = layout.output(a.y), &total = layout.output(a.total);
  problem.y = layout.operand(y);
  problem.total = layout.operand(total);
  problem.x = layout.input(a.x, &y);
  problem.residual = layout.input(a.residual, &total);
  workspace.backend.run(problem, workspace);
}

void run_feature_norm(const Norm& norm, const Backward& a, Stages stages, Staging& staging,
                      Workspace& workspace) {
  if (!a.dx && !a.dweight && !a.dbias && !a.dgate) return;
  const FeatureLayout layout(norm, a, a.dx, staging);
  if (layout.empty()) {
    staging.clear(a.dweight, a.accumulate_dweight);
    staging.clear(a.dbias, a.accumulate_dbias);
    return;
  }
  FeatureBackward problem;
  describe(problem, norm, a, stages, layout);
  problem.dweight = layout.parameters().gradient(a.dweight, a.accumulate_dweight);
  problem.dbias = layout.parameters().gradient(a.dbias, a.accumulate_dbias);
  problem.mean = staging.read_statistic(a.mean, layout.statistics);
  problem.rstd = staging.read_statistic(a.rstd, layout.statistics);
  problem.accumulate_dx = a.dx && a.accumulate_dx;
  const Array& dx = layout.output(a.dx, a.accumulate_dx);
  problem.dx = layout.operand(dx);
  problem.dx_copy = layout.operand(layout.output(a.dx_copy));
  problem.accumulate_dgate = a.dgate && a.accumulate_dgate;
  problem.dgate = layout.operand(layout.output(a.dgate, a.accumulate_dgate));
  problem.x = layout.input(a.x);
  if (has_any(stages, kActivations)) problem.bias = layout.parameters().read(a.bias);
  problem.dtotal = layout.input(a.dtotal);
  problem.dy = layout.input(a.dy, a.accumulate_dx ? nullptr : &dx);
  workspace.backend.run(problem, workspace);
}

int64_t bytes_for_parameters(const Norm& norm, const Forward& a, Workspace& workspace) {
  Staging staging(norm, Operands(a), a.outputs_are_blank, workspace);
  return FeatureLayout(norm, a, a.y, staging).scratch_bytes(a, false, false);
}

int64_t bytes_for_parameters(const Norm& norm, const Backward& a, Workspace& workspace) {
  Staging staging(norm, Operands(a), a.outputs_are_blank, workspace);
  return FeatureLayout(norm, a, a.dx, staging).scratch_bytes(a, bool(a.dweight), bool(a.dbias));
}

}  // namespace pynorm
