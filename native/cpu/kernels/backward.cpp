#include "coefficients.h"
#include "dispatch.h"
#include "sums.h"
#include "write.h"

namespace pynorm::cpu::PYNORM_ISA {
namespace {

// What the norm itself sees of some values, inside the stages around it.
template <class V>
struct Inside {
  V d, dy;
  Gate<V> gate{};
  V ungated{};  // whichever of x and dy the gate has multiplied
};

// A function of (column, lanes) that gives them along one row. An activation's slope is taken at
// the very value that the forward pass computed.
template <bool prefetches, class Format, bool across, Form form>
auto read_inside(const Tile& tile, const Coefficients<Format, across, form>& c, int64_t depth,
                 int64_t row) {
  using Real = typename Format::Real;
  return [&tile, deviation = c.template deviations<prefetches>(tile, depth, row),
          dy = read_row<Format, prefetches>(tile.dy, depth, row),
          side = read_row<Format, prefetches>(tile.side, depth, row),
          affine = c.affine.from(statistic_of<across>(tile, depth, row))](int64_t i, auto lanes) {
    Inside<decltype(dy(i, lanes))> in{deviation(i, lanes), dy(i, lanes)};
    if (form == Form::channel && tile.activation != Activation::none) {
      auto z = affine(in.d, i, lanes);
      if (Format::kFused && tile.side.data) z = z + side(i, lanes);
      in.dy =
          activate<Math<Real>>(activation_of<Format>(tile), z, in.dy, tile.relu_threshold).gradient;
    }
    if (kGates<Format, form> && tile.side.data) {
      in.gate = open_gate<Math<Real>>(tile.gate_activation, side(i, lanes));
      if (tile.gate_first) {
        in.ungated = in.d, in.d = in.gate.apply(in.d);
      } else {
        in.ungated = in.dy, in.dy = in.gate.apply(in.dy);
      }
    }
    return in;
  };
}

// A function of (values, column, lanes) that multiplies by a feature norm's weight. A channel
// norm's is in its coefficients.
template <class Format, bool across, Form form>
auto times_weight([[maybe_unused]] const Tile& tile, [[maybe_unused]] int64_t row) {
  if constexpr (form == Form::channel) {
    return [](auto v, int64_t, auto) { return v; };
  } else {
    return [weight = read_parameter<Format, across>(tile.weight, row)](
               auto v, int64_t i, auto lanes) { return v * weight(i, lanes); };
  }
}

template <Form form>
constexpr int kForActivation = form == Form::channel ? kAffine : 0;

struct GradientSums {
  static constexpr Form equivalent(Form form) { return form; }

  template <class Format, bool across, Form form>
  static bool run(const Tile& tile, int64_t* too_wide) {
    using Real = typename Format::Real;
    auto& c = Coefficients<Format, across, form>::in(*tile.memory);
    if (!c.template prepare<kStandard | kForActivation<form>>(tile, too_wide)) return false;
    auto row = [&](int64_t depth, int64_t index) {
      return [inside = read_inside<true>(tile, c, depth, index),
              standard = c.standard.from(statistic_of<across>(tile, depth, index)),
              weighted = times_weight<Format, across, form>(tile, index)](int64_t i, auto lanes) {
        auto in = inside(i, lanes);
        return Terms{weighted(in.dy, i, lanes), standard(in.d, i, lanes)};
      };
    };
    find_sums<Format, across, form != Form::uncentred>({tile.depth, tile.rows, tile.width}, row,
                                                       tile.first, tile.second, *tile.memory);
    return for_each_statistic<Real>(tile, too_wide, [&](int64_t i, auto lanes) {
      const Doubles both =
          load<Doubles>(tile.first + i, lanes) + load<Doubles>(tile.second + i, lanes);
      return ~(magnitude(both) < __builtin_inf());
    });
  }
};

// The parameters run along the reduced axis, so this sums in the other direction.
struct ParameterSums {
  static constexpr Form equivalent(Form form) {
    return form == Form::channel ? Form::centred : form;
  }

