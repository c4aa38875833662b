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
    if (a.weight.ndim > 1 || a.bias.ndim > 1) {
      sets =
          (varying_axes(x, channels_, a.weight) | varying_axes(x, channels_, a.bias)) & ~channels_;
    }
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

  // Whether there is nothing to compute. An empty batch may still have `duties`: an exchange with
  // other ranks, or running statistics to report.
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
  AxisSet sets = 0;  // the samples, if a parameter varies along them

 private:
  bool is_usable(const Array& array) const { return array && is_dense(array, order_); }

  const Array& x_;
  AxisSet channels_;
  Staging& staging_;
  Order order_;
};

template <class Arrays>
void describe(ChannelProblem& problem, const Norm& norm, const Arrays& a, Stages stages,
              const ChannelLayout& layout) {
  const ChannelShape& shape = layout.shape;
  auto sharing = [&](const Array& parameter) {
    return parameter.ndim == 1 ? shape.channels / parameter.shape[0] : 1;
  };
  problem.shape = shape;
  problem.eps = norm.eps;
  problem.pipeline = pipeline_of(norm, a.x, stages | only_if(layout.sets, Stages::parameter_sets));
  problem.exchange = has_any(stages, Stages::exchange) ? norm.exchange : nullptr;
  problem.skip = layout.input(a.skip);
  problem.weight = layout.parameters().read(a.weight);
  problem.bias = layout.parameters().read(a.bias);
  problem.weight_offset = a.weight ? norm.weight_offset : 0;
  problem.channels_per_weight = sharing(a.weight);
  problem.channels_per_bias = sharing(a.bias);
}

}  // namespace

void exchange_nothing(Exchange* exchange, Staging& staging, Workspace& workspace) {
  double* counts = workspace.take<double>(1 + exchange->size());
  staging.fill(counts, 1, 0);
  exchange->all_gather(counts, counts + 1, 1, workspace.context);
}

void run_channel_norm(const Norm& norm, const Forward& a, Stages stages, Staging& staging,
                      Workspace& workspace) {
  const ChannelLayout layout(norm, a, a.y, staging);
  const bool is_frozen = has_any(stages, Stages::frozen), meets = has_any(stages, Stages::exchange);
  ChannelForward problem;
  problem.mean = staging.write_statistic(a.mean, c_order(a.mean));
  problem.rstd = staging.write_statistic(a.rstd, c_order(a.rstd));
  problem.variance = staging.write_statistic(a.variance, c_order(a.variance));
  const bool reports = is_frozen && (a.mean || a.rstd || a.variance);
  if (layout.is_trivial(reports || meets)) {
    const int64_t count = layout.shape.samples * layout.shape.groups;
    staging.fill(problem.mean, count, 0);
    staging.fill(problem.rstd, count, variance_scaling(0, norm.eps).rstd(0));
    staging.fill(problem.variance, count, 0);
    if (meets) exchange_nothing(norm.exchange, staging, workspace);
    return;
  }
  describe(problem, norm, a, stages, layout);
  auto running = [&](const Array& array) -> Vector {
    return is_frozen ? staging.parameter(array, c_order(array))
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

void run_channel_norm(const Norm& norm, const Backward& a, Stages stages, Staging& staging,
                      Workspace& workspace) {
  const ChannelLayout layout(norm, a, a.dx, staging);
  const bool meets = has_any(stages, Stages::exchange);
  if (layout.is_trivial(meets)) {
    staging.clear(a.dweight, a.accumulate_dweight);
    staging.clear(a.dbias, a.accumulate_dbias);
    if (meets) exchange_nothing(norm.exchange, staging, workspace);
    return;
  }
  if (!a.dx && !a.dweight && !a.dbias && !a.dskip && !meets) return;
  ChannelBackward problem;
  describe(problem, norm, a, stages, layout);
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
