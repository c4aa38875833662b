// What group, instance and batch norm do to a tile, whichever way it lies in memory. A tile covers
// W channels, and slot i belongs to channel i % W.
#pragma once

#include "merge.cuh"

namespace pynorm::cuda {

// Everything that a value needs to know about its channel.
template <class Real>
struct Channel {
  Normalizer<Real> normalize{{0, 1}};
  Real weight = 1, bias = 0;

  __device__ __forceinline__ void read_parameters(const ChannelProblem& problem, int64_t channel,
                                                  int64_t group) {
    const auto value_of = [&](Vector parameter, int64_t channels_per_value) {
      return read<Real>(parameter, channels_per_value == 1 ? channel : group);
    };
    if (problem.weight.data) weight = value_of(problem.weight, problem.channels_per_weight);
    if (problem.bias.data) bias = value_of(problem.bias, problem.channels_per_bias);
  }

  // Both directions use this one expression, so that they agree on which side of zero it falls.
  __device__ __forceinline__ Real affine(Real normalized) const {
    return fma(normalized, weight, bias);
  }
};

__device__ __forceinline__ float sigmoid(float z) { return __fdividef(1, 1 + expf(-z)); }
__device__ __forceinline__ double sigmoid(double z) { return 1 / (1 + exp(-z)); }

// Turns a tile of x into y.
template <class A, int W, class Real>
__device__ __forceinline__ void store_output(const ChannelForward& problem, const Tile<A>& tile,
                                             int64_t offset, const Fetched<A>& x,
                                             const Channel<Real> (&channels)[W]) {
  tile.each_run([&](const auto& run, int start) {
    Real y[run_size];
#pragma unroll
    for (int i = 0; i < run_size; ++i) {
      y[i] = channels[i % W].affine(channels[i % W].normalize(x[start + i]));
    }
    if (problem.activation == Activation::relu) {
#pragma unroll
      for (Real& z : y) z = z < 0 ? 0 : z;
    } else if (problem.activation == Activation::silu) {
#pragma unroll
      for (Real& z : y) z *= sigmoid(z);
    }
    run.store({problem.y, offset}, y);
  });
}

// A tile of x and of dy, on its way to sums and to dx.
template <class A, int W>
struct GradientTile {
  using Real = typename A::Real;
  Real normalized[A::size], dy[A::size];

  // Takes x to x̂, and dy back through the activation.
  __device__ __forceinline__ GradientTile(const ChannelProblem& problem, const Fetched<A>& x,
                                          const Fetched<A>& outer_dy,
                                          const Channel<Real> (&channels)[W]) {
#pragma unroll
    for (int i = 0; i < A::size; ++i) {
      normalized[i] = channels[i % W].normalize(x[i]);
      dy[i] = outer_dy[i];
    }
    if (problem.activation == Activation::relu) {
      const Real threshold = static_cast<Real>(relu_threshold(problem.x.dtype));
#pragma unroll
      for (int i = 0; i < A::size; ++i) {
        if (channels[i % W].affine(normalized[i]) <= threshold) dy[i] = 0;
      }
    } else if (problem.activation == Activation::silu) {
#pragma unroll
      for (int i = 0; i < A::size; ++i) {
        const Real z = channels[i % W].affine(normalized[i]), s = sigmoid(z);
        dy[i] *= s * fma(z, 1 - s, Real{1});
      }
    }
  }

  __device__ __forceinline__ void store_dx(const ChannelBackward& problem, const Tile<A>& tile,
                                           int64_t offset, const Channel<Real> (&channels)[W],
                                           const Correction<Real> (&corrections)[W]) const {
    Real dx[A::size];
#pragma unroll
    for (int i = 0; i < A::size; ++i) {
      const Real g = dy[i] * channels[i % W].weight;
      dx[i] = channels[i % W].normalize.times_rstd(
          problem.frozen ? g : corrections[i % W](g, normalized[i]));
    }
    if (problem.accumulate_dx) tile.add({problem.dx, offset}, dx);
    tile.store({problem.dx, offset}, dx);
  }
};

// The arrays that pass between the steps of a call.
struct ChannelForwardScratch {
  StatisticsOutput statistics;
  Moments* partials = nullptr;
};

template <class Real>
struct ChannelBackwardScratch {
  PartialSums<Real> partials;
  Correction<Real>* corrections = nullptr;  // null with frozen statistics
};

// Whether a call can do without the merge step between reducing and applying.
inline bool may_run_whole(const ChannelProblem& problem) {
  return !problem.exchange && !problem.frozen && problem.shape.outer > 0;
}

}  // namespace pynorm::cuda
