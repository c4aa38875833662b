// The forward and backward kernels for short statistics, with one statistic per vector lane. See
// lane_tile.h.
//
// V is Floats, or Pair for float64 and for the lanes whose statistics leave float32's range.
#include "coefficients.h"
#include "dispatch.h"

namespace pynorm::cpu::PYNORM_ISA {
namespace {

using Pair = Bundle<Doubles, 2>;  // as many lanes as Floats has
using Marks = Bundle<Mask, 2>;
constexpr Several<2> kBoth;
constexpr int kStep = kLanes<float>;
constexpr int64_t kMostAdditions = 32;  // in float32, before the moments move to float64
static_assert(kLaneGrain % kStep == 0);

Pair widen(Floats v) { return {to_doubles(low_half(v)), to_doubles(high_half(v))}; }
Pair widen(Pair v) { return v; }

template <class V>
V narrow(Pair v) {
  if constexpr (std::is_same_v<V, Pair>) {
    return v;
  } else {
    return to_floats(v.parts[0], v.parts[1]);
  }
}

bool any_of(Marks marks) { return any(marks.parts[0] | marks.parts[1]); }

Pair choose(Marks marks, Pair marked, Pair other) {
  return partwise([](Mask m, Doubles a, Doubles b) { return m ? a : b; }, marks, marked, other);
}

template <class V>
V read(LaneArray array, int64_t index) {
  const char* from = array.data + index * size_of_float(array.dtype);
  if (array.dtype == DType::float64) return narrow<V>(load<Doubles>(from, kBoth));
  if constexpr (std::is_same_v<V, Pair>) {
    return widen(load_floats(from, array.dtype, Full{}));
  } else {
    return load_floats(from, array.dtype, Full{});
  }
}

// With `only`, the other lanes keep what they hold.
template <class V>
void write(LaneArray array, int64_t index, V v, [[maybe_unused]] const Marks* only = nullptr) {
  char* to = array.data + index * size_of_float(array.dtype);
  if constexpr (std::is_same_v<V, Pair>) {
    if (only) v = choose(*only, v, read<Pair>(array, index));
    if (array.dtype != DType::float64) return write(array, index, narrow<Floats>(v));
  } else {
    if (array.dtype != DType::float64) return store_floats(to, array.dtype, v, Full{}, false);
  }
  store(to, widen(v), kBoth);
}

// Each advance() prefetches as many values as read() loads. The addresses need not be valid.
class Prefetcher {
 public:
  Prefetcher(Upcoming upcoming, DType dtype)
      : upcoming_(upcoming), step_(kStep * size_of_float(dtype)) {}

  void advance() {
    prefetch(upcoming_.start, done_);
    if ((done_ += step_) < end_) return;
    done_ = (end_ += upcoming_.stride) - upcoming_.run_bytes;
  }

 private:
  Upcoming upcoming_;
  int64_t step_, done_ = 0, end_ = upcoming_.run_bytes;
};

struct Prefetchers {
  explicit Prefetchers(const LaneTile& tile)
      : x(tile.next_x, tile.arrays[kX].dtype),
        dy(tile.next_dy, tile.arrays[kDy].dtype),
        out(tile.target, tile.arrays[tile.arrays[kDy].data ? kDx : kY].dtype) {}

  Prefetcher x, dy, out;
};

// x̂ from x, with the mean in two parts as in coefficients.h.
template <class V>
struct Standardizer {
  Standardizer(Pair mean, Pair rstd)
      : centre(narrow<V>(mean)),
        slope(narrow<V>(rstd)),
        intercept(narrow<V>((widen(centre) - mean) * rstd)),
        too_wide(partwise([](Doubles m, Doubles r) { return is_too_large(m) | is_out_of_range(r); },
                          mean, rstd)) {}

  V operator()(V x) const { return fma(x - centre, slope, intercept); }

  V centre, slope, intercept;
  Marks too_wide;
};

// One group of a tile. Its methods take kStep statistics, from `lane` on.
template <class V, Stages kHas>
class Group {
 public:
  using Real = std::conditional_t<std::is_same_v<V, Pair>, double, float>;