  template <class Format, bool across, Form form>
  static bool run(const Tile& tile, int64_t* too_wide) {
    auto& c = Coefficients<Format, across, form>::in(*tile.memory);
    if (!c.template prepare<kStandard>(tile, too_wide)) return false;
    auto row = [&](int64_t depth, int64_t index) {
      return [inside = read_inside<false>(tile, c, depth, index),
              standard = c.standard.from(statistic_of<across>(tile, depth, index))](int64_t i,
                                                                                    auto lanes) {
        auto in = inside(i, lanes);
        return Terms{in.dy, standard(in.d, i, lanes)};
      };
    };
    add_sums<Format, !across, form == Form::centred>({tile.depth, tile.rows, tile.width}, row,
                                                     tile.dbias, tile.dweight, *tile.memory);
    return true;
  }
};

// Adds one row's terms to sums that are kept in Real.
template <bool centred, class Real, class V, class Lanes>
void add_parameter_terms(Real* dbias, Real* dweight, int64_t i, V dy, V standard, Lanes lanes) {
  dy = zero_the_rest(dy, lanes);
  store(dweight + i, fma(dy, zero_the_rest(standard, lanes), load<Vec<Real>>(dweight + i, lanes)),
        lanes);
  if constexpr (centred) store(dbias + i, dy + load<Vec<Real>>(dbias + i, lanes), lanes);
}

struct InputGradient {
  static constexpr Form equivalent(Form form) { return form; }

  template <class Format, bool across, Form form>
  static bool run(const Tile& tile, int64_t* too_wide) {
    using Real = typename Format::Real;
    constexpr bool is_feature = form != Form::channel, can_sum = is_feature && !across;
    constexpr int wanted =
        kGradient | kForActivation<form> | (can_sum || kGates<Format, form> ? kStandard : 0);
    auto& c = Coefficients<Format, across, form>::in(*tile.memory);
    if (!c.template prepare<wanted>(tile, too_wide)) return false;
    Real *dbias, *dweight;
    if constexpr (std::is_same_v<Real, float>) {
      dbias = tile.recent_dbias, dweight = tile.recent_dweight;
    } else {
      dbias = tile.dbias, dweight = tile.dweight;
    }
    auto rows = [&](int64_t depth, int64_t row) {
      const int64_t statistic = statistic_of<across>(tile, depth, row);
      return [&, inside = read_inside<true>(tile, c, depth, row),
              weighted = times_weight<Format, across, form>(tile, row),
              standard = c.standard.from(statistic), factor = c.dy_factor.from(statistic),
              correction = c.correction.from(statistic),
              addend = read_row<Format>(tile.addend, depth, row),
              earlier = read_row<Format, false>(tile.out, depth, row),
              write_other = write_row<Format>(tile.other_out, depth, row)](int64_t i, auto lanes) {
        auto in = inside(i, lanes);
        if (can_sum && dweight) {
          add_parameter_terms<form == Form::centred>(dbias, dweight, i, in.dy,
                                                     standard(in.d, i, lanes), lanes);
        }
        auto dx = weighted(in.dy, i, lanes);
        dx = !is_feature && tile.frozen ? dx * factor(i, lanes)
                                        : fma(dx, factor(i, lanes), correction(in.d, i, lanes));
        if (is_feature && tile.addend.data) dx = dx + addend(i, lanes);
        if constexpr (Format::kFused) {
          auto other = is_feature ? dx : in.dy;  // dx_copy or dskip
          if (kGates<Format, form> && tile.side.data) {
            auto y = weighted(standard(in.d, i, lanes), i, lanes);
            other = tile.gate_first ? in.gate.gate_gradient(in.ungated, dx)
                                    : in.gate.gate_gradient(y, in.ungated);
            if (tile.gate_first) dx = in.gate.apply(dx);
          }
          if (tile.other_out.data) write_other(i, other, lanes);
          if (tile.out_is_other) dx = other;
        }
        if (tile.out.accumulate) dx = dx + earlier(i, lanes);
        return dx;
      };
    };
    write_rows<Format>(tile, rows, [&](const Patch& patch) {
      if (!can_sum || !std::is_same_v<Real, float> || !dweight) return;
      if (patch.bottom % kMostRecentRows != 0 || patch.bottom == tile.rows) return;
      const int64_t left = patch.left, count = patch.right - left;
      empty_into(tile.recent_dweight + left, tile.dweight + left, count);
      if (tile.dbias) empty_into(tile.recent_dbias + left, tile.dbias + left, count);
    });
    return true;
  }
};

}  // namespace

constexpr OperationKernels gradient_sums = kernels_of<GradientSums>();
constexpr OperationKernels parameter_sums = kernels_of<ParameterSums>();
constexpr OperationKernels input_gradient = kernels_of<InputGradient>();

}  // namespace pynorm::cpu::PYNORM_ISA
