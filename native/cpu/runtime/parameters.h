// Weights, biases and their gradients, between the caller's dtype and the kernels'.
#pragma once

#include "backend.h"
#include "split.h"
#include "threads.h"

namespace pynorm::cpu {

constexpr int64_t kMaxSegment = 8192;  // values along a feature norm's reduced axis, per tile

// kMaxSegment copies of 0 or 1.
Vector constant(int value, DType dtype);

void read_doubles(Vector from, Span span, double* to);
// With `offset` added, or `if_absent` where there is no such parameter.
void read_parameter(Vector from, double offset, double if_absent, Span span, double* to);
void write_doubles(const double* from, Span span, Vector to);
// Rounds once, after adding what `to` held if it accumulates.
void write_gradient(const double* from, Span span, ParameterGradient to);

// A feature norm's weight + offset, or bias, in the dtype that x is computed in. It is converted
// once if it is small beside x, and else a segment at a time.
class FeatureParameter {
 public:
  FeatureParameter(Parameter given, double offset, int if_absent, const FeatureShape& shape,
                   DType normalized, int threads, Workspace& workspace);

  Vector segment(int64_t outer, Span span, int thread) const;

 private:
  Vector convert(int64_t outer, Span span, void* to) const;

  Parameter values_;
  double offset_;
  DType dtype_;
  bool is_constant_;
  int64_t scratch_bytes_ = 0;
  char* scratch_ = nullptr;  // per thread; null if values_ is ready for use
};

// Σ dy * x̂ and Σ dy for every parameter value, summed per block and then over the blocks in order.
class GradientPartials {
 public:
  // The number of blocks that keeps the partial sums near 3% of x's size, or 6% for a small x. Zero
  // if even one block is too large.
  static int64_t affordable_blocks(int64_t length, bool with_bias, int64_t x_bytes);

  GradientPartials(int64_t blocks, int64_t length, bool with_bias, Workspace& workspace);

  double* dweight(int64_t block) const { return sums_ + block * stride_; }
  double* dbias(int64_t block) const { return with_bias_ ? dweight(block) + stride_ / 2 : nullptr; }
  void clear(int64_t block, Span span) const;

  // The blocks make up `sets` equal runs. Leaves the totals of each in its first block, and calls
  // done(that block, span) for each span that is complete.
  template <class Done>
  void total(int64_t sets, const Done& done) const {
    const Split pieces = Split::into(length_, 256, 8);
    const int threads = threads_for(blocks_ * stride_ * 8);
    parallel_for(threads, sets * pieces.pieces, [&](int, int64_t task) {
      const Span blocks{task / pieces.pieces * (blocks_ / sets), blocks_ / sets};
      add_up(blocks, pieces[task % pieces.pieces]);
      done(blocks.begin, pieces[task % pieces.pieces]);
    });
  }

 private:
  void add_up(Span blocks, Span span) const;

  int64_t blocks_, length_, stride_;
  bool with_bias_;
  double* sums_;
};

}  // namespace pynorm::cpu
