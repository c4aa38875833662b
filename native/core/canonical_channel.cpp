// Group, instance and batch norm as (samples, outer, channels, inner), in x's own memory order
// where that can be.
#include "canonical.h"
#include "checks.h"
#include "parameter_layout.h"

namespace pynorm {
namespace {

class ChannelLayout {
 public:
  template <class Arrays>
  ChannelLayout(const Norm& norm, const Arrays& a, const Array& output, Staging& staging)
      : x_(a.x), staging_(staging), order_(staging.order_for(output)) {
    const Array& x = a.x;
    const int channel = channel_axis(norm, x);
    channels_ = AxisSet{1} << channel;
    sets = set_axes(x, channels_, a.weight) | set_axes(x, channels_, a.bias);
    const bool per_sample = norm.op != Operator::batch;
    if (per_sample) order_ = order_.with_innermost(~AxisSet{1});
    shape = {per_sample ? x.shape[0] : 1, 1, x.shape[channel], 1, group_count(norm, x)};
    bool inside = shape.channels == 1;
    for (int axis : order_) {
      if (axis == channel) {
        inside = true;
      } else if (axis != 0 || !per_sample) {
        (inside ? shape.inner : shape.outer) *= x.shape[axis];
      }
    }
    if (shape.outer == 0 || shape.inner == 0) shape.outer = 0, shape.inner = 1;
  }

  // Whether there is nothing to compute. An empty batch may still have `duties`: other ranks to
  // meet, or running statistics to report.
  bool is_trivial(bool duties) const {
    return shape.samples == 0 || shape.channels == 0 || (shape.outer == 0 && !duties);
  }

  const Array& output(const Array& array, bool accumulate = false) const {
    return staging_.output(array, is_usable(array), order_, accumulate);
  }

  Vector input(const Array& array, const Array* output = nullptr) const {
    return {staging_.input(array, is_usable(array), order_, output).data, array.dtype};
  }

  ParameterLayout parameters() const {
    return {x_, channels_, order_.among(sets), order_.among(channels_), staging_};
  }

  ChannelShape shape;
  AxisSet sets;  // the samples, if a parameter varies along them

 private:
  bool is_usable(const Array& array) const { return array && is_dense(array, order_); }

  const Array& x_;
  AxisSet channels_;
  Staging& staging_;
  Order order_;
};

bool is_frozen(const Norm& norm) { return norm.op == Operator::batch && !norm.training; }

Exchange* exchange_of(const Norm& norm) {
  return norm.op == Operator::batch && norm.training ? norm.exchange : nullptr;
}

// A rank with no channels has only a count to send, but the others must learn that it has none.
void exchange_nothing(const Norm& norm, Staging& staging, Workspace& workspace) {
  Exchange* exchange = exchange_of(norm);
  if (!exchange) return;
  double* counts = workspace.take<double>(1 + exchange->size());
  staging.fill(counts, 1, 0);
  exchange->all_gather(counts, counts + 1, 1, workspace.context);
}

template <class Arrays>
void describe(ChannelProblem& problem, const Norm& norm, const Arrays& a,
              const ChannelLayout& layout) {
  const ChannelShape& shape = layout.shape;
  auto sharing = [&](const Array& parameter) {
    return parameter.ndim == 1 ? shape.channels / parameter.shape[0] : 1;
  };
  problem.shape = shape;
  problem.eps = norm.eps;
  problem.activation = norm.activation;
  problem.frozen = is_frozen(norm);
  problem.exchange = exchange_of(norm);
  problem.skip = layout.input(a.skip);
  problem.weight = layout.parameters().read(a.weight);
  problem.bias = layout.parameters().read(a.bias);
  problem.weight_offset = a.weight && has_weight_offset(norm.op) ? norm.weight_offset : 0;
  problem.parameters_per_sample = layout.sets != 0;
  problem.channels_per_weight = sharing(a.weight);
  problem.channels_per_bias = sharing(a.bias);
}

}  // namespace

void run_channel_norm(const Norm& norm, const Forward& a, Staging& staging, Workspace& workspace) {
  const ChannelLayout layout(norm, a, a.y, staging);
  ChannelForward problem;
  problem.mean = staging.write_statistic(a.mean, c_order(a.mean));
  problem.rstd = staging.write_statistic(a.rstd, c_order(a.rstd));
  problem.variance = staging.write_statistic(a.variance, c_order(a.variance));
  const bool reports = is_frozen(norm) && (a.mean || a.rstd || a.variance);
  if (layout.is_trivial(reports || exchange_of(norm))) {
    const int64_t count = layout.shape.samples * layout.shape.groups;
    staging.fill(problem.mean, count, 0);
    staging.fill(problem.rstd, count, variance_scaling(0, norm.eps).rstd(0));
    staging.fill(problem.variance, count, 0);
    return exchange_nothing(norm, staging, workspace);
  }
  describe(problem, norm, a, layout);
  auto running = [&](const Array& array) -> Vector {
    return problem.frozen ? staging.parameter(array, c_order(array))
                          : staging.gradient(array, c_order(array), true);
  };
  problem.running_mean = running(a.running_mean);
  problem.running_var = running(a.running_var);
  problem.momentum = norm.momentum;
  problem.unbiased = norm.unbiased;
  const Array& y = layout.output(a.y);
  problem.y = {y.data, y.dtype};
  problem.x = layout.input(a.x, &y);
  workspace.backend.run(problem, workspace);
}

void run_channel_norm(const Norm& norm, const Backward& a, Staging& staging, Workspace& workspace) {
  const ChannelLayout layout(norm, a, a.dx, staging);
  if (layout.is_trivial(exchange_of(norm))) {
    staging.clear(a.dweight, a.accumulate_dweight);
    staging.clear(a.dbias, a.accumulate_dbias);
    return exchange_nothing(norm, staging, workspace);
  }
  if (!a.dx && !a.dweight && !a.dbias && !a.dskip && !exchange_of(norm)) return;
  ChannelBackward problem;
  describe(problem, norm, a, layout);
  problem.y_dtype = norm.dtype.value_or(a.x.dtype);
  problem.dweight = layout.parameters().gradient(a.dweight, a.accumulate_dweight);
  problem.dbias = layout.parameters().gradient(a.dbias, a.accumulate_dbias);
  problem.accumulate_dskip = a.dskip && a.accumulate_dskip;
  problem.dskip = {layout.output(a.dskip, a.accumulate_dskip).data, a.dskip.dtype};
  problem.mean = staging.read_statistic(a.mean, c_order(a.mean));
  problem.rstd = staging.read_statistic(a.rstd, c_order(a.rstd));
  problem.accumulate_dx = a.dx && a.accumulate_dx;
  const Array& dx = layout.output(a.dx, a.accumulate_dx);
  problem.dx = {dx ? dx.data : nullptr, a.x.dtype};
  problem.x = layout.input(a.x);
  problem.dy = layout.input(a.dy, a.accumulate_dx ? nullptr : &dx);
  workspace.backend.run(problem, workspace);
}

}  // namespace pynorm
