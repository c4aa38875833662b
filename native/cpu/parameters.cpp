#include "parameters.h"

#include <vector>

#include "threads.h"
#include "tile.h"

namespace pynorm::cpu {
namespace {

Vector advanced(Vector vector, int64_t count) {
  return {static_cast<char*>(vector.data) + count * size_of(vector.dtype), vector.dtype};
}

// Calls body(piece, buffer) with room on the stack for each piece of the span.
template <class Body>
void in_pieces(Span span, const Body& body) {
  constexpr int64_t kPiece = 512;
  alignas(kCacheLine) double buffer[kPiece];
  for (int64_t done = 0; done < span.count; done += kPiece) {
    body(Span{span.begin + done, std::min(kPiece, span.count - done)}, buffer);
  }
}

template <class Real>
struct alignas(kCacheLine) Constants {
  Constants() { std::fill_n(values[1], kMaxSegment, Real{1}); }
  Real values[2][kMaxSegment] = {};
};

}  // namespace

Vector constant(int value, DType dtype) {
  static Constants<float> floats;
  static Constants<double> doubles;
  if (dtype == DType::float64) return {doubles.values[value], dtype};
  return {floats.values[value], dtype};
}

void read_doubles(Vector from, Span span, double* to) {
  kernels().convert(advanced(from, span.begin), {to, DType::float64}, span.count);
}

void write_doubles(const double* from, Span span, Vector to) {
  kernels().convert({const_cast<double*>(from), DType::float64}, advanced(to, span.begin),
                    span.count);
}

void write_gradient(const double* from, Span span, ParameterGradient to) {
  if (!to.data) return;
  if (!to.accumulate) return write_doubles(from, span, to);
  in_pieces(span, [&](Span piece, double* sums) {
    read_doubles(to, piece, sums);
    for (int64_t i = 0; i < piece.count; ++i) sums[i] += from[piece.begin - span.begin + i];
    write_doubles(sums, piece, to);
  });
}

FeatureParameter::FeatureParameter(Vector given, double offset, int if_absent,
                                   const FeatureProblem& problem, int threads, Workspace& workspace)
    : values_(given),
      offset_(offset),
      dtype_(problem.x.dtype == DType::float64 ? DType::float64 : DType::float32),
      is_constant_(!given.data) {
  const FeatureShape& shape = problem.shape;
  if (is_constant_) {
    values_ = constant(if_absent, dtype_);
  } else if (given.dtype != dtype_ || offset != 0) {
    if (shape.reduced <= threads * kMaxSegment || shape.outer * shape.inner >= 512) {
      values_ = convert({0, shape.reduced}, workspace.take<char>(shape.reduced * size_of(dtype_)));
    } else {
      scratch_ = workspace.take<char>(threads * kMaxSegment * size_of(dtype_));
    }
  }
}

Vector FeatureParameter::segment(Span span, int thread) const {
  if (scratch_) return convert(span, scratch_ + thread * kMaxSegment * size_of(dtype_));
  return is_constant_ ? values_ : advanced(values_, span.begin);
}

Vector FeatureParameter::convert(Span span, void* to) const {
  const Vector result{to, dtype_};
  if (offset_ == 0) {
    kernels().convert(advanced(values_, span.begin), result, span.count);
    return result;
  }
  in_pieces(span, [&](Span piece, double* values) {
    read_doubles(values_, piece, values);
    for (int64_t i = 0; i < piece.count; ++i) values[i] += offset_;
    write_doubles(values, {piece.begin - span.begin, piece.count}, result);
  });
  return result;
}

int64_t GradientPartials::affordable_blocks(int64_t length, bool with_bias, int64_t x_bytes) {
  const int64_t most = std::max(x_bytes / 32, 128 * kKiB) / (length * (with_bias ? 16 : 8));
  int64_t blocks = 256;  // a power of two divides evenly among the usual numbers of threads
  while (blocks > most) blocks /= 2;
  return blocks;
}

GradientPartials::GradientPartials(int64_t blocks, int64_t length, bool with_bias,
                                   Workspace& workspace)
    : blocks_(blocks),
      length_(length),
      stride_(ceil_div(length, 8) * 8 * (with_bias ? 2 : 1)),
      with_bias_(with_bias),
      sums_(workspace.take<double>(blocks * stride_)) {}

void GradientPartials::clear(int64_t block, Span span) const {
  std::fill_n(dweight(block) + span.begin, span.count, 0.0);
  if (with_bias_) std::fill_n(dbias(block) + span.begin, span.count, 0.0);
}

void GradientPartials::total() const {
  if (blocks_ < 2) return;
  const Split pieces = Split::into(length_, 256, 8);
  parallel_for(threads_for(blocks_ * stride_ * 8), pieces.pieces, [&](int, int64_t piece) {
    const Span span = pieces[piece];
    for (double* totals : {dweight(0), dbias(0)}) {
      for (int64_t block = 1; totals && block < blocks_; ++block) {
        const double* sums = totals + block * stride_;
        for (int64_t i = span.begin; i < span.begin + span.count; ++i) totals[i] += sums[i];
      }
    }
  });
}

}  // namespace pynorm::cpu
