// What group, instance and batch norm do to a value, whichever way it lies in memory.
#pragma once

#include "merge.cuh"
#include "stages.h"

namespace pynorm::cuda {

template <class Real>
struct Affine {
  Real weight, bias;

  __device__ __forceinline__ Real operator()(Real normalized) const {
    return fma(normalized, weight, bias);
  }
};

// A channel's weight and bias, in flight until they are asked for.
class ChannelParameters {
 public:
  __device__ __forceinline__ ChannelParameters(const ChannelProblem& problem, int64_t channel,
                                               int64_t group)
      : weight_(problem.weight, problem.channels_per_weight == 1 ? channel : group),
        bias_(problem.bias, problem.channels_per_bias == 1 ? channel : group) {}

  template <class Real>
  __device__ __forceinline__ Affine<Real> as() const {
    return {weight_.as<Real>(1), bias_.as<Real>(0)};
  }

 private:
  Scalar weight_, bias_;
};

// Takes a pack through the activation, in either direction. A kernel must compute z by the same
// expression in both, so that they agree on which side of zero it falls.
template <class A>
class Activator {
  using Real = typename A::Real;
  using Values = Real[A::width];

 public:
  explicit Activator(const ChannelProblem& problem)
      : activation_(problem.activation),
        relu_threshold_(static_cast<Real>(relu_threshold(problem.x.dtype))) {}

  __device__ __forceinline__ void forward(Values& z) const {
    switch (activation_) {
      case Activation::none:
        return;
      case Activation::relu:
        return each([&](int i) { z[i] = z[i] < 0 ? 0 : z[i]; });
      case Activation::silu:
        return each([&](int i) { z[i] *= sigmoid(z[i]); });
      default:
        return;
    }
  }

  // z_of(slot) is asked only where there is an activation.
  template <class Z>
  __device__ __forceinline__ void backward(Values& dy, Z z_of) const {
    switch (activation_) {
      case Activation::none:
        return;
      case Activation::relu:
        return each([&](int i) { dy[i] = z_of(i) <= relu_threshold_ ? 0 : dy[i]; });
      case Activation::silu:
        return each([&](int i) {
          const Real z = z_of(i), s = sigmoid(z);
          dy[i] *= s * fma(z, 1 - s, Real{1});
        });
      default:
        return;
    }
  }

 private:
  template <class Visit>
  __device__ __forceinline__ static void each(Visit visit) {
#pragma unroll
    for (int i = 0; i < A::width; ++i) visit(i);
  }

  // Rounding to 16 bits hides the error of the quick exponential, which grows with |z|.
  __device__ __forceinline__ static Real sigmoid(Real z) {
    if constexpr (std::is_same_v<Real, double>) {
      return 1 / (1 + exp(-z));
    } else {
      constexpr float log2_e = 1.442695041f;
      return quick_reciprocal(
          1 + (sizeof(typename A::Stored) == 2 ? quick_exp2(z * -log2_e) : expf(-z)));
    }
  }

  Activation activation_;
  Real relu_threshold_;
};

// The arrays that pass between the launches of a backward call.
template <class Real>
struct ChannelSums {
  PartialSums<Real> partials;
  Correction<Real>* corrections = nullptr;  // null with frozen statistics
};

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
  const bool whole_packs = shape.inner * size_of_float(problem.x.dtype) % pack_bytes == 0;
  return !whole_packs && shape.outer >= large_batch &&
         shape.inner < launch_table.smallest_unaligned_plane;
}

}  // namespace pynorm::cuda
