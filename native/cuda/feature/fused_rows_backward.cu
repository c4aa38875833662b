// Rows backward with every stage. As in rows_backward.cu, a team takes row after row with the next
// one in flight. It reads a row from its tiles twice, since registers could not hold every stage's
// values.
#include "cuda/runtime/operators.h"
#include "gradient_tiles.cuh"
#include "row_sums.cuh"

namespace pynorm::cuda {

// Which rows a team takes. Its running sums must not cross from one set of parameters to the next.
// So either several blocks share each set, or teams take whole sets and write their gradients
// themselves.
struct RowWalk {
  RowWalk(const FeatureBackward& problem, const Teams& teams, int64_t resident_blocks) {
    sets = problem.has(Stages::parameter_sets) ? problem.shape.outer : 1;
    set_rows = teams.count / sets;
    const int64_t most_rows = most_summed_rows(problem.x.dtype);
    const int64_t wave = std::max<int64_t>(resident_blocks / teams.parts.value(), 1);
    // Partial rows for many small sets would be nearly as large as x.
    takes_sets = sets > 1 &&
                 (set_rows == 1 || (set_rows <= most_rows && 2 * sets >= wave * teams.per_block));
    if (takes_sets) {
      turns = ceil_div(sets, wave * teams.per_block) * set_rows;
      batches = ceil_div(ceil_div(teams.count, turns), teams.per_block);
      return;
    }
    // The turns that one block would need for a set.
    const int64_t alone = ceil_div(set_rows, teams.per_block);
    const int64_t wanted = count_partial_rows(teams, resident_blocks, problem.x.dtype) / sets;
    turns = std::min(ceil_div(alone, std::max<int64_t>(wanted, 1)), most_rows);
    set_batches = Divisor(ceil_div(alone, turns));
    batches = sets * set_batches.value();
    step = set_batches.value() * teams.per_block;
  }

  struct Rows {
    int64_t first, end;
  };

  template <class Team>
  __device__ __forceinline__ Rows rows_of(const Team& team, const Teams& teams) const {
    if (takes_sets) return {team.index() * turns, min((team.index() + 1) * turns, teams.count)};
    const auto [set, batch] = set_batches.divide(team.batch);
    return {set * set_rows + int64_t{batch} * teams.per_block + team.span, (set + 1) * set_rows};
  }

