// One instruction set's entry points.
#include "batches.h"
#include "dispatch.h"

namespace pynorm::cpu::PYNORM_ISA {
namespace {

[[gnu::flatten]] void widen(Vector from, double* to, int64_t count) {
  const char* source = static_cast<const char*>(from.data);
  const int64_t size = size_of(from.dtype);
  for_each_vector<float>(0, count, [&](int64_t i, auto lanes) {
    for_each_half(load_floats(source + i * size, from.dtype, lanes), lanes,
                  [&](int first, Doubles v, auto some) { store(to + i + first, v, some); });
  });
}

[[gnu::flatten]] void narrow(const double* from, Vector to, int64_t count) {
  char* target = static_cast<char*>(to.data);
  const int64_t size = size_of(to.dtype), whole = count / kLanes<float> * kLanes<float>;
  for (int64_t i = 0; i < whole; i += kLanes<float>) {
    const auto pair = load<Doubles>(from + i, Several<2>{});
    store_floats(target + i * size, to.dtype, to_floats(pair.parts[0], pair.parts[1]), Full{},
                 false);
  }
  for_each_vector<double>(whole, count, [&](int64_t i, auto lanes) {
    Wide::write(target + i * size, to.dtype, load<Doubles>(from + i, lanes), lanes);
  });
}

[[gnu::flatten]] void convert_through_floats(Vector from, Vector to, int64_t count) {
  const char* source = static_cast<const char*>(from.data);
  char* target = static_cast<char*>(to.data);
  const int64_t source_size = size_of(from.dtype), target_size = size_of(to.dtype);
  for_each_vector<float>(0, count, [&](int64_t i, auto lanes) {
    Fused::write(target + i * target_size, to.dtype,
                 Fused::read(source + i * source_size, from.dtype, lanes), lanes);
  });
}

void convert(Vector from, Vector to, int64_t count) {
  if (from.dtype == to.dtype) {
    memcpy(to.data, from.data, count * size_of(to.dtype));
  } else if (to.dtype == DType::float64) {
    widen(from, static_cast<double*>(to.data), count);
  } else if (from.dtype == DType::float64) {
    narrow(static_cast<const double*>(from.data), to, count);
  } else {
    convert_through_floats(from, to, count);
  }
}

// `to` is float32 or float64, and is rounded once.
[[gnu::flatten]] void convert_and_add(Vector from, double offset, Vector to, int64_t count) {
  const char* source = static_cast<const char*>(from.data);
  char* target = static_cast<char*>(to.data);
  const int64_t source_size = size_of(from.dtype), target_size = size_of(to.dtype);
  auto add_in = [&](auto format) {
    using Format = decltype(format);
    using Real = typename Format::Real;
    for_each_vector<Real>(0, count, [&](int64_t i, auto lanes) {
      const auto sum = Format::read(source + i * source_size, from.dtype, lanes) + Real(offset);
      Format::write(target + i * target_size, to.dtype, sum, lanes);
    });
  };
  const bool needs_doubles = source_size == 8 || target_size == 8 || float(offset) != offset;
  needs_doubles ? add_in(Wide{}) : add_in(Fused{});
}

void add_into(const double* sums, double* totals, int64_t count) {
  for_each_vector<double>(0, count, [&](int64_t i, auto lanes) {
    add_to(totals + i, load<Doubles>(sums + i, lanes), lanes);
  });
}

void find_rstd(Scaling scaling, const double* m2, double* rstd, int64_t count) {
  for_each_vector<double>(0, count, [&](int64_t i, auto lanes) {
    store(rstd + i, rstd_of(scaling, load<Doubles>(m2 + i, lanes)), lanes);
  });
}

}  // namespace

void empty_into(float* recent, double* totals, int64_t count) {
  for_each_vector<float>(0, count, [&](int64_t i, auto lanes) {
    add_to(totals + i, load<Floats>(recent + i, lanes), lanes);
    store(recent + i, Floats{}, lanes);
  });
}

extern constexpr Kernels table{
    {&add, &moments, &normalize, &gradient_sums, &parameter_sums, &input_gradient},
    &general,
    run_in_lanes,
    transpose,
    convert,
    convert_and_add,
    find_peak,
    quantize,
    add_into,
    empty_into,
    find_rstd,
    weigh};

}  // namespace pynorm::cpu::PYNORM_ISA
