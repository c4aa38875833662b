#include "batches.h"
#include "coefficients.h"
#include "dispatch.h"
#include "sums.h"
#include "write.h"

namespace pynorm::cpu::PYNORM_ISA {
namespace {

// A vector of x and dy as loaded, and the values d and dz that the bare norm sees inside its
// stages.
template <class V>
struct Inside {
  V x, dy;  // the centre has been subtracted from x
  V d{}, dz{};
  Gate<V> gate{};
};

// The float64 path recomputes dz, so that results do not depend on whether dz was kept.
template <class Format, bool across, Form form>
constexpr bool kMayKeepDz =
    std::is_same_v<Format, Fused> && !across && (form == Form::centred || form == Form::uncentred);

// Returns a function of (column, lanes) that gives the Inside values along one row.
template <class Format, bool across, Form form, bool follows_sums, class Pointwise>
auto read_inside(const Tile& tile, const Pointwise& stages, Row row, bool prefetches) {
  const auto& c = CoefficientsOf<Format, across, form>::of(tile);
  return [&, deviation = c.template deviations<Format>(tile, row, prefetches),
          dy = read_row<Format>(tile.dy, row, prefetches),
          gate = read_row<Format>(tile.gate, row, prefetches),
          skip = read_row<Format>(tile.skip, row, prefetches),
          kept = read_row<Plain<DType::float32>>(tile.kept_dz, row),
          affine = c.template affine_of<Format>(tile, row)](int64_t i, auto lanes) {
    Inside<decltype(dy(i, lanes))> in{deviation(i, lanes), dy(i, lanes)};
    if constexpr (Pointwise::kGated) {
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

// A function of (d, column, lanes) that gives x̂.
template <class Format, bool across, Form form>
auto standardize(const Tile& tile, Row row) {
  const auto& c = CoefficientsOf<Format, across, form>::of(tile);
  return c.standard.from(c.statistic_of(tile, row));
}

// A function of (values, column, lanes) that multiplies by a feature norm's weight. A channel
// norm's is in its coefficients.
template <class Format, bool across, Form form>
auto times_weight([[maybe_unused]] const Tile& tile, [[maybe_unused]] Row row) {
  if constexpr (form == Form::channel) {
    return [](auto v, int64_t, auto) { return v; };
  } else {
    return [weight = read_parameter<Format, across>(tile.weight, row.index)](
               auto v, int64_t i, auto lanes) { return affine_adjoint(v, weight(i, lanes)); };
  }
}

struct GradientSums {
  static constexpr Form equivalent(Form form) { return form; }
  static constexpr Stages kStages = kActivations;

  // Leaves the sums of `count` rows from `top` in the tile's memory, and says whether they are
  // within the range of Real.
  template <class Format, bool across, Form form>
  static bool find(const Tile& shared, int64_t top, int64_t count, int64_t* too_wide) {
    auto formula = [top](const Tile& tile) {
      return [&tile, top, stages = stages_of<Format, form>(tile)](int64_t depth, int64_t index) {
        Row row{depth, top + index};
        const bool prefetches = !across && tile.prefetches && !tile.batch;
        return [&, inside = read_inside<Format, across, form, false>(tile, stages, row, prefetches),
                keep = write_row<Plain<DType::float32>>(tile.kept_dz, row),
                standard = standardize<Format, across, form>(tile, row),
                weighted = times_weight<Format, across, form>(tile, row)](int64_t i, auto lanes) {
          auto in = inside(i, lanes);
          if constexpr (kMayKeepDz<Format, across, form>) {
            if (tile.kept_dz.data) keep(i, in.dz, lanes);
          }
          return Terms{weighted(in.dz, i, lanes), standard(in.d, i, lanes)};
        };
      };
    };
    find_sums<Format, across, has_mean(form)>(shared, {shared.depth, count, shared.width}, formula);
    const KernelMemory& memory = *shared.memory;
    const int64_t statistics = across ? shared.statistics() : count;
    return for_each_statistic<typename Format::Real>(statistics, too_wide, [&](int64_t i, auto) {
      const Doubles both =
          load<Doubles>(memory.first + i, Full{}) + load<Doubles>(memory.second + i, Full{});
      return ~(magnitude(both) < __builtin_inf());
    });
  }

  template <class Format, bool across, Form form>
  static int64_t run(const Tile& tile, int64_t* too_wide) {
    if (!CoefficientsOf<Format, across, form>::of(tile).template prepare<true>(tile, too_wide) ||
        !find<Format, across, form>(tile, 0, tile.rows, too_wide)) {
      return 0;
    }
    copy_statistics(tile.memory->first, tile.statistics(), tile.first);
    copy_statistics(tile.memory->second, tile.statistics(), tile.second);
    return tile.statistics();
  }
};

// In an `across` tile each row has one value of each parameter, so this sums along the rows.
struct ParameterSums {
  static constexpr Form equivalent(Form form) {
    return form == Form::channel ? Form::centred : form;
  }
  static constexpr Stages kStages = Stages::none;

  template <class Format, bool, Form form>
  static int64_t run(const Tile& tile, int64_t* too_wide) {
    if (!CoefficientsOf<Format, true, form>::of(tile).template prepare<true>(tile, too_wide))
      return 0;
    return add<Format, form>(tile), tile.statistics();
  }

  template <class Format, Form form>
  static void add(const Tile& shared) {
    auto formula = [](const Tile& tile) {
      return [&tile, stages = stages_of<Format, form>(tile)](int64_t depth, int64_t index) {
        Row row{depth, index};
        return [inside = read_inside<Format, true, form, true>(tile, stages, row, false),
                standard = standardize<Format, true, form>(tile, row)](int64_t i, auto lanes) {
          auto in = inside(i, lanes);
          return Terms{in.dz, standard(in.d, i, lanes)};
        };
      };
    };
    add_row_sums<Format, form == Form::centred>(shared, formula, shared.dbias, shared.dweight);
  }
};

// Adds one row's terms to sums that are kept in Real. Float32 sums are stored as whole vectors,
// since a partial store would stall the next row's loads.
template <bool centred, class Real, class V, class Lanes>
void add_parameter_terms(Real* dbias, Real* dweight, int64_t i, V dy, V standard, Lanes lanes) {
  dy = zero_the_rest(dy, lanes), standard = zero_the_rest(standard, lanes);
  auto add = [&](auto some) {
    store(dweight + i, fma(dy, standard, load<Vec<Real>>(dweight + i, some)), some);
    if constexpr (centred) store(dbias + i, dy + load<Vec<Real>>(dbias + i, some), some);
  };
  if constexpr (std::is_same_v<Real, float> && std::is_same_v<Lanes, int>) {
    add(Full{});
  } else {
    add(lanes);
  }
}

struct InputGradient {
  static constexpr Form equivalent(Form form) { return form; }
  static constexpr Stages kStages = kActivations | Stages::add;

  template <class Format, bool across, Form form>
  static int64_t run(const Tile& tile, int64_t* too_wide) {
    auto& c = CoefficientsOf<Format, across, form>::of(tile);
    const bool in_batches = !across && tile.batch;
    if (!prepare_tile(tile, c, too_wide)) return 0;
    const bool sums = form != Form::channel && !across && tile.dweight;
    LineBuffer buffer;
    const RowWriter<Format> writer(tile, tile.dx, buffer, sums);
    for (int64_t top = 0, count; top < tile.rows; top += count) {
      count = smaller(in_batches ? tile.batch : tile.rows, tile.rows - top);
      const int64_t recent = (tile.earlier_rows + top) % kMostRecentRows;
      if (sums) count = smaller(count, kMostRecentRows - recent);
      if (in_batches && !prepare_batch<Format>(tile, c, top, count, too_wide)) return top;
      if (sums && tile.recent_dweight && recent == 0 && tile.earlier_rows + top > 0) {
        empty_into(tile.recent_dweight, tile.dweight, tile.width);
        if (tile.dbias) empty_into(tile.recent_dbias, tile.dbias, tile.width);
      }
      writer.write(top, top + count, [](const Tile& own) {
        return [&own, stages = stages_of<Format, form>(own)](int64_t depth, int64_t index) {
          return dx_of<Format, across, form>(own, stages, {depth, index});
        };
      });
    }
    return tile.statistics();
  }

  template <class AllCoefficients>
  static bool prepare_tile(const Tile& tile, AllCoefficients& c, int64_t* too_wide) {
    return c.template prepare<true>(tile, too_wide) &&
           (tile.batch ||
            c.prepare_dx(tile, 0, tile.statistics(), tile.sum_g, tile.sum_gx, too_wide));
  }

  // Sums a batch's x and dy, and computes the coefficients of its dx.
  template <class Format, bool across, Form form>
  static bool prepare_batch(const Tile& tile, Coefficients<typename Format::Real, across, form>& c,
                            int64_t top, int64_t count, int64_t* too_wide) {
    using Seen = typename Format::template Seeing<form == Form::channel>;
    if (!GradientSums::find<Seen, across, form>(tile, top, count, too_wide)) return false;
    KernelMemory& memory = *tile.memory;
    if (form != Form::channel) {
      return c.prepare_dx(tile, top, count, memory.first, memory.second, too_wide);
    }
    // These sums are the parameters' gradients.
    copy_statistics(memory.first, count, tile.first + top);
    copy_statistics(memory.second, count, tile.second + top);
    weigh(memory.first, tile.channel_weight + top, count, tile.group, memory.per_row[0]);
    weigh(memory.second, tile.channel_weight + top, count, tile.group, memory.per_row[1]);
    return c.prepare_dx(tile, top, count, memory.per_row[0], memory.per_row[1], too_wide);
  }

  // A function of (column, lanes) that gives one row of dx, and writes the other gradients.
  template <class Format, bool across, Form form, class Pointwise>
  static auto dx_of(const Tile& tile, const Pointwise& stages, Row row) {
    using Real = typename Format::Real;
    Real *dbias, *dweight;
    if constexpr (std::is_same_v<Real, float>) {
      dbias = tile.recent_dbias, dweight = tile.recent_dweight;
    } else {
      dbias = tile.dbias, dweight = tile.dweight;
    }
    const auto& c = CoefficientsOf<Format, across, form>::of(tile);
    const int64_t statistic = c.statistic_of(tile, row);
    return [&, dbias, dweight,
            inside = read_inside<Format, across, form, true>(tile, stages, row, tile.prefetches),
            weighted = times_weight<Format, across, form>(tile, row),
            standard = c.standard.from(statistic), factor = c.dy_factor.from(statistic),
            correction = c.correction.from(statistic),
            affine = c.template affine_of<Format>(tile, row),
            dtotal = read_row<Format>(tile.dtotal, row, tile.prefetches),
            earlier = read_row<Format>(tile.dx, row),
            write_copy = write_row<Format>(tile.dx_copy, row),
            write_dgate = write_row<Format>(tile.dgate, row),
            write_dskip = write_row<Format>(tile.dskip, row)](int64_t i, auto lanes) {
      auto in = inside(i, lanes);
      if (form != Form::channel && !across && dweight) {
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
      if (Format::kFused && tile.dx.accumulate) dx = dx + earlier(i, lanes);
      return dx;
    };
  }
};

}  // namespace

constexpr OperationKernels gradient_sums = kernels_of<GradientSums>();
constexpr OperationKernels parameter_sums = kernels_of<ParameterSums>();
constexpr OperationKernels input_gradient = kernels_of<InputGradient>();

}  // namespace pynorm::cpu::PYNORM_ISA
