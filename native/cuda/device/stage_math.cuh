// The functions that stages.h asks of a back end, and its activations on whole packs.
#pragma once

#include <iterator>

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
  __device__ __forceinline__ static Real zero_unless_above(Real v, Real limit, Real w) {
    return v <= limit ? 0 : w;
  }
};

template <class A>
using MathOf = Math<typename A::Stored>;

// The plain kernels are compiled with the first few activations, which take little code.
constexpr int plain_activations = 3, all_activations = std::size(kActivationNames);

// Calls function(activation) with a constant, where `activation` is among the first `Count`. So a
// kernel branches once for a pack, and not for each value.
template <int Count, int First = 0, class Function>
__device__ __forceinline__ void with_activation(Activation activation, Function function) {
  if constexpr (First < Count) {
    constexpr auto constant = static_cast<Activation>(First);
    if (activation == constant) return function(constant);
    with_activation<Count, First + 1>(activation, function);
  }
}

}  // namespace pynorm::cuda
