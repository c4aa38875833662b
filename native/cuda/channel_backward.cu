// Group, instance and batch norm, backward: reduce to each channel's sums of dy and dy * x̂, merge
// them by group for dx and by channel for the parameters, apply.
#include "channel_layout.cuh"
#include "operators.h"

namespace pynorm::cuda {

// Adds the partial sums over all samples, and over the channels that share a parameter's value.
template <class Real>
static void merge_parameters(const ChannelBackward& problem, PartialSums<Real> partials,
                             const ChannelShape& shape, const Queue& queue, Workspace& workspace) {
  const auto merge = [&](int64_t channels_per_value, const SumsOutput<Real>& output) {
    if (!output.dweight.data && !output.dbias.data) return;
    const ChannelShape by_value{1, shape.samples * shape.outer, shape.channels, shape.inner,
                                shape.channels / channels_per_value};
    merge_sums(partials, by_value, output, queue, workspace);
  };
  if (problem.channels_per_weight == problem.channels_per_bias) {
    merge(problem.channels_per_weight, {problem.dweight, problem.dbias});
  } else {
    merge(problem.channels_per_weight, {problem.dweight, {}});
    merge(problem.channels_per_bias, {{}, problem.dbias});
  }
}

template <class Kernels>
static void run_steps(const Kernels& kernels, const ChannelBackward& problem, const Queue& queue,
                      Workspace& workspace) {
  using Real = typename Kernels::Real;
  const ChannelShape& shape = problem.shape;
  const bool with_dx = problem.dx.data;
  const bool with_dbias = problem.dbias.data, with_dweight = problem.dweight.data;
  const bool whole = with_dx && may_run_whole(problem) && kernels.holds_a_group();
  // Other ranks need this one's sums even when it wants no dx itself.
  const bool merges_groups = problem.exchange || (with_dx && !whole && !problem.frozen);
  // In batch norm, a group's sums are the parameters' gradients too.
  const bool merges_once = merges_groups && shape.samples == 1 && shape.group_size() == 1;

  ChannelBackwardScratch<Real> scratch{{entries(kernels.sums_shape()), merges_groups || with_dbias,
                                        merges_groups || with_dweight, workspace}};
  if (whole) {
    kernels.launch(problem, Step::whole, scratch);
  } else if (merges_groups || with_dbias || with_dweight) {
    kernels.launch(problem, Step::reduce, scratch);
  }

  if (merges_groups) {
    scratch.corrections =
        workspace.take<Correction<Real>>(with_dx ? shape.samples * shape.groups : 0);
    const SumsOutput<Real> output{merges_once ? problem.dweight : ParameterGradient{},
                                  merges_once ? problem.dbias : ParameterGradient{},
                                  scratch.corrections,
                                  variance_scaling(shape.values_per_group(), problem.eps),
                                  problem.rstd,
                                  problem.weight,
                                  problem.channels_per_weight == shape.group_size()};
    merge_sums(scratch.partials, kernels.sums_shape(), output, problem.exchange,
               shape.values_per_group(), queue, workspace);
  }
  if (with_dx && !whole) kernels.launch(problem, Step::apply, scratch);
  if (!merges_once)
    merge_parameters(problem, scratch.partials, kernels.sums_shape(), queue, workspace);
}

void run(const ChannelBackward& problem, const Queue& queue, Workspace& workspace) {
  const bool aligned = is_pack_aligned(problem.x.data) && is_pack_aligned(problem.dy.data) &&
                       is_pack_aligned(problem.dx.data);
  const auto run_as = [&](auto stored) {
    with_channel_kernels<false>(stored, problem, aligned, queue, [&](const auto& kernels) {
      run_steps(kernels, problem, queue, workspace);
    });
  };
  // Whatever dy is, the arithmetic must be the forward call's, or ReLU could change its mind.
  if (problem.dy.dtype != problem.x.dtype && problem.x.dtype != DType::float64) {
    return run_as(Tag<AnyDType<float>>{});
  }
  with_stored_type(problem.x.dtype, run_as);
}

}  // namespace pynorm::cuda
