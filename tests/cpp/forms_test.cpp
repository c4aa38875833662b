// Runs every fused form on the CPU, on each instruction set and between guard pages, and counts its
// scratch memory. The oracle is a plain float64 norm, which kernels_test.cpp checks, with the
// stages written out around it.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>

#include "guarded.h"

namespace {

using pynorm::Activation;
using pynorm::DType;
using pynorm::Operator;
using Exact = std::vector<double>;
using Shape = std::vector<int64_t>;

enum Stage : unsigned {
  per_sample = 1,  // the parameters vary along axis 0
  per_token = 2,   // and along every axis
  residual = 4,
  skip = 8,
  gate = 16,
  gate_first = 32,
  mixed = 64,  // y and total have another dtype than x
  int8 = 128,
  float8 = 256,
  blocks = 512,
  per_statistic = 1024,
};

struct Form {
  const char* name;
  Operator op;
  unsigned stages;
  Activation activation = Activation::none;

  bool has(unsigned any) const { return stages & any; }
};

constexpr Form kForms[] = {
    {"AdaLN", Operator::layer, per_sample},
    {"AdaLN per token", Operator::layer, per_token},
    {"a gain per statistic", Operator::layer, per_statistic},
    {"RMS norm and SiLU", Operator::rms, 0, Activation::silu},
    {"residual and LeakyReLU", Operator::layer, residual | per_sample, Activation::leaky_relu},
    {"mixed stream", Operator::rms, residual | mixed},
    {"gate", Operator::rms, gate},
    {"gate first", Operator::rms, gate | gate_first | mixed},
    {"int8", Operator::rms, int8},
    {"float8 in blocks", Operator::layer, float8 | blocks | residual},
    {"modulated group norm", Operator::group, per_sample, Activation::silu},
    {"skip and GELU", Operator::instance, skip | mixed, Activation::gelu},
    {"LeakyReLU", Operator::instance, 0, Activation::leaky_relu},
    {"skip and ReLU", Operator::batch, skip, Activation::relu},
};

struct CountingAllocator final : pynorm::Allocator {
  void* allocate(size_t size) override {
    bytes += size;
    return std::aligned_alloc(64, (size + 63) / 64 * 64);
  }
  void release(void* block) noexcept override { std::free(block); }

  size_t bytes = 0;
};

constexpr double kSlope = 0.25;

struct Activated {
  double value, slope;
};

Activated activate(Activation activation, double z) {
  if (activation == Activation::none) return {z, 1};
  // The slopes of these two follow from the result.
  if (activation == Activation::relu) return {std::max(z, 0.0), 1};
  if (activation == Activation::leaky_relu) return {z > 0 ? z : kSlope * z, 1};
  if (activation == Activation::silu) {
    const double sigmoid = 1 / (1 + std::exp(-z));
    return {z * sigmoid, sigmoid * (1 + z * (1 - sigmoid))};
  }
  const double cdf = std::erfc(-z / std::sqrt(2)) / 2;
  return {z * cdf, cdf + z * std::exp(-z * z / 2) / std::sqrt(2 * M_PI)};
}

// The worst distance of q * scale from y, as a share of the half step that rounding may take.
double quantized_miss(const Guarded& q, const Guarded& scale, const Exact& y) {
  const bool is_int8 = q.array.dtype == DType::int8;
  const int64_t block = q.count / scale.count;
  double worst = 0;
  for (int64_t i = 0; i < q.count; i += block) {
    double peak = 0;
    for (int64_t j = i; j < i + block; ++j) peak = std::max(peak, std::abs(y[j]));
    const double unit = scale[i / block], slack = 1e-5;  // y's own error
    if (!(std::abs(unit * (is_int8 ? 127 : 448) - peak) <= slack)) return INFINITY;
    for (int64_t j = i; j < i + block; ++j) {
      const double step = is_int8 ? 1 : std::ldexp(1, std::max(std::ilogb(y[j] / unit), -6) - 3);
      if (std::isnan(q[j])) return INFINITY;
      worst = std::max(worst, (std::abs(q[j] * unit - y[j]) - slack) / (step * unit / 2));
    }
  }
  return worst;
}

// Axis 1 of `shape` is the normalized one, or that of the channels.
class Call {
 public:
  Call(const Form& form, const Shape& shape, DType dtype, Guard guard)
      : form_(form), shape_(shape), dtype_(dtype), guard_(guard), norm_(form.op) {
    norm_.axes = {1};
    norm_.num_groups = shape[1] % 3 == 0 ? 3 : 1;
    plain_ = norm_;
    norm_.activation = form.activation;
    norm_.gate_first = form.has(gate_first);
    norm_.weight_offset = 1;
    norm_.negative_slope = kSlope;
    if (form.has(mixed)) norm_.dtype = norm_.total_dtype = other_dtype();
    if (form.has(int8 | float8)) norm_.dtype = form.has(int8) ? DType::int8 : DType::float8_e4m3fn;
    if (form.has(blocks)) norm_.block = shape[1] / norm_.num_groups;
  }

