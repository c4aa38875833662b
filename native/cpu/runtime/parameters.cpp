#include "parameters.h"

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

void read_parameter(Vector from, double offset, double if_absent, Span span, double* to) {
  if (!from.data) return static_cast<void>(std::fill_n(to, span.count, if_absent));
  if (offset == 0) return read_doubles(from, span, to);
  kernels().convert_and_add(advanced(from, span.begin), offset, {to, DType::float64}, span.count);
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

FeatureParameter::FeatureParameter(Parameter given, double offset, int if_absent,
                                   const FeatureShape& shape, DType normalized, int threads,
                                   Workspace& workspace)
    : values_(given),
      offset_(given.data ? offset : 0),
      dtype_(normalized == DType::float64 ? DType::float64 : DType::float32),
      is_constant_(!given.data) {
  if (is_constant_) values_ = {constant(if_absent, dtype_)};
  if (values_.dtype == dtype_ && offset_ == 0) return;
  const int64_t sets = given.stride ? shape.outer : 1, set_bytes = shape.reduced * size_of(dtype_);
  if (sets * shape.reduced <= threads * kMaxSegment || shape.outer * shape.inner >= 512 * sets) {
    char* all = workspace.take<char>(sets * set_bytes);
    for (int64_t set = 0; set < sets; ++set)
      convert(set, {0, shape.reduced}, all + set * set_bytes);
    values_ = {{all, dtype_}, given.stride ? shape.reduced : 0};
  } else {
    scratch_bytes_ = kMaxSegment * size_of(dtype_);
    scratch_ = workspace.take<char>(threads * scratch_bytes_);
  }
}

Vector FeatureParameter::segment(int64_t outer, Span span, int thread) const {
  if (scratch_) return convert(outer, span, scratch_ + thread * scratch_bytes_);
  return advanced(values_, is_constant_ ? 0 : outer * values_.stride + span.begin);
}

Vector FeatureParameter::convert(int64_t outer, Span span, void* to) const {
  const Vector from = advanced(values_, outer * values_.stride + span.begin), result{to, dtype_};
  offset_ == 0 ? kernels().convert(from, result, span.count)
               : kernels().convert_and_add(from, offset_, result, span.count);
  return result;
}

int64_t GradientPartials::affordable_blocks(int64_t length, bool with_bias, int64_t x_bytes) {
  const int64_t bytes = std::max({x_bytes / 32, std::min(x_bytes / 16, kMiB / 2), 128 * kKiB});
  const int64_t most = bytes / (length * (with_bias ? 16 : 8));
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

void GradientPartials::add_up(Span blocks, Span span) const {
  for (double* totals : {dweight(blocks.begin), dbias(blocks.begin)}) {
    for (int64_t block = 1; totals && block < blocks.count; ++block) {
      kernels().add_into(totals + block * stride_ + span.begin, totals + span.begin, span.count);
    }
  }
}

}  // namespace pynorm::cpu
