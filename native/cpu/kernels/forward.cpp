#include "activation.h"
#include "coefficients.h"
#include "dispatch.h"
#include "sums.h"
#include "write.h"

namespace pynorm::cpu::PYNORM_ISA {
namespace {

struct Add {
  static constexpr Form equivalent(Form) { return Form::uncentred; }

  template <class Format, bool, Form>
  static bool run(const Tile& tile, int64_t*) {
    write_rows<Format>(tile, [&](int64_t depth, int64_t row) {
      return [x = read_row<Format>(tile.x, depth, row),
              residual = read_row<Format>(tile.addend, depth, row),
              copy = row_start(tile.copy, depth, row),
              dtype = Format::dtype(tile.out.dtype)](int64_t i, auto lanes) {
        auto total = x(i, lanes) + residual(i, lanes);
        if (copy) Format::write(copy + i * size_of(dtype), dtype, total, lanes);
        return total;
      };
    });
    return true;
  }
};

// With d = x - centre, mean = centre + Σd / n and m2 = Σd² - (Σd)² / n. That subtraction loses one
// bit at most when the centre is within a standard deviation of the mean. So one pass is tried,
// and repeated from the mean that it found for the statistics where the centre was further off.
struct FindMoments {
  static constexpr Form equivalent(Form form) { return is_channel(form) ? Form::centred : form; }

  // From zero: near the mean, then the float nearest to it, and a pass to spare.
  static constexpr int kMostPasses = 4;

  // A corner of a large tile, whose mean is a first centre. Small tiles start from zero, as a
  // second pass over them comes from the nearest cache.
  static constexpr Extent sample_of(Extent all, bool across) {
    if (across) return {1, all.rows >= 64 ? 8 : all.rows, all.width};
    if (all.depth * all.width <= 8192) return all;
    const int64_t width = smaller(all.width, 256);
    return {256 / width, all.rows, width};
  }

  template <class Format, bool across, Form form>
  static bool run(const Tile& tile, int64_t* too_wide) {
    using Real = typename Format::Real;
    constexpr bool centred = form == Form::centred;
    auto count_of = [](Extent e) {
      return static_cast<double>(across ? e.rows : e.depth * e.width);
    };
    const Extent all{tile.depth, tile.rows, tile.width};

    Coefficients<Format, across, form> c;
    if constexpr (centred) {
      for (int64_t i = 0; i < tile.statistics(); i += kLanes<double>) c.centre.set(i, Doubles{});
    }
    auto row = [&](int64_t depth, int64_t index) {
      return [deviation = c.deviations(tile.x, depth, index)](int64_t i, auto lanes) {
        const Vec<Real> d = deviation(i, lanes);
        return Terms<Real>{d, d};
      };
    };

    Extent extent = centred ? sample_of(all, across) : all;
    for (int pass = 1;; ++pass, extent = all) {
      find_sums<Real, across, centred>(extent, row, tile.first, tile.second);
      const double share = 1 / count_of(extent);
      const bool is_sample = count_of(extent) < count_of(all);
      Mask moved{};
      const bool fits = for_each_statistic<Real>(tile, too_wide, [&](int64_t i, auto lanes) {
        const Doubles squares = load<Doubles>(tile.second + i, lanes);
        Doubles m2 = squares;
        if constexpr (centred) {
          const Doubles sum = load<Doubles>(tile.first + i, lanes), centre = c.centre.get(i);
          const Doubles mean = centre + sum * share, excess = sum * (sum * share);
          m2 = at_least(squares - excess, Doubles{});
          const Doubles next = c.centre.set(i, is_sample ? mean : excess > m2 ? mean : centre);
          moved |= (excess > m2) & (next != centre);
          store(tile.first + i, mean, lanes);
          store(tile.second + i, m2, lanes);
        }
        return ~(squares < __builtin_inf()) | (m2 * share + tile.negligible < kSmallest);
      });
      if (!is_sample && (pass == kMostPasses || !any(moved))) return fits;
    }
  }
};

struct Normalize {
  static constexpr Form equivalent(Form form) { return form; }

  template <class Format, bool across, Form form>
  static bool run(const Tile& tile, int64_t* too_wide) {
    Coefficients<Format, across, form> c;
    if (!c.template prepare<is_channel(form) ? kAffine : kStandard>(tile, too_wide)) return false;
    write_rows<Format>(tile, [&](int64_t depth, int64_t row) {
      auto d = c.deviations(tile.x, depth, row);
      if constexpr (is_channel(form)) {
        return [d, affine = c.affine.row(row)](int64_t i, auto lanes) {
          return activate<form>(affine(d(i, lanes), i, lanes));
        };
      } else {
        auto standard = c.standard.row(row);
        auto weight = read_parameter<Format, across>(tile.weight, row);
        if constexpr (form == Form::centred) {
          return [=, bias = read_parameter<Format, across>(tile.bias, row)](int64_t i, auto lanes) {
            return fma(standard(d(i, lanes), i, lanes), weight(i, lanes), bias(i, lanes));
          };
        } else {
          return [=](int64_t i, auto lanes) {
            return standard(d(i, lanes), i, lanes) * weight(i, lanes);
          };
        }
      }
    });
    return true;
  }
};

}  // namespace

constexpr StepKernels add = kernels_of<Add, true>();
constexpr StepKernels moments = kernels_of<FindMoments, false>();
constexpr StepKernels normalize = kernels_of<Normalize, false>();

}  // namespace pynorm::cpu::PYNORM_ISA
