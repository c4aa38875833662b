#include "activation.h"
#include "coefficients.h"
#include "dispatch.h"
#include "sums.h"
#include "write.h"

namespace pynorm::cpu::PYNORM_ISA {
namespace {

// A function of (d, column, lanes) that gives g along one row: dy times a feature norm's weight, or
// times the activation's slope at the very value that the forward pass computed.
template <class Format, bool across, Form form>
auto incoming_gradient(const Tile& tile, const Coefficients<Format, across, form>& c, int64_t depth,
                       int64_t row) {
  using Real = typename Format::Real;
  auto dy = read_row<Format>(tile.dy, depth, row);
  if constexpr (has_activation(form)) {
    const Real threshold = static_cast<Real>(relu_threshold(Format::dtype(tile.x.dtype)));
    return [=, affine = c.affine.row(row)](Vec<Real> d, int64_t i, auto lanes) {
      return activation_gradient<form>(dy(i, lanes), affine(d, i, lanes), threshold);
    };
  } else if constexpr (is_channel(form)) {
    return [=](Vec<Real>, int64_t i, auto lanes) { return dy(i, lanes); };
  } else {
    return [=, weight = read_parameter<Format, across>(tile.weight, row)](
               Vec<Real>, int64_t i, auto lanes) { return dy(i, lanes) * weight(i, lanes); };
  }
}

constexpr int for_activation(Form form) { return has_activation(form) ? kAffine : 0; }

struct GradientSums {
  static constexpr Form equivalent(Form form) { return form; }

  template <class Format, bool across, Form form>
  static bool run(const Tile& tile, int64_t* too_wide) {
    using Real = typename Format::Real;
    Coefficients<Format, across, form> c;
    if (!c.template prepare<kStandard | for_activation(form)>(tile, too_wide)) return false;
    auto row = [&](int64_t depth, int64_t index) {
      return [deviation = c.deviations(tile.x, depth, index), standard = c.standard.row(index),
              g = incoming_gradient(tile, c, depth, index)](int64_t i, auto lanes) {
        const Vec<Real> d = deviation(i, lanes);
        return Terms<Real>{g(d, i, lanes), standard(d, i, lanes)};
      };
    };
    find_sums<Real, across, form != Form::uncentred>({tile.depth, tile.rows, tile.width}, row,
                                                     tile.first, tile.second);
    return for_each_statistic<Real>(tile, too_wide, [&](int64_t i, auto lanes) {
      const Doubles both =
          load<Doubles>(tile.first + i, lanes) + load<Doubles>(tile.second + i, lanes);
      return ~(magnitude(both) < __builtin_inf());
    });
  }
};

// The parameters run along the reduced axis, so this sums in the other direction.
struct ParameterSums {
  static constexpr Form equivalent(Form form) { return is_channel(form) ? Form::centred : form; }

  template <class Format, bool across, Form form>
  static bool run(const Tile& tile, int64_t* too_wide) {
    using Real = typename Format::Real;
    Coefficients<Format, across, form> c;
    if (!c.template prepare<kStandard>(tile, too_wide)) return false;
    auto row = [&](int64_t depth, int64_t index) {
      return
          [d = c.template deviations<false>(tile.x, depth, index), standard = c.standard.row(index),
           dy = read_row<Format, false>(tile.dy, depth, index)](int64_t i, auto lanes) {
            return Terms<Real>{dy(i, lanes), standard(d(i, lanes), i, lanes)};
          };
    };
    add_sums<Real, !across, form == Form::centred>({1, tile.rows, tile.width}, row, tile.dbias,
                                                   tile.dweight);
    return true;
  }
};

struct InputGradient {
  static constexpr Form equivalent(Form form) { return form; }

  template <class Format, bool across, Form form>
  static bool run(const Tile& tile, int64_t* too_wide) {
    using Real = typename Format::Real;
    Coefficients<Format, across, form> c;
    if (!c.template prepare<kGradient | for_activation(form)>(tile, too_wide)) return false;
    const bool frozen = is_channel(form) && tile.frozen;
    const bool has_addend = !is_channel(form) && tile.addend.data;
    write_rows<Format>(tile, [&](int64_t depth, int64_t row) {
      return [&, deviation = c.deviations(tile.x, depth, row),
              g = incoming_gradient(tile, c, depth, row), factor = c.dy_factor.row(row),
              correction = c.correction.row(row),
              addend = read_row<Format>(tile.addend, depth, row),
              earlier = read_row<Format>(tile.out, depth, row)](int64_t i, auto lanes) {
        const Vec<Real> d = deviation(i, lanes);
        Vec<Real> dx =
            fma(g(d, i, lanes), factor(i, lanes), frozen ? Vec<Real>{} : correction(d, i, lanes));
        if (has_addend) dx += addend(i, lanes);
        if (tile.accumulate) dx += earlier(i, lanes);
        return dx;
      };
    });
    return true;
  }
};

}  // namespace

constexpr StepKernels gradient_sums = kernels_of<GradientSums, true>();
constexpr StepKernels parameter_sums = kernels_of<ParameterSums, true>();
constexpr StepKernels input_gradient = kernels_of<InputGradient, true>();

}  // namespace pynorm::cpu::PYNORM_ISA
