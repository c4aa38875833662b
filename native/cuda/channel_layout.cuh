// Chooses the kernels for a channel norm: planar or interleaved, in packs or value by value.
#pragma once

#include "interleaved.cuh"
#include "planar.cuh"

namespace pynorm::cuda {

// A batch of planes that are tiny, or small and not made of whole packs, is better read across.
inline bool is_interleaved(const ChannelShape& shape) {
  constexpr int64_t tiny_plane = 32, small_plane = 1024, large_batch = 64;
  if (shape.outer > 1 && shape.inner < tiny_plane) return true;
  return shape.outer >= large_batch && shape.inner < small_plane && shape.inner % 4 != 0;
}

// Calls function(kernels) for full-size arrays of one stored type. Forward, packs stay as they were
// stored, so more of them fit.
template <bool Forward, class Stored, class Function>
void with_channel_kernels(Tag<Stored>, const ChannelProblem& problem, bool aligned,
                          const Queue& queue, Function function) {
  const ChannelShape& shape = problem.shape;
  const bool interleaved = is_interleaved(shape);
  if constexpr (!is_any_dtype<Stored>) {
    constexpr int width = pack_width<Stored>;
    constexpr int size = Forward ? stored_tile<Stored> : widened_tile<Stored>;
    if (aligned && interleaved && InterleavedPlan::has_whole_packs(shape, width)) {
      return function(Interleaved<Access<Stored, width, size>>(problem, queue));
    }
    if (aligned && !interleaved && shape.inner % width == 0) {
      return function(Planar<Access<Stored, width, size>>(problem, queue));
    }
    if constexpr (width > 4) {  // four values divide every image whose sides are even
      if (aligned && !interleaved && shape.inner % 4 == 0) {
        return function(Planar<Access<Stored, 4, size>>(problem, queue));
      }
    }
  }
  if (interleaved) {
    // A single value takes a whole register, and backward fetches two arrays.
    constexpr int size = widened_tile<Stored> / (Forward ? 1 : 2);
    return function(Interleaved<Access<Stored, 1, size>>(problem, queue));
  }
  function(Planar<Singly<Stored>>(problem, queue));
}

inline int64_t entries(const ChannelShape& shape) {
  return shape.samples * shape.groups * shape.values_per_group();
}

}  // namespace pynorm::cuda
