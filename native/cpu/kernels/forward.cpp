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
    write_rows<Format>(tile, tile.total, [&](int64_t depth, int64_t row) {
      return [x = read_row<Format>(tile.x, depth, row),
              residual = read_row<Format>(tile.residual, depth, row),
              keep = write_row<Format>(tile.kept_total, depth, row), &tile](int64_t i, auto lanes) {
        auto total = pynorm::add(x(i, lanes), residual(i, lanes));
        if (tile.kept_total.data) keep(i, total, lanes);
        return total;
      };
    });
    return true;
  }
};

// Some of a tile's statistics, in blocks that have a bit each.
class StatisticSet {
 public:
  static constexpr int64_t kBlock = 32;
  static_assert(kMaxStatistics / kBlock < 64);

  struct Run {
    int64_t begin, end;
  };

  static StatisticSet all_of(int64_t count) {
    StatisticSet set;
    set.blocks_ = (uint64_t{1} << ceil_div(count, kBlock)) - 1;
    return set;
  }

  bool empty() const { return blocks_ == 0; }
  void add_block_of(int64_t statistic) { blocks_ |= uint64_t{1} << statistic / kBlock; }

  // Removes the first run of neighbouring blocks, and gives its statistics below `count`.
  Run take_run(int64_t count) {
    const int first = __builtin_ctzll(blocks_), last = first + __builtin_ctzll(~(blocks_ >> first));
    blocks_ = blocks_ >> last << last;
    return {kBlock * first, smaller(kBlock * last, count)};
  }

 private:
  uint64_t blocks_ = 0;
};

// With d = x - centre, mean = centre + Σd / n and m2 = Σd² - (Σd)² / n. That subtraction loses one
// bit at most when the centre is within a standard deviation of the mean. So one pass is tried,
// and repeated from the mean that it found for the statistics where the centre was further off.
struct FindMoments {
  static constexpr Form equivalent(Form form) {
    return form == Form::channel ? Form::centred : form;
  }

  // From zero: near the mean, then the float nearest to it, and one in reserve.
  static constexpr int kMostPasses = 4;

  // The values whose mean is a first centre: a corner of a large tile, or all of a very few, whose
  // mean is often far from zero. Otherwise none, as a second pass comes from the nearest cache.
  static constexpr Extent sample_of(Extent all, bool across) {
    const int64_t count = across ? all.rows : all.depth * all.width;
    if (count < 12) return all;
    if (across) return {all.depth, count >= 128 ? 16 : 0, all.width};
    const int64_t width = smaller(all.width, 256);
    return {256 / width, count > 8192 ? all.rows : 0, width};
  }

  // Turns the sums of some statistics into moments, and notes those whose centre it has moved.
  template <class Centres>
  static void conclude(const Tile& tile, Centres& centres, int64_t begin, int64_t end, double share,
                       StatisticSet& to_repeat) {
    constexpr int64_t kBlock = StatisticSet::kBlock;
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
      if (any(moved)) to_repeat.add_block_of(begin);
    }
  }

  template <class Format, bool across, Form form>
  static bool run(const Tile& tile, int64_t* too_wide) {
    constexpr bool centred = form == Form::centred;
    auto share_in = [](Extent e) {
      return 1 / static_cast<double>(across ? e.rows : e.depth * e.width);
    };
    const Extent all{tile.depth, tile.rows, tile.width}, sample = sample_of(all, across);
    const double share = share_in(all);
    PointwiseOf<Format, form> stages(tile.pipeline);
    auto& c = Coefficients<Format, across, form>::in(*tile.memory);
    if constexpr (centred) {
      for (int64_t i = 0; i < tile.statistics(); i += kLanes<double>) c.centre.set(i, Doubles{});
    }

    // Pass 0 sums the sample alone. Columns at several depths can only be summed all together.
    const StatisticSet everything = StatisticSet::all_of(tile.statistics());
    const bool splits = !across || tile.depth == 1;
    StatisticSet pending = everything;
    const int first_pass = centred && sample.rows > 0 ? 0 : 1;
    for (int pass = first_pass; !pending.empty() && pass <= kMostPasses; ++pass) {
      StatisticSet to_repeat = pass == 0 ? everything : StatisticSet();
      while (!pending.empty()) {
        const StatisticSet::Run run = pending.take_run(tile.statistics());
        const int64_t begin = run.begin, end = run.end;
        Extent extent = pass == 0 ? sample : all;
        if (splits) (across ? extent.width : extent.rows) = end - begin;
        auto rows_of = [&](auto deviations) {
          return [&, deviations](int64_t depth, int64_t index) {
            index += across ? 0 : begin;
            return [&stages, deviation = deviations(depth, index),
                    gate = read_row<Format>(tile.gate, depth, index),
                    left = across ? begin : 0](int64_t i, auto lanes) {
              auto d = stages.prologue(deviation(left + i, lanes),
                                       [&] { return stages.open(gate(left + i, lanes)); });
              return Terms{d, d};
            };
          };
        };
        auto sum = [&](auto rows) {
          find_sums<Format, across, centred, 4>(extent, rows, tile.first + begin,
                                                tile.second + begin, *tile.memory);
        };
        if (centred && pass > first_pass) {
          sum(rows_of([&](int64_t depth, int64_t row) { return c.deviations(tile, depth, row); }));
        } else {  // the centre is still zero
          sum(rows_of(
              [&](int64_t depth, int64_t row) { return read_row<Format>(tile.x, depth, row); }));
        }
        if (pass == 0) {
          for_each_vector<double>(begin, end, [&, part = share_in(sample)](int64_t i, auto lanes) {
            c.centre.set(i, load<Doubles>(tile.first + i, lanes) * part);
          });
        } else if constexpr (centred) {
          conclude(tile, c.centre, begin, end, share, to_repeat);
        }
      }
      pending = splits || to_repeat.empty() ? to_repeat : everything;
    }
    return for_each_statistic<typename Format::Real>(tile, too_wide, [&](int64_t i, auto lanes) {
      const Doubles m2 = load<Doubles>(tile.second + i, lanes);
      return ~(m2 < __builtin_inf()) | (m2 * share + tile.negligible_variance < kSmallest);
    });
  }
};

struct Normalize {
  static constexpr Form equivalent(Form form) { return form; }

  template <class Format, bool across, Form form>
  static bool run(const Tile& tile, int64_t* too_wide) {
    auto& c = Coefficients<Format, across, form>::in(*tile.memory);
    constexpr int wanted = form == Form::channel ? kFolded : kStandard;
    if (!c.template prepare<wanted>(tile, too_wide)) return false;
    PointwiseOf<Format, form> stages(tile.pipeline);
    write_rows<Format>(tile, tile.y, [&](int64_t depth, int64_t row) {
      return
          [&stages, deviation = c.deviations(tile, depth, row),
           affine = c.affine_of(tile, depth, row), gate = read_row<Format>(tile.gate, depth, row),
           skip = read_row<Format>(tile.skip, depth, row)](int64_t i, auto lanes) {
            auto opened = [&] { return stages.open(gate(i, lanes)); };
            auto z = affine(stages.prologue(deviation(i, lanes), opened), i, lanes);
            return stages.epilogue(z, [&] { return skip(i, lanes); }, opened);
          };
    });
    return true;
  }
};

}  // namespace

constexpr OperationKernels add = kernels_of<Add>();
constexpr OperationKernels moments = kernels_of<FindMoments>();
constexpr OperationKernels normalize = kernels_of<Normalize>();

}  // namespace pynorm::cpu::PYNORM_ISA
