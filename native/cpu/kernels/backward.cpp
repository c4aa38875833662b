#include "coefficients.h"
#include "dispatch.h"
#include "sums.h"
#include "write.h"

namespace pynorm::cpu::PYNORM_ISA {
namespace {

// Some values as they were read, and what the norm itself sees of them inside its stages.
template <class V>
struct Inside {
  V x, dy;  // x is less the centre
  V d{}, dz{};
  Gate<V> gate{};
};

// The wide path finds dz again, so that no bit depends on whether it was kept.
template <class Format, bool across, Form form>
constexpr bool kMayKeepDz =
    std::is_same_v<Format, Fused> && !across && (form == Form::centred || form == Form::uncentred);

// A function of (column, lanes) that gives them along one row.
template <bool prefetches, bool follows_sums, class Format, bool across, Form form>
auto read_inside(const Tile& tile, const Coefficients<Format, across, form>& c,
                 const PointwiseOf<Format, form>& stages, int64_t depth, int64_t row) {
  return [&, deviation = c.template deviations<prefetches>(tile, depth, row),
          dy = read_row<Format, prefetches>(tile.dy, depth, row),
          gate = read_row<Format, prefetches>(tile.gate, depth, row),
          skip = read_row<Format, prefetches>(tile.skip, depth, row),
          kept = read_row<Plain<DType::float32>, false>(tile.kept_dz, depth, row),
          affine = c.affine_of(tile, depth, row)](int64_t i, auto lanes) {
    Inside<decltype(dy(i, lanes))> in{deviation(i, lanes), dy(i, lanes)};
    if constexpr (PointwiseOf<Format, form>::kGated) {
      if (stages.has(kGates)) in.gate = stages.open(gate(i, lanes));
    }
    auto opened = [&] { return in.gate; };
    in.d = stages.prologue(in.x, opened);
    if constexpr (follows_sums && kMayKeepDz<Format, across, form>) {
      if (tile.kept_dz.data) return in.dz = kept(i, lanes), in;
    }
    in.dz = stages.epilogue_adjoint(
        in.dy, [&] { return affine(in.d, i, lanes); }, [&] { return skip(i, lanes); }, opened);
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
               auto v, int64_t i, auto lanes) { return affine_adjoint(v, weight(i, lanes)); };
  }
}

template <Form form>
constexpr int kForStages = form == Form::channel ? kFolded : 0;

struct GradientSums {
  static constexpr Form equivalent(Form form) { return form; }

  template <class Format, bool across, Form form>
  static bool run(const Tile& tile, int64_t* too_wide) {
    using Real = typename Format::Real;
    auto& c = Coefficients<Format, across, form>::in(*tile.memory);
    if (!c.template prepare<kStandard | kForStages<form>>(tile, too_wide)) return false;
    PointwiseOf<Format, form> stages(tile.pipeline);
    auto row = [&](int64_t depth, int64_t index) {
      return [&, inside = read_inside<true, false>(tile, c, stages, depth, index),
              keep = write_row<Plain<DType::float32>>(tile.kept_dz, depth, index),
              standard = c.standard.from(statistic_of<across>(tile, depth, index)),
              weighted = times_weight<Format, across, form>(tile, index)](int64_t i, auto lanes) {
        auto in = inside(i, lanes);
        if constexpr (kMayKeepDz<Format, across, form>) {
          if (tile.kept_dz.data) keep(i, in.dz, lanes);
        }
        return Terms{weighted(in.dz, i, lanes), standard(in.d, i, lanes)};
      };
    };
    find_sums<Format, across, has_mean(form)>({tile.depth, tile.rows, tile.width}, row, tile.first,
                                              tile.second, *tile.memory);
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
    PointwiseOf<Format, form> stages(tile.pipeline);
    auto row = [&](int64_t depth, int64_t index) {
      return [inside = read_inside<false, true>(tile, c, stages, depth, index),
              standard = c.standard.from(statistic_of<across>(tile, depth, index))](int64_t i,
                                                                                    auto lanes) {
        auto in = inside(i, lanes);
        return Terms{in.dz, standard(in.d, i, lanes)};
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
        kGradient | kForStages<form> | (can_sum || (is_feature && Format::kFused) ? kStandard : 0);
    auto& c = Coefficients<Format, across, form>::in(*tile.memory);
    if (!c.template prepare<wanted>(tile, too_wide)) return false;
    PointwiseOf<Format, form> stages(tile.pipeline);
    Real *dbias, *dweight;
    if constexpr (std::is_same_v<Real, float>) {
      dbias = tile.recent_dbias, dweight = tile.recent_dweight;
    } else {
      dbias = tile.dbias, dweight = tile.dweight;
    }
    auto rows = [&](int64_t depth, int64_t row) {
      const int64_t statistic = statistic_of<across>(tile, depth, row);
      return [&, inside = read_inside<true, true>(tile, c, stages, depth, row),
              weighted = times_weight<Format, across, form>(tile, row),
              standard = c.standard.from(statistic), factor = c.dy_factor.from(statistic),
              correction = c.correction.from(statistic), affine = c.affine_of(tile, depth, row),
              dtotal = read_row<Format>(tile.dtotal, depth, row),
              earlier = read_row<Format, false>(tile.dx, depth, row),
              write_copy = write_row<Format>(tile.dx_copy, depth, row),
              write_dgate = write_row<Format>(tile.dgate, depth, row),
              write_dskip = write_row<Format>(tile.dskip, depth, row)](int64_t i, auto lanes) {
        auto in = inside(i, lanes);
        if (can_sum && dweight) {
          add_parameter_terms<form == Form::centred>(dbias, dweight, i, in.dz,
                                                     standard(in.d, i, lanes), lanes);
        }
        auto dx = weighted(in.dz, i, lanes);
        dx = stages.has(Stages::frozen) ? dx * factor(i, lanes)
                                        : fma(dx, factor(i, lanes), correction(in.d, i, lanes));
        if (stages.has(Stages::add)) dx = pynorm::add(dx, dtotal(i, lanes));
        if (stages.has(Stages::copy_dx)) write_copy(i, dx, lanes);
        if (stages.has(Stages::skip) && tile.dskip.data) write_dskip(i, in.dz, lanes);
        if (stages.has(kGates)) {
          auto both = stages.gate_adjoint(in.gate, in.x, affine(in.d, i, lanes), in.dy, dx);
          if (tile.dgate.data) write_dgate(i, both.dgate, lanes);
          dx = both.dx;
        }
        if (tile.dx.accumulate) dx = dx + earlier(i, lanes);
        return dx;
      };
    };
    write_rows<Format>(tile, tile.dx, rows, [&](const Patch& patch) {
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