  // As a share of the bounds.
  double worst_miss() {
    const DType total_dtype = form_.has(residual) ? norm_.total_dtype.value_or(dtype_) : dtype_;
    Guarded x = noise(shape_, dtype_), other = noise(shape_, total_dtype);
    Guarded weight = noise(parameter_shape(), dtype_), bias = noise(parameter_shape(), dtype_);
    Guarded y(shape_, norm_.dtype.value_or(dtype_), guard_), total(shape_, total_dtype, guard_);
    Guarded scale({shape_[0], shape_[1] / norm_.block.value_or(shape_[1])}, DType::float32, guard_);
    const Shape statistics = pynorm::statistics_shape(norm_, x.array);
    Guarded mean(statistics, DType::float64, guard_), rstd(statistics, DType::float64, guard_);
    const bool has_bias = !form_.has(gate);

    pynorm::Forward f;
    f.x = x.array, f.weight = weight.array, f.y = y.array, f.rstd = rstd.array;
    if (has_bias) f.bias = bias.array;
    if (form_.op != Operator::rms) f.mean = mean.array;
    if (form_.has(residual)) f.residual = other.array, f.total = total.array;
    if (form_.has(skip)) f.skip = other.array;
    if (form_.has(gate)) f.gate = other.array;
    if (form_.has(int8 | float8)) f.scale = scale.array;
    pynorm::forward(norm_, f, {nullptr, 0, nullptr, &scratch});

    const Guarded& stored = form_.has(residual) ? total : x;
    const int64_t count = x.count;
    auto gate_at = [&](int64_t i, bool is_here) {
      return form_.has(gate) && is_here ? activate(Activation::silu, other[i]) : Activated{1, 0};
    };
    auto weight_at = [&](int64_t i) { return weight[parameter_of(i)] + norm_.weight_offset; };
    Exact input(count), standard(count), z(count), exact_y(count), exact_total(count);
    for (int64_t i = 0; i < count; ++i) input[i] = stored[i] * gate_at(i, norm_.gate_first).value;
    Exact exact_mean(mean.count), exact_rstd(rstd.count);
    pynorm::Forward plain;
    plain.x = view(input, x), plain.y = view(standard, x), plain.rstd = view(exact_rstd, rstd);
    if (f.mean) plain.mean = view(exact_mean, mean);
    pynorm::forward(plain_, plain);
    for (int64_t i = 0; i < count; ++i) {
      z[i] = standard[i] * weight_at(i) + has_bias * bias[parameter_of(i)];
      z[i] += form_.has(skip) * other[i];
      exact_y[i] = activate(form_.activation, z[i]).value * gate_at(i, !norm_.gate_first).value;
      exact_total[i] = x[i] + other[i];
    }
    const double of_total = f.total ? miss(total, exact_total, 0, false, dtype_) : 0;
    if (f.scale) return std::max(of_total, quantized_miss(y, scale, exact_y));

    Guarded dy = noise(shape_, y.array.dtype), dx(shape_, total_dtype, guard_);
    Guarded dother(shape_, f.total ? dtype_ : other.array.dtype, guard_);
    Guarded dweight(parameter_shape(), dtype_, guard_), dbias(parameter_shape(), dtype_, guard_);
    pynorm::Backward b;
    b.dy = dy.array, b.x = stored.array, b.mean = f.mean, b.rstd = f.rstd;
    b.weight = f.weight, b.bias = f.bias, b.skip = f.skip, b.gate = f.gate;
    b.dx = dx.array, b.dweight = dweight.array;
    if (has_bias) b.dbias = dbias.array;
    if (form_.has(residual | skip | gate))
      (f.skip ? b.dskip : f.gate ? b.dgate : b.dx_copy) = dother.array;
    pynorm::backward(norm_, b, {nullptr, 0, nullptr, &scratch});

    Exact dz(count), g(count), dinput(count), exact_dx(count), exact_dother(count);
    Exact exact_dweight(weight.count), exact_dbias(bias.count);
    for (int64_t i = 0; i < count; ++i) {
      dz[i] = dy[i] * activate(form_.activation, z[i]).slope;
      if (form_.activation == Activation::relu && y[i] <= 0) dz[i] = 0;
      if (form_.activation == Activation::leaky_relu && y[i] <= 0) dz[i] *= kSlope;
      dz[i] *= gate_at(i, !norm_.gate_first).value;
      g[i] = dz[i] * weight_at(i);
      exact_dweight[parameter_of(i)] += dz[i] * standard[i];
      exact_dbias[parameter_of(i)] += dz[i];
    }
    pynorm::Backward back;
    back.dy = view(g, x), back.x = plain.x, back.mean = plain.mean, back.rstd = plain.rstd;
    back.dx = view(dinput, x);
    pynorm::backward(plain_, back);
    for (int64_t i = 0; i < count; ++i) {
      exact_dx[i] = dinput[i] * gate_at(i, norm_.gate_first).value;
      const double dfactor = norm_.gate_first ? dinput[i] * x[i] : dy[i] * z[i];
      exact_dother[i] = f.skip ? dz[i] : f.gate ? dfactor * gate_at(i, true).slope : exact_dx[i];
    }

    const DType narrow = dtype_ == DType::float64 ? total_dtype : dtype_;
    // The sizes of the gradients' terms, given that the noise is about 1.
    const double of_x = *std::max_element(exact_rstd.begin(), exact_rstd.end());
    const double of_parameter = std::max(2.0, count / weight.count / 200.0);
    return std::max(
        {of_total, miss(y, exact_y, 0, false, narrow), miss(dx, exact_dx, of_x, true, narrow),
         miss(dweight, exact_dweight, of_parameter, true, narrow),
         has_bias ? miss(dbias, exact_dbias, of_parameter, true, narrow) : 0,
         form_.has(residual | skip | gate) ? miss(dother, exact_dother, of_x, true, narrow) : 0});
  }

