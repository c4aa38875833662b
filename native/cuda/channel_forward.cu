// Group, instance and batch norm, forward: reduce to moments, merge them, apply.
#include "channel_layout.cuh"
#include "operators.h"

namespace pynorm::cuda {

template <class Kernels>
static void run_steps(const Kernels& kernels, const ChannelForward& problem, const Queue& queue,
                      Workspace& workspace) {
  const ChannelShape& shape = problem.shape;
  ChannelForwardScratch scratch{{variance_scaling(shape.values_per_group(), problem.eps),
                                 problem.mean, problem.rstd, problem.running_mean,
                                 problem.running_var, problem.momentum, problem.unbiased,
                                 problem.variance}};
  if (may_run_whole(problem) && kernels.holds_a_group()) {
    return kernels.launch(problem, Step::whole, scratch);
  }

  scratch.statistics.provide_arrays(shape.samples * shape.groups, workspace);
  if (problem.frozen) {
    freeze_statistics(shape.channels, scratch.statistics, queue);
  } else {
    scratch.partials = workspace.take<Moments>(entries(kernels.moments_shape()));
    kernels.launch(problem, Step::reduce, scratch);
    merge_moments(scratch.partials, kernels.moments_shape(), scratch.statistics, problem.exchange,
                  queue, workspace);
  }
  kernels.launch(problem, Step::apply, scratch);
}

void run(const ChannelForward& problem, const Queue& queue, Workspace& workspace) {
  const bool aligned = is_pack_aligned(problem.x.data) && is_pack_aligned(problem.y.data);
  with_stored_type(problem.x.dtype, [&](auto stored) {
    with_channel_kernels<true>(stored, problem, aligned, queue, [&](const auto& kernels) {
      run_steps(kernels, problem, queue, workspace);
    });
  });
}

}  // namespace pynorm::cuda
