// Runs masks, segments, moments and given statistics on each instruction set and between guard
// pages, and counts their scratch memory. The oracle sums each statistic's values one by one.
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <random>

#include "guarded.h"

namespace {

using namespace pynorm;
using Shape = std::vector<int64_t>;
using Exact = std::vector<double>;

struct Case {
  const char* name;
  Operator op;
  Shape shape, mask_shape;
  std::vector<int32_t> offsets;
  std::function<int64_t(int64_t)> statistic_of, flag_of;  // an element
};

const Case kCases[] = {
    {"rows with gaps",
     Operator::layer,
     {5, 77},
     {5, 77},
     {},
     [](int64_t i) { return i / 77; },
     [](int64_t i) { return i; }},
    {"a padded batch",
     Operator::batch,
     {4, 3, 41},
     {4, 1, 41},
     {},
     [](int64_t i) { return i / 41 % 3; },
     [](int64_t i) { return i / 123 * 41 + i % 41; }},
    {"columns with gaps",
     Operator::batch,
     {2000, 37},
     {2000, 37},
     {},
     [](int64_t i) { return i % 37; },
     [](int64_t i) { return i; }},
    {"segments",
     Operator::instance,
     {30, 35},
     {30, 1},
     {0, 11, 11, 30},
     [](int64_t i) { return (i / 35 < 11 ? 0 : 70) + i % 35; },
     [](int64_t i) { return i / 35; }},
};

// The largest error of any result, as a share of its bound.
double worst_miss(const Case& c, DType dtype, Guard guard) {
  Guarded x(c.shape, dtype, guard), dy(c.shape, dtype, guard), y(c.shape, dtype, guard),
      again(c.shape, dtype, guard), dx(c.shape, dtype, guard),
      where(c.mask_shape, DType::boolean, guard),
      segments({std::max<int64_t>(c.offsets.size(), 1)}, DType::int32, guard);
  std::mt19937 random(1);
  std::normal_distribution<double> normal(3, 1);
  bool* const flags = static_cast<bool*>(where.array.data);
  std::generate_n(flags, where.count, [&] { return random() % 4 > 0; });
  std::copy(c.offsets.begin(), c.offsets.end(), static_cast<int32_t*>(segments.array.data));
  auto each_value = [&](auto visit) {
    for (int64_t i = 0; i < x.count; ++i) {
      if (flags[c.flag_of(i)]) visit(i, c.statistic_of(i));
    }
  };
  each_value([&](int64_t i, int64_t) { x.set(i, normal(random)), dy.set(i, normal(random)); });

  Norm norm(c.op);
  Forward f;
  f.x = x.array, f.where = where.array;
  if (!c.offsets.empty()) f.segments = segments.array;
  const Shape shape = statistics_shape(norm, f.x, f.segments);
  Guarded count(shape, DType::float64, guard), mean(shape, DType::float64, guard),
      rstd(shape, DType::float64, guard);
  Forward moments = f, given = f;
  f.y = y.array;
  forward(norm, f);
  moments.count = count.array, moments.mean = mean.array, moments.rstd = rstd.array;
  forward(norm, moments);
  Backward b;
  b.dy = dy.array, b.x = f.x, b.mean = mean.array, b.rstd = rstd.array, b.dx = dx.array;
  b.where = f.where, b.segments = f.segments;
  backward(norm, b);
  norm.training = false;
  given.given_mean = mean.array, given.given_rstd = rstd.array, given.y = again.array;
  forward(norm, given);

  Exact n(count.count), centre(n), variance(n), mean_g(n), mean_gx(n), standard(x.count),
      slope(x.count);
  each_value([&](int64_t, int64_t s) { ++n[s]; });
  each_value([&](int64_t i, int64_t s) { centre[s] += x[i] / n[s], mean_g[s] += dy[i] / n[s]; });
  each_value([&](int64_t i, int64_t s) { variance[s] += std::pow(x[i] - centre[s], 2) / n[s]; });
  auto scaled = [&](double v, int64_t s) { return v / std::sqrt(variance[s] + norm.eps); };
  each_value([&](int64_t i, int64_t s) {
    standard[i] = scaled(x[i] - centre[s], s), mean_gx[s] += dy[i] * standard[i] / n[s];
  });
  each_value([&](int64_t i, int64_t s) {
    slope[i] = scaled(dy[i] - mean_g[s] - standard[i] * mean_gx[s], s);
  });
  return std::max({miss(y, standard, 0, false), miss(again, standard, 0, false),
                   miss(dx, slope, 0, true), miss(count, n, 0, false)});
}

struct CountingAllocator final : Allocator {
  void* allocate(size_t size) override {
    bytes += size;
    return std::aligned_alloc(64, (size + 63) / 64 * 64);
  }
  void release(void* block) noexcept override { std::free(block); }

  size_t bytes = 0;
};

// A tile of a larger array, under a mask that is broadcast already and has to be gathered.
bool copies_x_or_expands_the_mask() {
  std::vector<float> whole(16 * 64 * 600, 1), weight(64, 1);
  std::vector<char> flags(1024, 1);
  Forward f;
  f.x = f.y = {whole.data(), DType::float32, {16, 64, 512}, {64 * 600, 600, 1}};
  f.where = {flags.data(), DType::boolean, {16, 64, 512}, {0, 0, 2}};
  f.weight = {weight.data(), DType::float32, {64}};
  CountingAllocator allocator;
  forward(Norm(Operator::batch), f, {nullptr, 0, nullptr, &allocator});
  return allocator.bytes > 16 * 64 * 512 / 10;
}

}  // namespace

int main() {
  set_num_threads(2);
  int failed = copies_x_or_expands_the_mask();
  for (const std::string& isa : available_isas()) {
    set_isa(isa);
    for (const Case& c : kCases) {
      for (DType dtype : {DType::float32, DType::float64, DType::float16, DType::bfloat16}) {
        const double share =
            std::max(worst_miss(c, dtype, Guard::before), worst_miss(c, dtype, Guard::after));
        if (share <= 1) continue;
        std::printf("%s, %s, dtype %d: %g of the bound\n", isa.c_str(), c.name, int(dtype), share);
        ++failed;
      }
    }
  }
  std::printf("%d failed\n", failed);
  return failed != 0;
}