  CountingAllocator scratch;

 private:
  DType other_dtype() const { return dtype_ == DType::float32 ? DType::float16 : DType::float32; }

  Shape parameter_shape() const {
    if (form_.has(per_token)) return shape_;
    if (!form_.has(per_sample | per_statistic)) return {shape_[1]};
    Shape shape = shape_;
    if (form_.has(per_statistic)) shape[1] = 1;
    if (form_.has(per_sample)) std::fill(shape.begin() + 2, shape.end(), 1);
    return shape;
  }

  int64_t parameter_of(int64_t i) const {
    const int64_t inner = shape_.size() == 2 ? 1 : shape_[2], place = i / inner;
    if (form_.has(per_statistic)) return place / shape_[1] * inner + i % inner;
    return form_.has(per_token) ? i : form_.has(per_sample) ? place : place % shape_[1];
  }

  Guarded noise(const Shape& shape, DType dtype) {
    Guarded array(shape, dtype, guard_);
    for (int64_t i = 0; i < array.count; ++i) array.set(i, random_() * 0x1p-30 - 2);
    return array;
  }

  static pynorm::Array view(Exact& values, const Guarded& model) {
    pynorm::Array array = model.array;
    array.data = values.data(), array.dtype = DType::float64;
    return array;
  }

  const Form& form_;
  Shape shape_;
  DType dtype_;
  Guard guard_;
  pynorm::Norm norm_, plain_;
  std::mt19937 random_{1};
};

bool applies(const Form& form, const Shape& shape) {
  return shape.size() == 2 || !form.has(int8 | float8);
}

int wrong_results() {
  std::vector<Shape> shapes{{2, 2103}, {1, 3, 701}, {70, 6, 3}};
  for (int64_t width : {3, 8, 9, 17, 32, 35}) {
    shapes.push_back({5, 2 * width});
    shapes.push_back({2, 6, width});
  }
  int failed = 0;
  for (const Form& form : kForms) {
    for (DType dtype : {DType::float32, DType::float64, DType::float16, DType::bfloat16}) {
      for (const Shape& shape : shapes) {
        if (!applies(form, shape)) continue;
        const double share = std::max(Call(form, shape, dtype, Guard::before).worst_miss(),
                                      Call(form, shape, dtype, Guard::after).worst_miss());
        if (share <= 1) continue;
        std::printf("  %g times the bound: %s, dtype %d, %d by %d\n", share, form.name, int(dtype),
                    int(shape[0]), int(shape[1]));
        ++failed;
      }
    }
  }
  return failed;
}

// Both directions together must take less than half of what one 16-bit copy of x would.
int full_size_temporaries() {
  int failed = 0;
  for (const Form& form : kForms) {
    const bool has_rows = form.op < Operator::group && !form.has(per_sample);
    const Shape shape = has_rows ? Shape{1024, 256} : Shape{2, 96, 1366};
    Call call(form, shape, DType::bfloat16, Guard::after);
    const double share = call.worst_miss();
    if (share <= 1 && call.scratch.bytes < 1024 * 256) continue;
    std::printf("  %s: %zu bytes of scratch, %g times the bound\n", form.name, call.scratch.bytes,
                share);
    ++failed;
  }
  return failed;
}

// Each is a stage that the operator lacks. The call must say so, and leave y as it was.
int ignored_stages() {
  using pynorm::Forward;
  using pynorm::Norm;
  const struct {
    const char* name;
    Operator op;
    void (*set)(Norm&, Forward&);
  } spoilt[] = {
      {"activation", Operator::l2, [](Norm& n, Forward&) { n.activation = Activation::relu; }},
      {"eps_mode", Operator::rms, [](Norm& n, Forward&) { n.eps_mode = pynorm::EpsMode::max; }},
      {"skip", Operator::layer, [](Norm&, Forward& f) { f.skip = f.x; }},
      {"gate", Operator::batch, [](Norm&, Forward& f) { f.gate = f.x; }},
      {"gate", Operator::rms,
       [](Norm& n, Forward& f) { n.activation = Activation::silu, f.gate = f.x; }},
  };
  int failed = 0;
  for (const auto& [name, op, set] : spoilt) {
    float x[] = {1, 2, 3, 5}, y[] = {7, 7, 7, 7};
    Norm norm(op);
    Forward f;
    f.x = {x, DType::float32, {2, 2}}, f.y = {y, DType::float32, {2, 2}};
    set(norm, f);
    try {
      pynorm::forward(norm, f);
    } catch (const std::invalid_argument& error) {
      if (std::strstr(error.what(), name) && std::count(y, y + 4, 7) == 4) continue;
    }
    std::printf("  operator %d does not refuse %s\n", int(op), name);
    ++failed;
  }
  return failed;
}

}  // namespace

int main() {
  pynorm::set_num_threads(2);
  int failed = full_size_temporaries() + ignored_stages();
  for (const std::string& isa : pynorm::available_isas()) {
    std::printf("%s\n", isa.c_str());
    pynorm::set_isa(isa);
    failed += wrong_results();
  }
  std::printf("%d failed\n", failed);
  return failed != 0;
}
