// Runs every CPU kernel without Python, on each instruction set, against the formulas.
#include <algorithm>
#include <cstdio>
#include <random>

#include "guarded.h"

namespace {

using pynorm::Activation;
using pynorm::DType;
using pynorm::Operator;

// x has shape (outer, length, inner). Axis 1 is the normalized one, or that of the channels.
struct Case {
  Operator op;
  std::vector<int64_t> shape;
  DType dtype, other_dtype;
  Activation activation = Activation::none;
  bool residual = false;
  double mean = 0.3, scale = 1;
};

bool per_channel(const Case& c) { return c.op >= Operator::group; }
bool centred(const Case& c) { return c.op != Operator::rms && c.op != Operator::l2; }
int64_t groups(const Case& c) { return c.shape[1] % 3 == 0 ? 3 : 1; }
int64_t parameter_of(const Case& c, int64_t i) { return i / c.shape[2] % c.shape[1]; }

int64_t statistic_of(const Case& c, int64_t i) {
  const int64_t length = c.shape[1], inner = c.shape[2], outer = i / inner / length;
  if (c.op == Operator::batch) return parameter_of(c, i);
  if (c.op == Operator::instance) return i / inner;
  if (c.op == Operator::group) return i / (inner * length / groups(c));
  return outer * inner + i % inner;
}

// The formulas are worked in Real.
template <class Real>
double worst_miss(const Case& c, Guard guard) {
  using Exact = std::vector<Real>;
  const std::vector<int64_t> length{c.shape[1]};
  Guarded x(c.shape, c.dtype, guard), y(c.shape, c.dtype, guard), dx(c.shape, c.dtype, guard);
  Guarded total(c.shape, c.dtype, guard), dy(c.shape, c.other_dtype, guard);
  Guarded weight(length, c.dtype, guard), bias(length, c.dtype, guard);
  Guarded dweight(length, c.dtype, guard), dbias(length, c.dtype, guard);
  std::mt19937 random(1);
  std::uniform_real_distribution<double> noise(-2, 2);
  const bool weighted = c.op != Operator::l2;
  for (int64_t i = 0; i < x.count; ++i) {
    x.set(i, c.scale * (c.mean + noise(random)));
    dy.set(i, noise(random));
  }
  for (int64_t i = 0; i < weight.count; ++i) {
    weight.set(i, weighted ? 1 + noise(random) / 4 : 1);
    bias.set(i, centred(c) ? noise(random) / 4 : 0);
  }

  pynorm::Norm norm(c.op);
  norm.axes = {1};
  norm.num_groups = groups(c);
  norm.activation = c.activation;
  const auto statistics = pynorm::statistics_shape(norm, x.array);
  Guarded mean(statistics, DType::float64, guard), rstd(statistics, DType::float64, guard);
  const Guarded& normalized = c.residual ? total : x;
  pynorm::Forward f;
  pynorm::Backward b;
  f.x = x.array, f.y = y.array, b.x = normalized.array, b.dy = dy.array, b.dx = dx.array;
  f.rstd = b.rstd = rstd.array;
  if (weighted) f.weight = b.weight = weight.array, b.dweight = dweight.array;
  if (centred(c)) f.bias = b.bias = bias.array, b.dbias = dbias.array, f.mean = b.mean = mean.array;
  if (c.residual) f.residual = b.dtotal = dy.array, f.total = total.array;
  pynorm::forward(norm, f);
  pynorm::backward(norm, b);

  const int64_t n = c.op == Operator::l2 ? 1 : x.count / rstd.count;
  Exact sum(rstd.count), squares(rstd.count), m1(rstd.count), m2(rstd.count);
  Exact exact_total(x.count), exact_y(x.count), exact_dx(x.count), standard(x.count), g(x.count);
  Exact exact_dweight(weight.count), exact_dbias(weight.count);
  auto for_each = [&](auto body) {
    for (int64_t i = 0; i < x.count; ++i) body(i, statistic_of(c, i), parameter_of(c, i));
  };
  auto inverse_deviation = [&](int64_t s) { return 1 / std::sqrt(squares[s] / n + norm.eps); };
  for_each([&](int64_t i, int64_t s, int64_t) { sum[s] += centred(c) ? normalized[i] : 0; });
  for_each([&](int64_t i, int64_t s, int64_t) {
    standard[i] = normalized[i] - sum[s] / n;
    squares[s] += standard[i] * standard[i];
  });
  Real largest_term = 0;
  for_each([&](int64_t i, int64_t s, int64_t p) {
    standard[i] *= inverse_deviation(s);
    Real z = standard[i] * weight[p] + bias[p], slope = 1;
    if (c.activation == Activation::relu) slope = y[i] > 0, z = std::max(z, Real{0});
    if (c.activation == Activation::silu) {
      const Real sigmoid = 1 / (1 + std::exp(-z));
      slope = sigmoid * (1 + z * (1 - sigmoid)), z *= sigmoid;
    }
    exact_y[i] = z;
    exact_total[i] = x[i] + dy[i];
    g[i] = dy[i] * slope * weight[p];
    m1[s] += centred(c) ? g[i] / n : 0;
    m2[s] += g[i] * standard[i] / n;
    exact_dweight[p] += dy[i] * slope * standard[i];
    exact_dbias[p] += dy[i] * slope;
    largest_term = std::max(largest_term, std::abs(dy[i] * weight[p] * inverse_deviation(s)));
  });
  for_each([&](int64_t i, int64_t s, int64_t) {
    exact_dx[i] = inverse_deviation(s) * (g[i] - m1[s] - standard[i] * m2[s]) + c.residual * dy[i];
  });

  // Terms of a parameter's gradient are about 1 in size, and dy is at most 2.
  const Real terms = std::max(2.0, x.count / weight.count / 200.0);
  return std::max({miss(y, exact_y, 0, false), miss(dx, exact_dx, largest_term, true),
                   c.residual ? miss(total, exact_total, 0, false) : 0,
                   weighted ? miss(dweight, exact_dweight, terms, true) : 0,
                   centred(c) ? miss(dbias, exact_dbias, terms, true) : 0});
}

std::vector<Case> all_cases() {
  std::vector<std::vector<int64_t>> shapes{{3, 9001, 1}, {2, 3, 9001}, {1100, 6, 3},
                                           {2, 1030, 5}, {6001, 3, 1}, {2, 601, 33}};
  for (int64_t width : {1, 2, 3, 7, 8, 9, 15, 16, 17, 33, 64, 70}) {
    shapes.push_back({19, width, 1});
    shapes.push_back({2, 6, width});
  }
  std::vector<Case> cases;
  for (DType dtype : {DType::float32, DType::float64, DType::float16, DType::bfloat16}) {
    for (Operator op : {Operator::layer, Operator::rms, Operator::l2, Operator::group,
                        Operator::instance, Operator::batch}) {
      for (const auto& shape : shapes) {
        const Case plain{op, shape, dtype, dtype};
        cases.push_back(plain);
        if (shape[0] * shape[1] * shape[2] > 2000) continue;
        auto variant = [&]() -> Case& { return cases.emplace_back(plain); };
        for (DType other : {DType::float64, DType::float16}) {
          Case& mixed = variant();
          mixed.other_dtype = other;
          mixed.residual = op == Operator::layer || op == Operator::rms;
        }
        if (dtype == DType::float32) variant().mean = 1e5;
        if (dtype == DType::float32 || dtype == DType::bfloat16) variant().scale = 1e30;
        if (op == Operator::layer || op == Operator::rms) variant().residual = true;
        if (per_channel(plain)) variant().activation = Activation::relu;
        if (per_channel(plain)) variant().activation = Activation::silu;
      }
    }
  }
  // Large enough to be written past the cache, in long and short rows that miss cache lines.
  cases.push_back(
      {Operator::rms, {135, 4001, 1}, DType::float32, DType::float32, Activation::none, true});
  cases.push_back({Operator::batch, {18, 400, 49}, DType::float64, DType::float64});
  return cases;
}

bool refuses_bad_arguments() {
  float values[6] = {};
  pynorm::Forward arrays;
  arrays.x = {values, DType::float32, {2, 3}};
  arrays.y = {values, DType::float32, {3, 2}};
  try {
    pynorm::forward(pynorm::Norm(), arrays);
  } catch (const std::invalid_argument& error) {
    return std::strstr(error.what(), "(2, 3)") != nullptr;
  }
  return false;
}

bool refuses_unknown_enumerators() {
  float values[4] = {};
  auto is_refused = [&](const char* words, auto spoil) {
    pynorm::Norm norm(Operator::instance);
    pynorm::Forward arrays;
    arrays.x = arrays.y = {values, DType::float32, {1, 2, 2}};
    spoil(norm, arrays.x);
    try {
      pynorm::forward(norm, arrays);
    } catch (const std::invalid_argument& error) {
      return std::strstr(error.what(), words) != nullptr;
    }
    return false;
  };
  return is_refused("op has the unknown value 99",
                    [](auto& norm, auto&) { norm.op = Operator(99); }) &&
         is_refused("activation has",
                    [](auto& norm, auto&) { norm.activation = Activation(99); }) &&
         is_refused("eps_mode has",
                    [](auto& norm, auto&) { norm.eps_mode = pynorm::EpsMode(-1); }) &&
         is_refused("x has the unknown dtype", [](auto&, auto& x) { x.dtype = DType(99); });
}

}  // namespace

int main() {
  pynorm::set_num_threads(2);
  int passed = 0, failed = 0;
  ++(refuses_bad_arguments() ? passed : failed);
  ++(refuses_unknown_enumerators() ? passed : failed);
  for (const std::string& isa : pynorm::available_isas()) {
    std::printf("%s\n", isa.c_str());
    pynorm::set_isa(isa);
    for (const Case& c : all_cases()) {
      const auto run = c.dtype == DType::float64 ? worst_miss<long double> : worst_miss<double>;
      const double share = std::max(run(c, Guard::before), run(c, Guard::after));
      ++(share <= 1 ? passed : failed);
      if (share <= 1) continue;
      std::printf(
          "  %g times the bound: operator %d, (%d, %d, %d), dtypes %d and %d, activation %d, "
          "residual %d, mean %g, scale %g\n",
          share, int(c.op), int(c.shape[0]), int(c.shape[1]), int(c.shape[2]), int(c.dtype),
          int(c.other_dtype), int(c.activation), c.residual, c.mean, c.scale);
    }
  }
  std::printf("%d passed, %d failed\n", passed, failed);
  return failed != 0;
}
