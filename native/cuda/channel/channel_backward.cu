// Group, instance and batch norm, backward. The reduce step finds each channel's sums of dy and dy
// * x̂. One launch merges them, by group for dx and by channel for the parameters. The apply step
// writes dx.
#include "channel_kernels.cuh"
#include "cuda/runtime/operators.h"

namespace pynorm::cuda {

// Merges over the samples and the channels that share a parameter's value.
template <class Real>
static void add_parameter_merges(const ChannelBackward& problem, PartialSums<Real> partials,
                                 const ChannelShape& shape,
                                 std::vector<SumsToMerge<Real>>& merges) {
  const int64_t sets = problem.has(Stages::parameter_sets) ? shape.samples : 1;
  const auto add = [&](int64_t channels_per_value, const SumsOutput<Real>& output) {
    if (!output.dweight.data && !output.dbias.data) return;
    const ChannelShape by_value{sets, shape.samples / sets * shape.outer, shape.channels,
                                shape.inner, shape.channels / channels_per_value};
    merges.push_back({partials, by_value, output});
  };
  if (problem.channels_per_weight == problem.channels_per_bias) {
    add(problem.channels_per_weight, {problem.dweight, problem.dbias});
  } else {
    add(problem.channels_per_weight, {problem.dweight, {}});
    add(problem.channels_per_bias, {{}, problem.dbias});
  }
}

template <class Kernels>
static void run_steps(const Kernels& kernels, const ChannelBackward& problem, const Queue& queue,
                      Workspace& workspace) {
  using Real = typename Kernels::Real;
  const ChannelShape &shape = problem.shape, partials = kernels.sums_shape();
  const bool with_dx = problem.dx.data, applies = with_dx || problem.dskip.data;
  const bool whole = applies && kernels.holds_a_group();
  // Other ranks need this one's sums even when it wants no dx itself.
  const bool merges_groups =
      problem.exchange || (with_dx && !whole && !problem.has(Stages::frozen));
  // In batch norm, the kernel that adds up the groups writes the parameters' gradients too.
  const bool merges_parameters = !(groups_are_parameters(shape) && (whole || merges_groups));

  const auto length = [&](const ParameterGradient& gradient) {
    return merges_groups || (merges_parameters && gradient.data) ? entries(partials) : 0;
  };
  ChannelSums<Real> scratch;
  Ranks ranks{problem.exchange};
  std::tie(scratch.partials.dy, scratch.partials.dy_normalized, scratch.corrections,
           ranks.messages) =
      take_arrays<Real, Real, Correction<Real>, double>(
          workspace, length(problem.dbias), length(problem.dweight),
          merges_groups && with_dx ? shape.samples * shape.groups : 0,
          Ranks::message_values(problem));

  std::vector<SumsToMerge<Real>> merges;
  if (merges_groups) {
    const SumsOutput<Real> output{merges_parameters ? ParameterGradient{} : problem.dweight,
                                  merges_parameters ? ParameterGradient{} : problem.dbias,
                                  scratch.corrections,
                                  problem.scaling(shape.values_per_group()),
                                  problem.rstd,
                                  problem.weight,
                                  static_cast<Real>(problem.weight_offset),
                                  problem.channels_per_weight == shape.group_size()};
    merges.push_back({scratch.partials, partials, output});
  }
  if (merges_parameters) add_parameter_merges(problem, scratch.partials, partials, merges);

  if (whole || !merges.empty())
    kernels.launch(problem, whole ? Step::whole : Step::reduce, scratch);
  merge_sums(merges, queue, ranks, shape.values_per_group());
  if (applies && !whole) kernels.launch(problem, Step::apply, scratch);
}

void run(const ChannelBackward& problem, const Queue& queue, Workspace& workspace) {
  with_channel_kernels(problem, {problem.x, problem.skip, problem.dy, problem.dx, problem.dskip},
                       queue,
                       [&](const auto& kernels) { run_steps(kernels, problem, queue, workspace); });
}

}  // namespace pynorm::cuda
