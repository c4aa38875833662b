// A thread's tiles in the backward pass of a feature norm, and the adjoints of its stages.
#pragma once

#include "feature.cuh"

namespace pynorm::cuda {

// One value of a gated norm. The gate multiplies x before the norm, or its result after.
template <class A, class Real = typename A::Real>
class GatedValue {
 public:
  __device__ __forceinline__ GatedValue(const FeatureProblem& problem,
                                        const Normalizer<Real>& normalize, Real x, Real gate)
      : stages_(problem.pipeline), normalize_(normalize), gate_(stages_.open(gate)), x_(x) {}

  __device__ __forceinline__ Real normalized() const {
    return normalize_(x_, stages_.prologue(Real{1}, [&] { return gate_; }));
  }
  __device__ __forceinline__ Real dz(Real dy) const {
    return stages_.epilogue_adjoint(dy, nullptr, nullptr, [&] { return gate_; });
  }

  __device__ __forceinline__ void gradients(Real dy, Real weight, Correction<Real> correct,
                                            Real& dx, Real& dgate) const {
    // The gradient of the normalized input is rstd times `inner`. For dgate the rstd is applied to
    // x instead, or the product could underflow.
    const Real inner = correct(affine_adjoint(dz(dy), weight), normalized());
    const Real scaled = normalize_(x_, 1);
    const auto both = stages_.gate_adjoint(gate_, scaled, affine(scaled, weight), dy, inner);
    dx = normalize_.times_rstd(both.dx), dgate = both.dgate;
  }

 private:
  Pointwise<MathOf<A>, kGates> stages_;
  const Normalizer<Real>& normalize_;
  Gate<Real> gate_;
  Real x_;
};

// Slot i of a pack belongs to statistic i % S, and has weight i / S.
template <class A, class Real = typename A::Real>
class GradientTiles {
  static constexpr int width = A::width;

 public:
  static size_t bytes_per_round(const FeatureBackward& problem) {
    const size_t usual =
        cuda::bytes_per_round<A>(problem.x, Vector{problem.dy.data, room_for_dy(problem)});
    return usual + (A::fused ? cuda::bytes_per_round<A>(problem.gate, problem.dtotal) : 0);
  }

  __device__ __forceinline__ GradientTiles(const FeatureBackward& problem, const Share& share,
                                           int rounds, char* shared)
      : x(share, rounds, shared, problem.x.dtype),
        dy_(share, rounds, shared, room_for_dy(problem)),
        gate_(share, problem.gate.data ? rounds : 0, shared, problem.gate.dtype),
        dtotal_(share, rounds, shared, problem.dtotal.dtype),
        problem_(problem) {}

  template <class Place>
  __device__ __forceinline__ void request(const Place& place, Step step) {
    x.request(place.line(problem_.x)), dy_.request(place.line(problem_.dy));
    if constexpr (A::fused) {
      if (problem_.gate.data) gate_.request(place.line(problem_.gate));
      if (problem_.dtotal.data && step != Step::reduce)
        dtotal_.request(place.line(problem_.dtotal));
    }
  }

  // Multiplies the tile of dy by the activation's slope, in place, so that later passes need not.
  template <class Place, int S>
  __device__ __forceinline__ void undo_activation(const Place& place,
                                                  const Normalizer<Real> (&normalize)[S],
                                                  const GradientPlan<Real>& gradient,
                                                  const FeatureActivator<A>& activator) {
    if constexpr (A::fused) {
      x.each([&](int round, int) {
        const auto weight = place.values_of(problem_, problem_.weight, round, 0);
        const auto bias = place.values_of(problem_, problem_.bias, round, 0);
        auto z = x[round];
#pragma unroll
        for (int i = 0; i < width; ++i) {
          const Real gain = weight[i / S] + gradient.weight_offset;
          z.values[i] = affine<Math<Real>, Real, Real>(normalize[i % S](z[i]), gain, bias[i / S]);
        }
        auto dy = dy_.holding(problem_.dy.dtype)[round];
        activator.backward(dy.values, {}, [&](int i) { return z.values[i]; });
        dy_.set(round, dy);
      });
    }
  }

  // Calls visit(slot, dy, x̂) for a pack, where dy is the gradient after the adjoint of any gate or
  // activation.
  template <int S, class Visit>
  __device__ __forceinline__ void each_term(int round, const Normalizer<Real> (&normalize)[S],
                                            Visit visit) const {
    const auto xs = x[round], dy = dy_.holding(room_for_dy(problem_))[round];
    if constexpr (A::fused) {
      if (problem_.gate.data) {
        const auto gate = gate_[round];
#pragma unroll
        for (int i = 0; i < width; ++i) {
          const GatedValue<A> value(problem_, normalize[i % S], xs[i], gate[i]);
          visit(i, value.dz(dy[i]), value.normalized());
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
    const auto xs = x[round], dy = dy_.holding(room_for_dy(problem_))[round];
    Real dx[width];
    if (!A::fused || !problem_.gate.data) {
#pragma unroll
      for (int i = 0; i < width; ++i) {
        const auto& mine = normalize[i % S];
        dx[i] = mine.times_rstd(
            correct[i % S](affine_adjoint<Real>(dy[i], weight[i / S]), normalized(mine, xs[i])));
      }
      if (problem_.dtotal.data) add_dtotal(place, round, dx);
      if (A::fused && problem_.dx_copy.data) store(problem_.dx_copy, false, dx);
    } else if constexpr (A::fused) {
      const auto gate = gate_[round];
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
  PYNORM_INLINE static DType room_for_dy(const FeatureBackward& problem) {
    return A::fused && problem.has(kActivations) ? DType::float32 : problem.dy.dtype;
  }

  __device__ __forceinline__ Real normalized(const Normalizer<Real>& normalize, Real value) const {
    return problem_.has(Stages::from_output) ? value : normalize(value);
  }

  template <class Place>
  __device__ __forceinline__ void add_dtotal(const Place& place, int round,
                                             Real (&dx)[width]) const {
    if constexpr (A::fused) {
      const auto dtotal = dtotal_[round];
#pragma unroll
      for (int i = 0; i < width; ++i) dx[i] = add<Real>(dx[i], dtotal[i]);
    } else {
      place.line(problem_.dtotal).add_to(place.share, round, dx);
    }
  }

  SharedTile<A> dy_, gate_, dtotal_;  // a plain kernel keeps only dy_
  const FeatureBackward& problem_;
};

}  // namespace pynorm::cuda