  int64_t sets, set_rows, step = 1;
  bool takes_sets;
  int turns;
  int64_t batches;
  Divisor set_batches;  // blocks per set; each leaves a partial row
};

template <class Real, int Packs, int Width>
__device__ __forceinline__ void clear(Real (&part)[Packs][Width]) {
#pragma unroll
  for (int i = 0; i < Packs * Width; ++i) part[i / Width][i % Width] = 0;
}

// Writes a parameter set's gradient, and clears the sums for the next set.
template <class A>
__device__ __forceinline__ void finish_set(const ParameterGradient& gradient, int64_t length,
                                           const FeaturePlace<A, false>& place, RowPart<A>& sums) {
  if (!gradient.data) return;
#pragma unroll
  for (int k = 0; k < packs_per_thread<A>; ++k) {
    if (k >= place.share.packs) break;
    store_or_add(place.line(gradient, length), gradient.accumulate, place.share, k, A::width,
                 sums[k]);
  }
  clear(sums);
}

template <class A, class Real = typename A::Real>
__global__ void __launch_bounds__(largest_row_block<A>, 1)
    fused_rows_backward_kernel(const FeatureBackward problem, const FeaturePlan plan,
                               const Step step, const GradientPlan<Real> gradient,
                               const FeatureActivator<A> activator, const RowWalk walk,
                               const unsigned bytes_per_turn) {
  constexpr int packs = packs_per_thread<A>;
  using Place = FeaturePlace<A, false>;
  Team<Real, 2> team(plan.teams, step);
  const RowWalk::Rows rows = walk.rows_of(team, plan.teams);
  // Teams with no row left still run, since they must reach their block's barriers.
  const auto place_of = [&](int64_t row) {
    return Place(problem.shape, plan, row < rows.end ? row : plan.teams.count, team.lane());
  };
  const auto tiles_of = [&](const Place& place, int turn) {
    return GradientTiles<A>(problem, place.share, packs,
                            team.other_shared_memory() + (turn & 1) * bytes_per_turn);
  };
  wait_for_previous_kernel();

  RowPart<A> weight, dweight = {}, dbias = {};
  Statistic next_statistic{0, 1};
  int64_t row = rows.first - walk.step;
  // Turn -1 only starts loading the first row.
#pragma unroll 1
  for (int turn = -1; turn < walk.turns; ++turn, row += walk.step) {
    const Normalizer<Real> normalize[] = {normalizer_for<Real>(next_statistic)};
    uint32_t is_clamped = gradient.corrector.is_clamped(next_statistic.rstd);
    forget_derived(is_clamped);  // or rstd would keep two registers until it is needed
    const Place next = place_of(row + walk.step);
    tiles_of(next, turn + 1).request(next, step);
    if (next.owned.count)
      next_statistic = read_statistic(problem.mean, problem.rstd, next.owned.first);
    if (walk.takes_sets) next.prefetch(problem, problem.weight);
    wait_for_copies<1>();
    if (turn < 0) continue;

    const Place place = place_of(row);
    GradientTiles<A> tiles = tiles_of(place, turn);
    const bool is_own = Place::has_own_parameters(problem);
    bool loads_weight = turn == 0 || is_own || (walk.takes_sets && place.inner() == 0);
    if (problem.has(kActivations)) {
      tiles.undo_activation(place, normalize, gradient, activator);
      clear(weight), loads_weight = true;  // the activation has used its registers
    }
    Real sums[2] = {};
#pragma unroll
    for (int k = 0; k < packs; ++k) {
      if (k >= place.share.packs) break;
      if (loads_weight) {
        const auto values = place.values_of(problem, problem.weight, k, 0);
#pragma unroll
        for (int i = 0; i < A::width; ++i) weight[k][i] = values[i] + gradient.weight_offset;
      }
      tiles.each_term(k, normalize, [&](int i, Real dy, Real normalized) {
        const Real g = is_own ? dy : affine_adjoint(dy, weight[k][i]);
        dbias[k][i] += dy, dweight[k][i] = fma(dy, normalized, dweight[k][i]);
        sums[0] += g, sums[1] = fma(g, normalized, sums[1]);
      });
    }
    if (walk.takes_sets && step != Step::reduce && place.inner() == walk.set_rows - 1) {
      finish_set(problem.dweight, problem.shape.reduced, place, dweight);
      finish_set(problem.dbias, problem.shape.reduced, place, dbias);
    }

    Correction<Real> correct[1];
    if (!sums_statistics(problem) ||
        !find_correction(team, plan, step, gradient, row, place.owned.count, sums, is_clamped,
                         correct[0])) {
      continue;
    }
    if (is_own) {
      if (step == Step::whole && place.owned.count && team.lane() == 0) {
        store_gradients(problem.dbias, problem.dweight, row, sums[0], sums[1]);
      }
      if (!has_full_result(problem)) continue;
      correct[0] = correct[0].times(weight[0][0]);
    }
#pragma unroll
    for (int k = 0; k < packs; ++k) {
      if (k >= place.share.packs) break;
      tiles.store_gradients(place, k, A::width, normalize, correct, weight[k]);
    }
  }
  if (step != Step::reduce) store_partial_rows<A>(dbias, dweight, problem, plan, gradient, team);
}

template <class A>
static void launch(Tag<A>, const FeatureBackward& problem, const Queue& queue,
                   Workspace& workspace) {
  using Real = typename A::Real;
  const auto kernel = fused_rows_backward_kernel<A>;
  const size_t row_bytes = packs_per_thread<A> * GradientTiles<A>::bytes_per_round(problem);
  const FeaturePlan plan(problem.shape, A::width,
                         plan_row_teams<A>(problem.shape, 2 * row_bytes, queue.device()));
  Grid grid = Team<Real, 2>::grid(plan.teams, 2 * row_bytes);
  const RowWalk walk(problem, plan.teams,
                     queue.resident_blocks(reinterpret_cast<const void*>(kernel), grid));
  grid.blocks = walk.batches * plan.teams.parts.value();

  const GradientPlan<Real> gradient(problem, plan, walk.takes_sets ? 0 : walk.batches, workspace);
  const int64_t length = problem.shape.reduced;
  const ChannelShape partials{walk.sets, walk.set_batches.value(), length, 1, length};
  const auto bytes_per_turn = static_cast<unsigned>(row_bytes * grid.threads);
  run_backward_steps(problem, plan, gradient, partials, queue, [&](Step step) {
    queue.launch(kernel, grid, problem, plan, step, gradient, FeatureActivator<A>(problem), walk,
                 bytes_per_turn);
  });
}

void run_fused_rows(const FeatureBackward& problem, const Queue& queue, Workspace& workspace) {
  with_fused_feature_access(problem, {problem.dy, problem.dtotal, problem.dx_copy, problem.gate},
                            problem.shape.reduced,
                            [&](auto access) { launch(access, problem, queue, workspace); });
}

}  // namespace pynorm::cuda
