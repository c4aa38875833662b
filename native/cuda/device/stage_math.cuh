// The functions that stages.h asks of a back end, and its activations on whole packs.
#pragma once

#include "pack.cuh"
#include "stages.h"

namespace pynorm::cuda {

// For results that are stored as T.
template <class T>
struct Math {
  using Real = Widened<T>;

  __device__ __forceinline__ static Real fma(Real a, Real b, Real c) { return ::fma(a, b, c); }

  // Rounding to 16 bits hides the error of the quick exponential, which grows with |v|.
  __device__ __forceinline__ static Real exp(Real v) {
    constexpr float log2_e = 1.442695041f;
    return sizeof(T) == 2 ? quick_exp2(v * log2_e) : ::exp(v);
  }

  __device__ __forceinline__ static Real sigmoid(Real v) {
    return sizeof(T) == 8 ? 1 / (1 + exp(-v)) : quick_reciprocal(1 + exp(-v));
  }

  __device__ __forceinline__ static Real normal_cdf(Real v) {
    return erfc(v * Real(-0.7071067811865475244)) * Real(0.5);
  }

  __device__ __forceinline__ static Real at_least(Real v, Real limit) {
    return v < limit ? limit : v;
  }
  __device__ __forceinline__ static Real at_most(Real v, Real limit) {
    return v > limit ? limit : v;
  }
  __device__ __forceinline__ static Real unless_above(Real v, Real limit, Real below, Real above) {
    return v <= limit ? below : above;
  }
};

template <class A>
using MathOf = Math<typename A::Stored>;

// Takes a pack through a skip and an activation, in either direction, for a kernel that is compiled
// with `Has`. A kernel must compute z by the same expression in both, so that they agree on which
// side of zero it falls.
template <class A, Stages Has>
class Activator {
  using Values = typename A::Real[A::width];
  using Held = typename A::Held;

 public:
  explicit Activator(const Problem& problem) : stages_(problem.pipeline) {}

  __device__ __forceinline__ void forward(Values& z, const Held& skip = {}) const {
    each([&](const auto& stages, int i) {
      z[i] = stages.epilogue(z[i], [&] { return skip[i]; }, nullptr);
    });
  }

  // z_of(slot) is computed only where the activation needs it.
  template <class Z>
  __device__ __forceinline__ void backward(Values& dy, const Held& skip, Z z_of) const {
    if (stages_.activation() == Activation::none) return;
    each([&](const auto& stages, int i) {
      dy[i] =
          stages.epilogue_adjoint(dy[i], [&] { return z_of(i); }, [&] { return skip[i]; }, nullptr);
    });
  }

 private:
  // Calls visit() with the activation as a compile-time constant, so that a kernel branches once
  // per pack. An absent skip is added as zeros, or the compiler would duplicate every activation
  // for that case.
  template <int Number = 0, class Visit>
  __device__ __forceinline__ void each(Visit visit) const {
    constexpr auto constant = static_cast<Activation>(Number);
    if constexpr (is_within(stage_of(constant), Has)) {
      if (stages_.activation() == constant) {
#pragma unroll
        for (int i = 0; i < A::width; ++i) visit(stages_.with(constant, Stages::skip), i);
        return;
      }
    }
    if constexpr (Number + 1 < kActivationCount) each<Number + 1>(visit);
  }

  Pointwise<MathOf<A>, Has&(Stages::skip | kActivations)> stages_;
};

}  // namespace pynorm::cuda
