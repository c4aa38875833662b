// One instruction set's entry points.
#include "dispatch.h"

namespace pynorm::cpu::PYNORM_ISA {
namespace {

template <class Format>
[[gnu::flatten]] void convert_through(Vector from, Vector to, int64_t count) {
  const char* source = static_cast<const char*>(from.data);
  char* target = static_cast<char*>(to.data);
  const int64_t source_size = size_of(from.dtype), target_size = size_of(to.dtype);
  for_each_vector<typename Format::Real>(0, count, [&](int64_t i, auto lanes) {
    Format::write(target + i * target_size, to.dtype,
                  Format::read(source + i * source_size, from.dtype, lanes), lanes);
  });
}

void convert(Vector from, Vector to, int64_t count) {
  if (from.dtype == to.dtype) {
    memcpy(to.data, from.data, count * size_of(to.dtype));
  } else if (from.dtype == DType::float64 || to.dtype == DType::float64) {
    convert_through<Wide>(from, to, count);
  } else {
    convert_through<Mixed>(from, to, count);
  }
}

void find_rstd(Scaling scaling, const double* m2, double* rstd, int64_t count) {
  for (int64_t i = 0; i < count; ++i) rstd[i] = scaling.rstd(m2[i]);
}

}  // namespace

extern constexpr Kernels table{
    {&add, &moments, &normalize, &gradient_sums, &parameter_sums, &input_gradient},
    convert,
    find_rstd};

}  // namespace pynorm::cpu::PYNORM_ISA
