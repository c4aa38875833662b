// Chooses the kernels for a channel norm: planar or interleaved, plain or fused, in packs or value
// by value.
#pragma once

#include <initializer_list>

#include "interleaved.cuh"
#include "planar.cuh"

namespace pynorm::cuda {

// Calls function(kernels) with those that suit x and the other full-size arrays. Whatever dtype
// those have, the arithmetic is that of x, or ReLU's argument could have another sign in the
// backward pass.
template <class Problem, class Function>
void with_channel_kernels(const Problem& problem, std::initializer_list<Vector> arrays,
                          const Queue& queue, Function function) {
  const ChannelShape& shape = problem.shape;
  const bool interleaved = is_interleaved(problem);
  require_stages(problem.pipeline.stages, fused_channel_stages, "the CUDA kernels");
  const bool fused = !is_within(problem.pipeline.stages, plain_channel_stages);
  bool aligned = true, has_float64 = false;
  for (const Vector& array : arrays) {
    if (!array.data) continue;
    has_float64 |= array.dtype == DType::float64;
    aligned &= !misalignment(array.data);
  }
  const int width = fused ? FusedPacks::width : pack_bytes / size_of_float(problem.x.dtype);
  aligned &= interleaved ? Matrix(shape, width).has_whole_packs : shape.inner % width == 0;

  const auto choose = [&](auto access) {
    using A = typename decltype(access)::type;
    if constexpr (!A::unaligned) {
      if (interleaved) return function(Interleaved<A>(problem, queue));
    }
    function(Planar<A>(problem, queue));
  };
  if (fused) return with_fused_access(problem.x.dtype, aligned && !has_float64, choose);
  const bool splices = !interleaved && shape.inner >= launch_table.shortest_unaligned;
  with_access(problem.x.dtype,
              aligned   ? Packing::aligned
              : splices ? Packing::unaligned
                        : Packing::one_by_one,
              choose);
}

}  // namespace pynorm::cuda