  Group(const LaneTile& tile, int64_t group)
      : tile_(tile),
        stages_(tile.pipeline),
        count_(tile.runs * tile.run),
        means_(tile.mean + group * tile.lanes),
        rstds_(tile.rstd + group * tile.lanes),
        values_(reinterpret_cast<Value*>(static_cast<char*>(tile.memory) + kBegin)) {
    static_assert(kBegin + sizeof(Value[kMostLaneValues]) <= kEnd);
    Value* value = values_;
    for (int64_t run = 0; run < tile.runs; ++run) {
      for (int64_t i = 0; i < tile.run; ++i, ++value) {
        const int64_t row = (run * tile.groups + group) * tile.run + i;
        value->index = row * tile.lanes;
        value->weight_index = tile.weight.index[row], value->bias_index = tile.bias.index[row];
        value->weight = static_cast<Real>(tile.weight.values[value->weight_index]);
        value->bias = static_cast<Real>(tile.bias.values[value->bias_index]);
        if (tile.weight.gradient) value->dweight = value->dbias = V{};
      }
    }
  }

  // Leaves m2 in place of rstd. The centre is the mean as V can hold it, which for a constant is
  // exact.
  Marks find_moments(int64_t lane, Prefetchers& ahead, const Marks* only) const {
    const double share = tile_.scaling.centred ? tile_.scaling.factor : 0;
    V centre{};
    if (tile_.scaling.centred) {
      const V first = get(kX, values_->index + lane);
      for_each_value(lane, [&](Value&, int64_t i) { centre = centre + (get(kX, i) - first); });
      centre = first + centre * static_cast<Real>(share);
    }
    Pair sum{}, m2{}, mean{};
    for (int64_t k = 0; k < count_;) {
      V recent_sum{}, recent_squares{};
      for (const int64_t end = smaller(k + kMostAdditions, count_); k < end; ++k) {
        ahead.x.advance();
        const V d = normalized(values_[k].index + lane) - centre;
        recent_sum = recent_sum + d, recent_squares = fma(d, d, recent_squares);
      }
      sum = sum + widen(recent_sum), m2 = m2 + widen(recent_squares);
    }
    if (tile_.scaling.centred) {
      const Pair rest = sum * share;
      mean = widen(centre) + rest, m2 = Math<double>::at_least(m2 - sum * rest, 0);
    }
    write({reinterpret_cast<char*>(means_), DType::float64}, lane, mean, only);
    write({reinterpret_cast<char*>(rstds_), DType::float64}, lane, m2, only);
    const double least = (kSmallest - tile_.negligible_variance) * static_cast<double>(count_);
    return partwise([&](Doubles v) { return ~(v < __builtin_inf()) | (v < least); }, m2);
  }

  void find_rstd() const {
    const Scaling scaling = tile_.scaling;
    for (int64_t i = 0, lanes = tile_.lanes; i < lanes; ++i) rstds_[i] = scaling.rstd(rstds_[i]);
  }

  Marks normalize(int64_t lane, Prefetchers& ahead, const Marks* only) const {
    const Standardizer<V> standard(load<Doubles>(means_ + lane, kBoth),
                                   load<Doubles>(rstds_ + lane, kBoth));
    for_each_value(lane, [&](Value& value, int64_t i) {
      ahead.out.advance();
      const V z = affine_of(standard(normalized(i)), value, lane);
      const V y = stages_.epilogue(z, [&] { return get(kSkip, i); }, [&] { return gate_at(i); });
      write(tile_.arrays[kY], i, y, only);
    });
    return standard.too_wide;
  }

