// What group, instance and batch norm do to a value, in any memory layout.
#pragma once

#include "cuda/device/fused_access.cuh"
#include "cuda/device/stage_math.cuh"
#include "cuda/runtime/merge.cuh"

namespace pynorm::cuda {

// The plain kernels have only the activations that take little code.
constexpr Stages plain_channel_stages = Stages::weight | Stages::bias | Stages::broadcast |
                                        Stages::frozen | Stages::exchange |
                                        stage_of(Activation::relu) | stage_of(Activation::silu);
constexpr Stages fused_channel_stages = plain_channel_stages | Stages::weight_offset |
                                        Stages::parameter_sets | Stages::skip | kActivations |
                                        Stages::cast | Stages::uncentred_groups;

template <class A>
struct ChannelActivator : Activator<A, A::fused ? fused_channel_stages : plain_channel_stages> {
  using ChannelActivator::Activator::Activator;
};

template <class Real>
struct Affine {
  Real weight, bias;

  __device__ __forceinline__ Real operator()(Real normalized) const {
    return affine<Math<Real>>(normalized, weight, bias);
  }
};

// A channel's weight and bias. The constructor starts their loads, and affine() waits for them.
template <class A>
class ChannelParameters {
  using Real = typename A::Real;

 public:
  // `place` has a sample, a group and a channel.
  template <class Place>
  __device__ __forceinline__ ChannelParameters(const ChannelProblem& problem, const Place& place)
      : weight_(read(problem.weight, problem.channels_per_weight, place)),
        bias_(read(problem.bias, problem.channels_per_bias, place)),
        weight_offset_(problem.weight_offset) {}

  __device__ __forceinline__ Affine<Real> affine() const {
    const Real weight = weight_.as<Real>(1);
    return {A::fused ? weight + static_cast<Real>(weight_offset_) : weight, bias_.as<Real>(0)};
  }

 private:
  template <class Place>
  __device__ __forceinline__ static Scalar read(const Parameter& parameter, int64_t sharing,
                                                const Place& place) {
    const int64_t set = A::fused ? place.sample * parameter.stride : 0;
    return {parameter, set + (sharing == 1 ? place.channel : place.group)};
  }

  Scalar weight_, bias_;
  double weight_offset_;
};

// The tile of an array that only a fused kernel takes, and that may be absent: then it reads as
// zeros and has no memory, so it must be the last tile of its kernel.
template <class A>
class OptionalTile : SharedTile<A> {
  using Tile = SharedTile<A>;

 public:
  using Tile::share;

  __device__ __forceinline__ OptionalTile(const Share& share, int rounds, char*& shared,
                                          Vector array)
      : Tile(share, rounds, shared, array.dtype), exists_(A::fused && array.data) {}

  __device__ __forceinline__ void request(const Line<A>& line) {
    if constexpr (A::fused) {
      if (exists_) Tile::request(line);
    }
  }
  __device__ __forceinline__ typename A::Held operator[](int round) const {
    return exists_ ? Tile::operator[](round) : typename A::Held{};
  }

 private:
  bool exists_;
};

// The arrays that pass between the launches of a backward call.
template <class Real>
struct ChannelSums {
  PartialSums<Real> partials;
  Correction<Real>* corrections = nullptr;  // null with frozen statistics, or with no dx
};

// The backward pass reads the skip only to find an activation's slope.
PYNORM_INLINE Vector needed_skip(const ChannelBackward& problem) {
  return problem.has(kActivations) ? problem.skip : Vector{};
}

// Whether a call can do without the merge step between reducing and applying.
inline bool may_run_whole(const ChannelProblem& problem) {
  return !problem.exchange && !problem.has(Stages::frozen) && problem.shape.outer > 0;
}

// In batch norm, a group's sums are also the parameters' gradients.
PYNORM_INLINE bool groups_are_parameters(const ChannelShape& shape) {
  return shape.samples == 1 && shape.groups == shape.channels;
}

// A batch of tiny planes is better read as if it were channels last. Forward and backward must make
// the same choice, since the planar and interleaved kernels round z differently.
inline bool is_interleaved(const ChannelProblem& problem) {
  constexpr int64_t tiny_plane = 32, large_batch = 64;
  const ChannelShape& shape = problem.shape;
  if (shape.outer > 1 && shape.inner < tiny_plane) return true;
  // Forward and backward may differ in their dtypes, so a cast must not affect the choice.
  const bool is_plain = is_within(problem.pipeline.stages, plain_channel_stages | Stages::cast);
  const int64_t size = size_of_float(problem.x.dtype);
  const int width = is_plain ? pack_bytes / size : FusedPacks::width;
  // The interleaved kernels read x twice. The planar kernel reads a small channel once, and only
  // has to splice its unaligned packs.
  const bool stays_on_chip =
      is_plain && may_run_whole(problem) &&
      shape.values_per_group() * size <= launch_table.small_channel_kilobytes * 1024;
  return shape.inner % width != 0 && shape.outer >= large_batch &&
         shape.inner < launch_table.smallest_unaligned_plane && !stays_on_chip;
}

}  // namespace pynorm::cuda
