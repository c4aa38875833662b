#include "batches.h"
#include "coefficients.h"
#include "dispatch.h"
#include "sums.h"
#include "write.h"

namespace pynorm::cpu::PYNORM_ISA {
namespace {

struct Add {
  static constexpr Form equivalent(Form) { return Form::uncentred; }
  static constexpr Stages kStages = Stages::none;

  template <class Format, bool, Form>
  static int64_t run(const Tile& tile, int64_t*) {
    return add<Format>(tile), tile.statistics();
  }

  template <class Format>
  static void add(const Tile& shared) {
    LineBuffer buffer;
    RowWriter<Format>(shared, shared.total, buffer).write(0, shared.rows, [](const Tile& tile) {
      return [&tile](int64_t depth, int64_t index) {
        Row row{depth, index};
        return [&tile, x = read_row<Format>(tile.x, row, tile.prefetches),
                residual = read_row<Format>(tile.residual, row, tile.prefetches),
                keep = write_row<Format>(tile.kept_total, row)](int64_t i, auto lanes) {
          auto total = pynorm::add(x(i, lanes), residual(i, lanes));
          if (tile.kept_total.data) keep(i, total, lanes);
          return total;
        };
      };
    });
  }
};

// A set of a tile's statistics, with one bit for each block of kBlock.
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

  static constexpr Stages kStages = Stages::none;

  // Starting from a centre of zero, one pass gets near the mean, the next finds the float nearest
  // to it, and the third sums around that. The fourth is in reserve.
  static constexpr int kMostPasses = 4;

  // The values whose mean is the first centre. For a large tile they are a corner of it. For a
  // statistic of very few values, whose mean is often far from zero, they are all of them.
  // Otherwise there is no sample, since a second pass reads from the L1 cache.
  static constexpr Extent sample_of(Extent all, bool across) {
    const int64_t count = across ? all.rows : all.depth * all.width;
    if (count < 12) return all;
    if (across) return {all.depth, count >= 128 ? 16 : 0, all.width};
    const int64_t width = smaller(all.width, 256);
    return {256 / width, count > 8192 ? all.rows : 0, width};
  }

  // Turns the sums of some statistics into moments, and notes those whose centre it has moved.
  template <class Centres>
  static void conclude(KernelMemory& memory, Centres& centres, int64_t begin, int64_t end,
                       double share, StatisticSet& to_repeat) {
    constexpr int64_t kBlock = StatisticSet::kBlock;
    for (; begin < end; begin += kBlock) {
      Mask moved{};
      for_each_vector<double>(begin, smaller(begin + kBlock, end), [&](int64_t i, auto lanes) {
        const Doubles sum = load<Doubles>(memory.first + i, Full{}), centre = centres.get(i);
        const Doubles mean = centre + sum * share, excess = sum * (sum * share);
        const Doubles m2 = at_least(load<Doubles>(memory.second + i, Full{}) - excess, Doubles{});
        const Mask is_far = zero_the_rest(excess > m2, lanes);
        if (any(is_far)) moved |= is_far & (centres.set(i, is_far ? mean : centre) != centre);
        store(memory.first + i, mean, Full{});
        store(memory.second + i, m2, Full{});
      });
      if (any(moved)) to_repeat.add_block_of(begin);
    }
  }

  // Sums the statistics from `begin` on, around their centres or else zero. Unless `across`,
  // statistic 0 is the group that starts at row `top`.
  template <class Format, bool across, Form form, bool has_centre>
  static void sum(const Tile& shared, Extent extent, int64_t top, int64_t begin) {
    auto formula = [top, begin](const Tile& tile) {
      return [&tile, top, begin, stages = stages_of<Format, form>(tile)](int64_t depth,
                                                                         int64_t index) {
        const auto& c = CoefficientsOf<Format, across, form>::of(tile);
        Row row{depth, across ? index : top + (begin + index) * tile.group};
        const bool prefetches = !across && tile.prefetches && !tile.batch;
        return [&stages, left = across ? begin : 0, x = read_row<Format>(tile.x, row, prefetches),
                gate = read_row<Format>(tile.gate, row, prefetches),
                centre = c.centre.from(across ? depth * tile.width : begin + index)](int64_t i,
                                                                                     auto lanes) {
          i += left;
          auto d = stages.prologue(x(i, lanes), [&] { return stages.open(gate(i, lanes)); });
          if (has_centre) d = d - centre(i, lanes);
          return Terms{d, d};
        };
      };
    };
    find_sums<Format, across, has_mean(form), 4>(shared, extent, formula, begin);
  }