  // If any lane leaves float32's range, the float64 retry adds the parameters' terms of all lanes.
  Marks backward(int64_t lane, Prefetchers& ahead, const Marks* only) const {
    const Pair rstd = load<Doubles>(rstds_ + lane, kBoth);
    const Standardizer<V> standard(load<Doubles>(means_ + lane, kBoth), rstd);
    V sum_g{}, sum_gx{};
    for_each_value(lane, [&](Value& value, int64_t i) {
      ahead.x.advance(), ahead.out.advance();
      Gate<V> gate{};
      if (stages_.has(kGates)) gate = gate_at(i);
      auto opened = [&] { return gate; };
      V x = stages_.prologue(get(kX, i), opened);
      if (!stages_.has(Stages::from_output)) x = standard(x);
      V z = affine_of(x, value, lane), skip = stages_.has(Stages::skip) ? get(kSkip, i) : V{};
      if constexpr (std::is_same_v<V, Pair>) {
        if (only && stages_.has(kKinkedActivations)) {
          z = choose(standard.too_wide, z, affine_in_floats(value, lane));
        }
      }
      const V dz =
          stages_.epilogue_adjoint(get(kDy, i), [&] { return z; }, [&] { return skip; }, opened);
      const V g = affine_adjoint(dz, weight_of(value, lane));
      sum_g = sum_g + g, sum_gx = fma(g, x, sum_gx);
      value.standard = x, value.dz = dz;
    });
    auto is_too_wide = [](Mask marks, Doubles a, Doubles b) {
      return marks | ~(magnitude(a) + magnitude(b) < kLargest);
    };
    const Marks too_wide = partwise(is_too_wide, standard.too_wide, widen(sum_g), widen(sum_gx));
    const bool sums = tile_.weight.gradient && (sizeof(Real) == 8 || !any_of(too_wide));

    const Scaling& scaling = tile_.scaling;
    const V gain = standard.slope * static_cast<Real>(scaling.dx_gain(1.0));
    const V mean_g = sum_g * static_cast<Real>(scaling.mean_g(1.0));
    V mean_gx = sum_gx * static_cast<Real>(scaling.factor);
    if (scaling.clamped) {  // as Scaling::mean_gx
      const Marks is_clamped = partwise([&](Doubles r) { return r >= 1 / scaling.eps; }, rstd);
      mean_gx = narrow<V>(choose(is_clamped, Pair{}, widen(mean_gx)));
    }
    for_each_value(lane, [&](Value& value, int64_t i) {
      ahead.dy.advance();
      const V x = value.standard, dz = value.dz;
      if (sums) add_parameter_terms(value, lane, x, dz);
      V dx = gain * (affine_adjoint(dz, weight_of(value, lane)) - fma(x, mean_gx, mean_g));
      if (tile_.arrays[kDtotal].data) dx = pynorm::add(dx, get(kDtotal, i));
      if (stages_.has(Stages::copy_dx)) put(kDxCopy, i, dx, only);
      if (stages_.has(Stages::skip)) put(kDskip, i, dz, only);
      if (stages_.has(kGates)) {
        const auto both = stages_.gate_adjoint(gate_at(i), get(kX, i), affine_of(x, value, lane),
                                               get(kDy, i), dx);
        put(kDgate, i, both.dgate, only), dx = both.dx;
      }
      put(kDx, i, dx, only);
    });
    return too_wide;
  }

  void add_parameter_sums() const {
    if (!tile_.weight.gradient || has_own_parameters()) return;
    auto total = [](V v) {
      return fold_lanes(sum_of_parts(widen(v)), [](auto a, auto b) { return a + b; });
    };
    for_each_value(0, [&](Value& value, int64_t) {
      tile_.weight.gradient[value.weight_index] += total(value.dweight);
      tile_.bias.gradient[value.bias_index] += total(value.dbias);
    });
  }

 private:
  // The float32 and float64 Groups use separate parts of the thread's memory.
  static constexpr int64_t kBorder = kLaneMemory / 8 * 3;
  static constexpr int64_t kBegin = sizeof(Real) == 4 ? 0 : kBorder,
                           kEnd = sizeof(Real) == 4 ? kBorder : kLaneMemory;

  // One of a statistic's values, in all the lanes.
  struct Value {
    V standard, dz, dweight, dbias;
    int64_t index;
    int32_t weight_index, bias_index;
    Real weight, bias;
  };

  V get(LaneOperand which, int64_t i) const { return read<V>(tile_.arrays[which], i); }

  // Writes or accumulates a gradient, if it is wanted.
  void put(LaneOperand which, int64_t i, V v, const Marks* only) const {
    const LaneArray& array = tile_.arrays[which];
    if (array.earlier) v = v + read<V>({array.earlier, array.dtype}, i);
    if (array.data) write(array, i, v, only);
  }

  Gate<V> gate_at(int64_t i) const { return stages_.open(get(kGate, i)); }
  V normalized(int64_t i) const {
    return stages_.prologue(get(kX, i), [&] { return gate_at(i); });
  }

  bool has_own_parameters() const { return stages_.has(Stages::parameters_per_statistic); }

  // A parameter's value, which is `shared` unless each lane has its own.
  template <class W>
  W in_lanes(const LaneParameter& parameter, int64_t index, int64_t lane, Real shared) const {
    if (has_own_parameters()) {
      return narrow<W>(load<Doubles>(parameter.values + index * tile_.lanes + lane, kBoth));
    }
    if constexpr (std::is_same_v<W, Pair>) {
      return {splat(shared), splat(shared)};
    } else {
      return splat(static_cast<float>(shared));
    }
  }

  template <class W = V>
  W weight_of(const Value& value, int64_t lane) const {
    return in_lanes<W>(tile_.weight, value.weight_index, lane, value.weight);
  }

