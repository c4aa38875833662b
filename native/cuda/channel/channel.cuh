// What group, instance and batch norm do to a value, whichever way it lies in memory.
#pragma once

#include "cuda/device/fused_access.cuh"
#include "cuda/runtime/merge.cuh"
#include "cuda/device/stage_math.cuh"

namespace pynorm::cuda {

template <class Real>
struct Affine {
  Real weight, bias;

  __device__ __forceinline__ Real operator()(Real normalized) const {
    return fma(normalized, weight, bias);
  }
};

// A channel's weight and bias, in flight until they are asked for.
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

// Takes a pack through the skip and the activation, in either direction. A kernel must compute z by
// the same expression in both, so that they agree on which side of zero it falls.
template <class A>
class Activator {
  using Real = typename A::Real;
  using Values = Real[A::width];
  using Skip = typename A::Held;  // zeros where there is none

 public:
  explicit Activator(const ChannelForward& problem) : activation_(problem.activation) {}
  explicit Activator(const ChannelBackward& problem)
      : activation_(problem.activation),
        relu_threshold_(static_cast<Real>(relu_threshold(problem.y_dtype))) {}

  __device__ __forceinline__ void forward(Values& z, const Skip& skip) const {
    each([&](Activation activation, int i) {
      z[i] = activate<MathOf<A>>(activation, with_skip(z[i], skip[i]));
    });
  }

  // z_of(slot) is computed only where the activation needs it.
  template <class Z>
  __device__ __forceinline__ void backward(Values& dy, const Skip& skip, Z z_of) const {
    if (activation_ == Activation::none) return;
    each([&](Activation activation, int i) {
      const Real z = with_skip(z_of(i), skip[i]);
      dy[i] = activate<MathOf<A>>(activation, z, dy[i], relu_threshold_).gradient;
    });
  }

 private:
  __device__ __forceinline__ static Real with_skip(Real z, Real skip) {
    return A::fused ? z + skip : z;
  }

  template <class Visit>
  __device__ __forceinline__ void each(Visit visit) const {
    with_activation<A::fused ? all_activations : plain_activations>(
        activation_, [&](Activation constant) {
#pragma unroll
          for (int i = 0; i < A::width; ++i) visit(constant, i);
        });
  }

  Activation activation_;
  Real relu_threshold_ = 0;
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

// Whether the call needs a fused kernel whatever its dtypes are, in both directions.
inline bool has_fused_stages(const ChannelProblem& problem) {
  return problem.skip.data || problem.parameters_per_sample || problem.weight_offset != 0 ||
         static_cast<int>(problem.activation) >= plain_activations;
}

// The way back reads the skip only to find an activation's slope.
PYNORM_INLINE Vector needed_skip(const ChannelBackward& problem) {
  return problem.activation == Activation::none ? Vector{} : problem.skip;
}

// Whether a call can do without the merge step between reducing and applying.
inline bool may_run_whole(const ChannelProblem& problem) {
  return !problem.exchange && !problem.frozen && problem.shape.outer > 0;
}

// In batch norm, a group's sums are the parameters' gradients too.
PYNORM_INLINE bool groups_are_parameters(const ChannelShape& shape) {
  return shape.samples == 1 && shape.groups == shape.channels;
}

// A batch of tiny planes is better read across, as if it were channels last. Both directions of a
// call must get the same answer, since the two kinds of kernel round z differently.
inline bool is_interleaved(const ChannelProblem& problem) {
  constexpr int64_t tiny_plane = 32, large_batch = 64;
  const ChannelShape& shape = problem.shape;
  if (shape.outer > 1 && shape.inner < tiny_plane) return true;
  const int width =
      has_fused_stages(problem) ? FusedPacks::width : pack_bytes / size_of_float(problem.x.dtype);
  return shape.inner % width != 0 && shape.outer >= large_batch &&
         shape.inner < launch_table.smallest_unaligned_plane;
}

}  // namespace pynorm::cuda