  // Leaves the moments of `rows` from `top` in the tile's memory, and says whether they fit Real.
  // A group's rows adjoin, and are summed as one.
  template <class Format, bool across, Form form>
  static bool find(const Tile& tile, int64_t top, int64_t rows, int64_t* too_wide) {
    constexpr bool centred = has_mean(form);
    auto share_in = [](Extent e) {
      return 1 / static_cast<double>(across ? e.rows : e.depth * e.width);
    };
    KernelMemory& memory = *tile.memory;
    auto& centres = CoefficientsOf<Format, across, form>::of(tile).centre;
    const Extent all{tile.depth, rows, tile.group * tile.width}, sample = sample_of(all, across);
    const int64_t statistics = across ? tile.statistics() : rows;
    const double share = share_in(all);
    if constexpr (centred) {
      for (int64_t i = 0; i < statistics; i += kLanes<double>) centres.set(i, Doubles{});
    }

    // Pass 0 sums the sample alone. Columns at several depths can only be summed all together.
    const StatisticSet everything = StatisticSet::all_of(statistics);
    const bool splits = !across || all.depth == 1;
    StatisticSet pending = everything;
    const int first_pass = centred && sample.rows > 0 ? 0 : 1;
    for (int pass = first_pass; !pending.empty() && pass <= kMostPasses; ++pass) {
      StatisticSet to_repeat = pass == 0 ? everything : StatisticSet();
      while (!pending.empty()) {
        const StatisticSet::Run run = pending.take_run(statistics);
        const int64_t begin = run.begin, end = run.end;
        Extent extent = pass == 0 ? sample : all;
        if (splits) (across ? extent.width : extent.rows) = end - begin;
        pass > first_pass ? sum<Format, across, form, centred>(tile, extent, top, begin)
                          : sum<Format, across, form, false>(tile, extent, top, begin);
        if (pass == 0) {
          for (int64_t i = begin; i < end; i += kLanes<double>) {
            centres.set(i, load<Doubles>(memory.first + i, Full{}) * share_in(sample));
          }
        } else if constexpr (centred) {
          conclude(memory, centres, begin, end, share, to_repeat);
        }
      }
      pending = splits || to_repeat.empty() ? to_repeat : everything;
    }
    return for_each_statistic<typename Format::Real>(statistics, too_wide, [&](int64_t i, auto) {
      const Doubles m2 = load<Doubles>(memory.second + i, Full{});
      return ~(m2 < __builtin_inf()) | (m2 * share + tile.negligible_variance < kSmallest);
    });
  }

  template <class Format, bool across, Form form>
  static int64_t run(const Tile& tile, int64_t* too_wide) {
    if (!find<Format, across, form>(tile, 0, tile.rows, too_wide)) return 0;
    copy_statistics(tile.memory->first, tile.statistics(), tile.first);
    copy_statistics(tile.memory->second, tile.statistics(), tile.second);
    return tile.statistics();
  }
};

struct Normalize {
  static constexpr Form equivalent(Form form) { return form; }
  static constexpr Stages kStages = kActivations;

  template <class Format, bool across, Form form>
  static int64_t run(const Tile& shared, int64_t* too_wide) {
    auto& c = CoefficientsOf<Format, across, form>::of(shared);
    const bool in_batches = !across && shared.batch;
    if (!in_batches && !c.template prepare<false>(shared, too_wide)) return 0;
    LineBuffer buffer;
    const RowWriter<Format> writer(shared, shared.y, buffer);
    for (int64_t top = 0, count; top < shared.rows; top += count) {
      count = smaller(in_batches ? shared.batch : shared.rows, shared.rows - top);
      if (in_batches && !prepare_batch<Format>(shared, c, top, count, too_wide)) return top;
      writer.write(top, top + count, [](const Tile& tile) {
        return [&tile, stages = stages_of<Format, form>(tile)](int64_t depth, int64_t index) {
          return y_of<Format, across, form>(tile, stages, {depth, index});
        };
      });
    }
    return shared.statistics();
  }

  // Finds a batch's moments, and computes the coefficients of its y.
  template <class Format, bool across, Form form>
  static bool prepare_batch(const Tile& tile, Coefficients<typename Format::Real, across, form>& c,
                            int64_t top, int64_t count, int64_t* too_wide) {
    const int64_t group = form == Form::channel ? tile.group : 1;
    const int64_t first = top / group, statistics = count / group;
    using Seen = typename Format::template Seeing<false>;
    if (!FindMoments::find<Seen, across, FindMoments::equivalent(form)>(tile, top, statistics,
                                                                        too_wide)) {
      return false;
    }
    KernelMemory& memory = *tile.memory;
    if (tile.first) copy_statistics(memory.first, statistics, tile.first + first);
    if (tile.second) copy_statistics(memory.second, statistics, tile.second + first);
    for (int64_t i = 0; i < statistics; i += kLanes<double>) {
      store(memory.second + i, rstd_of(tile.scaling, load<Doubles>(memory.second + i, Full{})),
            Full{});
    }
    if (tile.found_rstd) copy_statistics(memory.second, statistics, tile.found_rstd + first);
    if (group == 1) {
      return c.template prepare<false>(tile, top, count, memory.first, memory.second, too_wide);
    }
    spread(count, group, memory.per_row[0], [&](int64_t i) { return memory.first[i]; });
    spread(count, group, memory.per_row[1], [&](int64_t i) { return memory.second[i]; });
    return c.template prepare<false>(tile, top, count, memory.per_row[0], memory.per_row[1],
                                     too_wide);
  }

  // A function of (column, lanes) that gives one row of y.
  template <class Format, bool across, Form form, class Pointwise>
  static auto y_of(const Tile& tile, const Pointwise& stages, Row row) {
    const auto& c = CoefficientsOf<Format, across, form>::of(tile);
    return [&stages, deviation = c.template deviations<Format>(tile, row, tile.prefetches),
            affine = c.template affine_of<Format>(tile, row),
            gate = read_row<Format>(tile.gate, row, tile.prefetches),
            skip = read_row<Format>(tile.skip, row, tile.prefetches)](int64_t i, auto lanes) {
      auto opened = [&] { return stages.open(gate(i, lanes)); };
      auto z = affine(stages.prologue(deviation(i, lanes), opened), i, lanes);
      return stages.epilogue(z, [&] { return skip(i, lanes); }, opened);
    };
  }
};

}  // namespace

constexpr OperationKernels add = kernels_of<Add>();
constexpr OperationKernels moments = kernels_of<FindMoments>();
constexpr OperationKernels normalize = kernels_of<Normalize>();

}  // namespace pynorm::cpu::PYNORM_ISA