  template <class W>
  W affine_of(W standard, const Value& value, int64_t lane) const {
    return affine<Math<Real>>(standard, weight_of<W>(value, lane),
                              in_lanes<W>(tile_.bias, value.bias_index, lane, value.bias));
  }

  // The z that the forward pass computed in float32, in a lane that was within range then. ReLU's
  // backward pass must see the same sign. Adding a skip gives the same sign in either precision.
  Pair affine_in_floats(const Value& value, int64_t lane) const {
    const Standardizer<Floats> standard(load<Doubles>(means_ + lane, kBoth),
                                        load<Doubles>(rstds_ + lane, kBoth));
    return widen(
        affine_of(standard(read<Floats>(tile_.arrays[kX], value.index + lane)), value, lane));
  }

  void add_parameter_terms(Value& value, int64_t lane, V standard, V dz) const {
    if (has_own_parameters()) {
      add_whole(tile_.weight.gradient + value.weight_index * tile_.lanes + lane,
                widen(dz * standard));
      add_whole(tile_.bias.gradient + value.bias_index * tile_.lanes + lane, widen(dz));
    } else {
      value.dweight = fma(dz, standard, value.dweight), value.dbias = value.dbias + dz;
    }
  }

  template <class Body>
  void for_each_value(int64_t lane, Body body) const {
    for (Value* value = values_; value != values_ + count_; ++value)
      body(*value, value->index + lane);
  }

  const LaneTile& tile_;
  Pointwise<Math<Real>, kHas> stages_;
  int64_t count_;
  double *means_, *rstds_;
  Value* values_;
};

// Repeats a step in float64, for the lanes that its float32 run has marked as out of range.
template <class Step>
[[gnu::flatten, gnu::noinline]] void repeat_wide(const LaneTile& tile, int64_t index, int64_t lane,
                                                 Marks marks, Step step) {
  const Group<Pair, kFusedLaneStages> group(tile, index);
  Prefetchers ahead(tile);
  step(group, lane, ahead, &marks);
  group.add_parameter_sums();
}

template <class V, Stages kHas>
[[gnu::flatten, gnu::noinline]] void compute(const LaneTile& given) {
  LaneTile tile = given;  // a copy, which no store can alias
  Prefetchers ahead(tile);
  for (int64_t index = 0; index < tile.groups; ++index) {
    Group<V, kHas> group(tile, index);
    auto through_lanes = [&](auto step) {
      for (int64_t lane = 0; lane < tile.lanes; lane += kStep) {
        const Marks too_wide = step(group, lane, ahead, nullptr);
        if constexpr (std::is_same_v<V, Floats>) {
          if (any_of(too_wide)) repeat_wide(given, index, lane, too_wide, step);
        }
      }
    };
    if (tile.arrays[kDy].data) {
      through_lanes([](auto& g, auto&&... rest) { return g.backward(rest...); });
      group.add_parameter_sums();
    } else {
      through_lanes([](auto& g, auto&&... rest) { return g.find_moments(rest...); });
      group.find_rstd();
      through_lanes([](auto& g, auto&&... rest) { return g.normalize(rest...); });
    }
  }
}

// The sum must be rounded only once, so it is computed in float64 if any array is float64.
[[gnu::flatten]] void add_residual(LaneArray x, LaneArray residual, LaneArray total,
                                   int64_t count) {
  const bool wide = x.dtype == DType::float64 || residual.dtype == DType::float64 ||
                    total.dtype == DType::float64;
  for (int64_t i = 0; i < count; i += kStep) {
    wide ? write(total, i, pynorm::add(read<Pair>(x, i), read<Pair>(residual, i)))
         : write(total, i, pynorm::add(read<Floats>(x, i), read<Floats>(residual, i)));
  }
}

}  // namespace

void run_in_lanes(LaneTile tile) {
  LaneArray &x = tile.arrays[kX], total = tile.arrays[kTotal];
  if (total.data) {
    add_residual(x, tile.arrays[kResidual], total, tile.runs * tile.groups * tile.run * tile.lanes);
    x = total;
  }
  if (x.dtype == DType::float64) return compute<Pair, kFusedLaneStages>(tile);
  if (is_within(tile.pipeline.stages, kPlainLaneStages))
    return compute<Floats, kPlainLaneStages>(tile);
  compute<Floats, kFusedLaneStages>(tile);
}

}  // namespace pynorm::cpu::PYNORM_ISA
