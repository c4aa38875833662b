// Chooses the kernels for a channel norm: planar or interleaved, in packs or one by one.
#pragma once

#include <initializer_list>

#include "interleaved.cuh"
#include "planar.cuh"

namespace pynorm::cuda {

// Calls function(kernels) with those that suit x and the other full-size arrays. Whatever dtype
// those have, the arithmetic is that of x, or ReLU could change its mind on the way back.
template <class Function>
void with_channel_kernels(const ChannelProblem& problem, std::initializer_list<Vector> others,
                          bool backward, const Queue& queue, Function function) {
  const ChannelShape& shape = problem.shape;
  const int width = pack_bytes / size_of_float(problem.x.dtype);
  const bool interleaved = is_interleaved(problem);
  bool one_dtype = true, aligned = !misalignment(problem.x.data);
  for (const Vector& other : others) {
    one_dtype &= other.dtype == problem.x.dtype;
    aligned &= !misalignment(other.data);
  }
  aligned &= interleaved ? Matrix(shape, width).has_whole_packs : shape.inner % width == 0;

  Packing packing = Packing::one_by_one;
  if (one_dtype && aligned) {
    packing = Packing::aligned;
  } else if (one_dtype && !interleaved && shape.inner >= launch_table.shortest_unaligned) {
    packing = Packing::unaligned;
  }
  with_access(problem.x.dtype, packing, [&](auto access) {
    using A = typename decltype(access)::type;
    if constexpr (!A::unaligned) {
      if (interleaved) return function(Interleaved<A>(problem, backward, queue));
    }
    function(Planar<A>(problem, backward, queue));
  });
}

}  // namespace pynorm::cuda
