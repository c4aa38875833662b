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
  // Statistics that are repeated together. A tile has a bit for each such block.
  static constexpr int64_t kBlock = 32;
  static_assert(kMaxStatistics / kBlock < 64);

  // The values whose mean is a first centre: a corner of a large tile, or all of a very few, whose
  // mean is often far from zero. Otherwise none, as a second pass comes from the nearest cache.
  static constexpr Extent sample_of(Extent all, bool across) {
    const int64_t count = across ? all.rows : all.depth * all.width;
    if (count < 12) return all;
    if (across) return {all.depth, count >= 128 ? 16 : 0, all.width};
    const int64_t width = smaller(all.width, 256);
    return {256 / width, count > 8192 ? all.rows : 0, width};
  }

  // Turns the sums of some statistics into moments, and gives the blocks whose centre it has moved.
  template <class Centres>
  static uint64_t conclude(const Tile& tile, Centres& centres, int64_t begin, int64_t end,
                           double share) {
    uint64_t blocks = 0;
    for (; begin < end; begin += kBlock) {
      Mask moved{};
      for_each_vector<double>(begin, smaller(begin + kBlock, end), [&](int64_t i, auto lanes) {
        const Doubles sum = load<Doubles>(tile.first + i, lanes), centre = centres.get(i);
        const Doubles mean = centre + sum * share, excess = sum * (sum * share);
        const Doubles m2 = at_least(load<Doubles>(tile.second + i, lanes) - excess, Doubles{});
        moved |= (excess > m2) & (centres.set(i, excess > m2 ? mean : centre) != centre);
        store(tile.first + i, mean, lanes);
        store(tile.second + i, m2, lanes);
      });
      blocks |= uint64_t{any(moved)} << begin / kBlock;
    }
    return blocks;
  }

  template <class Format, bool across, Form form>
  static bool run(const Tile& tile, int64_t* too_wide) {
    constexpr bool centred = form == Form::centred;
    auto share_in = [](Extent e) {
      return 1 / static_cast<double>(across ? e.rows : e.depth * e.width);
    };
    const Extent all{tile.depth, tile.rows, tile.width}, sample = sample_of(all, across);
    const double share = share_in(all);
    Coefficients<Format, across, form> c;
    if constexpr (centred) {
      for (int64_t i = 0; i < tile.statistics(); i += kLanes<double>) c.centre.set(i, Doubles{});
    }

    const uint64_t every_block = (uint64_t{1} << (tile.statistics() + kBlock - 1) / kBlock) - 1;
    const bool splits = !across || tile.depth == 1;
    uint64_t pending = every_block;
    for (int pass = centred && sample.rows > 0 ? 0 : 1; pending && pass <= kMostPasses; ++pass) {
      uint64_t next = pass == 0 ? pending : 0;
      for (; pending; pending &= pending + (pending & -pending)) {  // a run of blocks at a time
        const int64_t begin = kBlock * __builtin_ctzll(pending);
        const int64_t end =
            smaller(kBlock * __builtin_ctzll(pending + (pending & -pending)), tile.statistics());
        Extent extent = pass == 0 ? sample : all;
        if (splits) (across ? extent.width : extent.rows) = end - begin;
        auto row = [&](int64_t depth, int64_t index) {
          return [deviation = c.deviations(tile, depth, index + (across ? 0 : begin)),
                  left = across ? begin : 0](int64_t i, auto lanes) {
            auto d = deviation(left + i, lanes);
            return Terms{d, d};
          };
        };
        find_sums<Format, across, centred, 4>(extent, row, tile.first + begin, tile.second + begin);
        if (pass == 0) {
          for_each_vector<double>(begin, end, [&, part = share_in(sample)](int64_t i, auto lanes) {
            c.centre.set(i, load<Doubles>(tile.first + i, lanes) * part);
          });
        } else if constexpr (centred) {
          next |= conclude(tile, c.centre, begin, end, share);
        }
      }
      pending = splits || !next ? next : every_block;
    }
    return for_each_statistic<typename Format::Real>(tile, too_wide, [&](int64_t i, auto lanes) {
      const Doubles m2 = load<Doubles>(tile.second + i, lanes);
      return ~(m2 < __builtin_inf()) | (m2 * share + tile.negligible < kSmallest);
    });
  }
};

struct Normalize {
  static constexpr Form equivalent(Form form) { return form; }

  template <class Format, bool across, Form form>
  static bool run(const Tile& tile, int64_t* too_wide) {
    Coefficients<Format, across, form> c;
    if (!c.template prepare<is_channel(form) ? kAffine : kStandard>(tile, too_wide)) return false;
    write_rows<Format>(tile, [&](int64_t depth, int64_t row) {
      const int64_t statistic = statistic_of<across>(tile, depth, row);
      auto d = c.deviations(tile, depth, row);
      if constexpr (is_channel(form)) {
        return [d, affine = c.affine.from(statistic)](int64_t i, auto lanes) {
          return activate<form, typename Format::Real>(affine(d(i, lanes), i, lanes));
        };
      } else {
        auto standard = c.standard.from(statistic);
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
