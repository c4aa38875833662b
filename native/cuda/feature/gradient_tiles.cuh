// A thread's tiles in the backward pass of a feature norm, and the way back through its stages.
#pragma once

#include "feature.cuh"
#include "cuda/device/stage_math.cuh"

namespace pynorm::cuda {

// One value of a gated norm. The gate multiplies x before the norm, or its result after.
template <class A, class Real = typename A::Real>
class GatedValue {
 public:
  __device__ __forceinline__ GatedValue(const FeatureProblem& problem,
                                        const Normalizer<Real>& normalize, Real x, Real gate)
      : normalize_(normalize),
        gate_(open_gate<MathOf<A>>(problem.gate_activation, gate)),
        x_(x),
        is_first_(problem.gate_first) {}

  __device__ __forceinline__ Real normalized() const {
    return normalize_(x_, is_first_ ? gate_.factor : 1);
  }
  // The gradient of x̂ * weight.
  __device__ __forceinline__ Real of_norm(Real dy) const {
    return is_first_ ? dy : gate_.apply(dy);
  }

  __device__ __forceinline__ void gradients(Real dy, Real weight, Correction<Real> correct,
                                            Real& dx, Real& dgate) const {
    // What is normalized has rstd times this gradient. That goes with x, or dgate could underflow.
    const Real inner = correct(of_norm(dy) * weight, normalized()), scaled = normalize_(x_, 1);
    dx = normalize_.times_rstd(is_first_ ? gate_.apply(inner) : inner);
    dgate = gate_.gate_gradient(is_first_ ? scaled : scaled * weight, is_first_ ? inner : dy);
  }

 private:
  const Normalizer<Real>& normalize_;
  Gate<Real> gate_;
  Real x_;
  bool is_first_;
};

// Slot i of a pack belongs to statistic i % S, and has weight i / S.
template <class A, class Real = typename A::Real>
class GradientTiles {
  static constexpr int width = A::width;

 public:
  static size_t bytes_per_round(const FeatureBackward& problem) {
    return cuda::bytes_per_round<A>(problem.x, problem.dy, third_of(problem));
  }

  __device__ __forceinline__ GradientTiles(const FeatureBackward& problem, const Share& share,
                                           int rounds, char* shared)
      : x(share, rounds, shared, problem.x.dtype),
        dy_(share, rounds, shared, problem.dy.dtype),
        third_(share, rounds, shared, third_of(problem).dtype),
        problem_(problem) {}

  template <class Place>
  __device__ __forceinline__ void request(const Place& place, Step step) {
    x.request(place.line(problem_.x)), dy_.request(place.line(problem_.dy));
    if constexpr (A::fused) {
      if (problem_.gate.data || (problem_.dtotal.data && step != Step::reduce)) {
        third_.request(place.line(third_of(problem_)));
      }
    }
  }

  // Calls visit(slot, dy, x̂) for a pack, with dy taken back to the norm.
  template <int S, class Visit>
  __device__ __forceinline__ void each_term(int round, const Normalizer<Real> (&normalize)[S],
                                            Visit visit) const {
    const auto xs = x[round], dy = dy_[round];
    if constexpr (A::fused) {
      if (problem_.gate.data) {
        const auto gate = third_[round];
#pragma unroll
        for (int i = 0; i < width; ++i) {
          const GatedValue<A> value(problem_, normalize[i % S], xs[i], gate[i]);
          visit(i, value.of_norm(dy[i]), value.normalized());
        }
        return;
      }
    }
#pragma unroll
    for (int i = 0; i < width; ++i) visit(i, dy[i], normalized(normalize[i % S], xs[i]));
  }

  // Stores a pack of each full-size result.
  template <class Place, int S>
  __device__ __forceinline__ void store_gradients(const Place& place, int round, int count,
                                                  const Normalizer<Real> (&normalize)[S],
                                                  const Correction<Real> (&correct)[S],
                                                  const Real (&weight)[width / S]) const {
    const auto store = [&](const FeatureOperand& to, bool accumulates, Real(&values)[width]) {
      store_or_add(place.line(to), accumulates, place.share, round, count, values);
    };
    const auto xs = x[round], dy = dy_[round];
    Real dx[width];
    if (!A::fused || !problem_.gate.data) {
#pragma unroll
      for (int i = 0; i < width; ++i) {
        const auto& mine = normalize[i % S];
        dx[i] = mine.times_rstd(correct[i % S](dy[i] * weight[i / S], normalized(mine, xs[i])));
      }
      if (problem_.dtotal.data) add_dtotal(place, round, dx);
      if (A::fused && problem_.dx_copy.data) store(problem_.dx_copy, false, dx);
    } else if constexpr (A::fused) {
      const auto gate = third_[round];
      Real dgate[width];
#pragma unroll
      for (int i = 0; i < width; ++i) {
        const GatedValue<A> value(problem_, normalize[i % S], xs[i], gate[i]);
        value.gradients(dy[i], weight[i / S], correct[i % S], dx[i], dgate[i]);
      }
      if (problem_.dgate.data) store(problem_.dgate, problem_.accumulate_dgate, dgate);
      if (!problem_.dx.data) return;
    }
    store(problem_.dx, problem_.accumulate_dx, dx);
  }

  SharedTile<A> x;

 private:
  // A fused kernel keeps the gate or dtotal too. No call has both.
  PYNORM_INLINE static FeatureOperand third_of(const FeatureBackward& problem) {
    return !A::fused ? FeatureOperand{} : problem.gate.data ? problem.gate : problem.dtotal;
  }

  __device__ __forceinline__ Real normalized(const Normalizer<Real>& normalize, Real value) const {
    return problem_.from_output ? value : normalize(value);
  }

  template <class Place>
  __device__ __forceinline__ void add_dtotal(const Place& place, int round,
                                             Real (&dx)[width]) const {
    if constexpr (A::fused) {
      const auto dtotal = third_[round];
#pragma unroll
      for (int i = 0; i < width; ++i) dx[i] += dtotal[i];
    } else {
      place.line(problem_.dtotal).add_to(place.share, round, dx);
    }
  }

  SharedTile<A> dy_, third_;
  const FeatureBackward& problem_;
};

}  // namespace pynorm::cuda
