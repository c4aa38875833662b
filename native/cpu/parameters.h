// Weights, biases and their gradients, between the caller's dtype and the kernels'.
#pragma once

#include "backend.h"
#include "split.h"

namespace pynorm::cpu {

constexpr int64_t kMaxSegment = 8192;  // of a feature norm's reduced axis, per tile

// kMaxSegment copies of 0 or 1.
Vector constant(int value, DType dtype);

void read_doubles(Vector from, Span span, double* to);
void write_doubles(const double* from, Span span, Vector to);
// Rounds once, after adding what `to` held if it accumulates.
void write_gradient(const double* from, Span span, ParameterGradient to);

// A feature norm's weight + offset, or bias, in the dtype that x is computed in. It is converted
// once if it is small beside x, and else a segment at a time.
class FeatureParameter {
 public:
  FeatureParameter(Vector given, double offset, int if_absent, const FeatureProblem& problem,
                   int threads, Workspace& workspace);

  Vector segment(Span span, int thread) const;

 private:
  Vector convert(Span span, void* to) const;

  Vector values_;
  double offset_;
  DType dtype_;
  bool is_constant_;
  char* scratch_ = nullptr;  // per thread; null if values_ is ready for use
};

// Σ dy * x̂ and Σ dy for every parameter value, summed per block and then over the blocks in order.
class GradientPartials {
 public:
  // As many blocks as keep the partials near 3% of x. Zero if not even one does.
  static int64_t affordable_blocks(int64_t length, bool with_bias, int64_t x_bytes);

  GradientPartials(int64_t blocks, int64_t length, bool with_bias, Workspace& workspace);

  double* dweight(int64_t block) const { return sums_ + block * stride_; }
  double* dbias(int64_t block) const { return with_bias_ ? dweight(block) + stride_ / 2 : nullptr; }
  void clear(int64_t block, Span span) const;

  // Leaves the totals in block 0.
  void total() const;

 private:
  int64_t blocks_, length_, stride_;
  bool with_bias_;
  double* sums_;
};

}  // namespace pynorm::cpu
