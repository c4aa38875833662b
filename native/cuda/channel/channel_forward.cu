// Group, instance and batch norm, forward: reduce to moments, merge them, apply.
#include "channel_kernels.cuh"
#include "cuda/runtime/operators.h"

namespace pynorm::cuda {

template <class Kernels>
static void run_steps(const Kernels& kernels, const ChannelForward& problem, const Queue& queue,
                      Workspace& workspace) {
  using Real = typename Kernels::Real;
  const ChannelShape& shape = problem.shape;
  const int64_t count = shape.values_per_group();
  StatisticsPlan<Real> statistics(
      {problem.scaling(count), problem.mean, problem.rstd, problem.running_mean,
       problem.running_var, problem.momentum, problem.unbiased, problem.variance},
      count);
  if (kernels.holds_a_group()) return kernels.launch(problem, statistics);

  const ChannelShape partials = kernels.moments_shape();
  Ranks ranks{problem.exchange};
  std::tie(statistics.partials, statistics.normalizers, ranks.messages) =
      take_arrays<Moments, Normalizer<Real>, double>(
          workspace, problem.has(Stages::frozen) ? 0 : entries(partials),
          shape.samples * shape.groups, Ranks::message_values(problem));
  if (problem.has(Stages::frozen)) {
    freeze_statistics(statistics, shape.channels, queue);
  } else {
    statistics.step = Step::reduce;
    kernels.launch(problem, statistics);
    merge_moments(statistics, partials, count, queue, ranks);
  }
  statistics.step = Step::apply;
  kernels.launch(problem, statistics);
}

void run(const ChannelForward& problem, const Queue& queue, Workspace& workspace) {
  with_channel_kernels(problem, {problem.x, problem.skip, problem.y}, queue,
                       [&](const auto& kernels) { run_steps(kernels, problem, queue, workspace); });
}

}  // namespace pynorm::cuda
