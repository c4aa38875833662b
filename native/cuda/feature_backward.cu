// Layer, RMS and L2 norm, backward, in one pass over x and dy. A team takes row after row, writes
// dx, and keeps running sums for dweight and dbias. Each block leaves those as one partial row,
// and merge_sums() adds the partial rows.
#include "feature.cuh"
#include "operators.h"

namespace pynorm::cuda {

// Beyond this, rounding in the running sums could near the accuracy bound.
constexpr int64_t max_rows_per_team = 64;

// One running sum for each slot of each thread's tile. They live in shared memory, which leaves
// the registers to x and dy.
template <class A>
class ColumnSums {
  using Real = typename A::Real;
  static constexpr int width = pack_bytes / sizeof(Real);
  using Sums = Pack<Real, width>;

 public:
  static constexpr int bytes_per_thread = A::size * sizeof(Real);

  // Takes its memory from `shared`, or does nothing at all where `partial_rows` is null.
  __device__ __forceinline__ ColumnSums(Real* partial_rows, char*& shared)
      : partial_rows_(partial_rows), sums_(reinterpret_cast<Sums*>(shared)) {
    if (!partial_rows_) return;
    shared += bytes_per_thread * threads();
#pragma unroll
    for (int slot = 0; slot < A::size; slot += width) at(slot, thread_in_block()) = {};
  }

  // Replaces each of this thread's sums by add_term(slot, sum).
  template <class Term>
  __device__ __forceinline__ void add(Term add_term) {
    if (!partial_rows_) return;
#pragma unroll
    for (int slot = 0; slot < A::size; slot += width) {
      Sums sums = at(slot, thread_in_block());
#pragma unroll
      for (int i = 0; i < width; ++i) sums.values[i] = add_term(slot + i, sums[i]);
      at(slot, thread_in_block()) = sums;
    }
  }

  // Adds up the block's teams, with adjacent threads on adjacent columns.
  __device__ __forceinline__ void store(const Deal& deal, int part, int64_t row, int64_t length) {
    if (!partial_rows_) return;
    __syncthreads();
    const int members = blockDim.y;
#pragma unroll 1
    for (int item = thread_in_block(); item < members * A::size; item += threads()) {
      const int round = item / (members * A::width), in_round = item % (members * A::width);
      const int member = in_round / A::width, slot = round * A::width + in_round % A::width;
      const int64_t column = (round * deal.lanes + int64_t{part} * members) * A::width + in_round;
      if (column >= length) break;
      double total = 0;
#pragma unroll 1
      for (unsigned crew = 0; crew < blockDim.z; ++crew) {
#pragma unroll 1
        for (unsigned team = 0; team < blockDim.x; ++team) {
          total += at(slot, (crew * members + member) * blockDim.x + team)[slot % width];
        }
      }
      partial_rows_[row * length + column] = static_cast<Real>(total);
    }
  }

 private:
  __device__ __forceinline__ static int threads() { return blockDim.x * blockDim.y * blockDim.z; }
  __device__ __forceinline__ Sums& at(int slot, int thread) {
    return sums_[slot / width * threads() + thread];
  }

  Real* partial_rows_;
  Sums* sums_;
};

template <class Real>
struct BackwardScratch {
  int64_t partial_rows;           // blocks, not counting a team's further ones
  PartialSums<Real> columns;      // for dbias and dweight
  PartialSums<Real> row_parts;    // of split teams: written by Step::reduce
  Correction<Real>* corrections;  // of split teams: read by Step::apply
};

template <class A>
__global__ void __launch_bounds__(largest_block, 1)
    feature_backward_kernel(const FeatureBackward problem, const FeaturePlan plan, const Step step,
                            const BackwardScratch<typename A::Real> scratch) {
  using Real = typename A::Real;
  PairTeam<Real> team(plan.teams, step);
  char* shared = shared_memory() + PairTeam<Real>::shared_bytes(plan.teams);
  ColumnSums<A> dbias(scratch.columns.dy, shared), dweight(scratch.columns.dy_normalized, shared);

  for (int64_t batch = team.batch; batch < plan.teams.batches; batch += scratch.partial_rows) {
    const int64_t row = team.index_in(batch);
    const bool active = row < plan.teams.count;
    const Tile<A> tile = plan.deal.tile<A>(team.lane(), active);
    const Fetched<A> x = tile.fetch(plan.line(problem.x, row));
    const Fetched<A> dy = tile.fetch(plan.line(problem.dy, row));

    const Statistic statistic =
        active ? read_statistic(problem.mean, problem.rstd, row) : Statistic{0, 1};
    const Normalizer<Real> normalize(statistic);
    Real g[A::size], normalized[A::size];
#pragma unroll
    for (int i = 0; i < A::size; ++i) {
      g[i] = dy[i];
      normalized[i] = problem.from_output ? x[i] : normalize(x[i]);
    }
    dbias.add([&](int i, Real sum) { return sum + g[i]; });
    dweight.add([&](int i, Real sum) { return fma(g[i], normalized[i], sum); });
    if (!problem.dx.data) continue;

    apply_weight(problem, tile, g);
    Correction<Real> correct{0, 0};
    if (step == Step::apply) {
      if (active) correct = scratch.corrections[row];
    } else {
      Real sums[2] = {};
      sum_gradient(tile, g, normalized, sums);
      team.sum(sums);
      if (step == Step::reduce) {
        if (active && team.leads_part()) {
          scratch.row_parts.store(row * plan.teams.parts.value() + team.part, sums[0], sums[1]);
        }
        continue;
      }
      correct = correction_from<Real>(problem.scaling, sums[0], sums[1], statistic.rstd);
    }

#pragma unroll
    for (int i = 0; i < A::size; ++i) g[i] = normalize.times_rstd(correct(g[i], normalized[i]));
    if (problem.dtotal.data) tile.add(plan.line(problem.dtotal, row), g);
    if (problem.accumulate_dx) tile.add(plan.line(problem.dx, row), g);
    tile.store(plan.line(problem.dx, row), g);
  }

  dbias.store(plan.deal, team.part, team.batch, problem.shape.reduced);
  dweight.store(plan.deal, team.part, team.batch, problem.shape.reduced);
}

// The largest teams whose running sums fit in shared memory. Room is kept for both, so that the
// bits of dx do not depend on which gradients are wanted.
template <class A>
static TeamLimits team_limits(const Device& device) {
  // Besides the two running sums, a team's two buffers hold under two pairs per thread each.
  constexpr int bytes = 2 * ColumnSums<A>::bytes_per_thread + 8 * sizeof(typename A::Real);
  int threads = largest_block;
  while (threads * bytes > device.shared_bytes) threads /= 2;
  return {threads, device.max_cluster};
}

// As few partial rows as keep the device full, in whole waves of blocks with equal shares.
static int64_t count_partial_rows(const Teams& teams, int64_t resident_blocks) {
  const int64_t wave = std::max<int64_t>(resident_blocks / teams.parts.value(), 1);
  const int64_t rows = round_up(ceil_div(teams.batches, max_rows_per_team), wave);
  return ceil_div(teams.batches, ceil_div(teams.batches, rows));
}

template <class A>
static void launch(Tag<A> access, const FeatureBackward& problem, const Queue& queue,
                   Workspace& workspace) {
  using Real = typename A::Real;
  const auto kernel = feature_backward_kernel<A>;
  const FeaturePlan plan(access, problem.shape, team_limits<A>(queue.device()));
  const Teams& teams = plan.teams;
  Grid grid = PairTeam<Real>::grid(teams);
  BackwardScratch<Real> scratch{teams.batches, {}, {}, nullptr};

  if (teams.split && problem.dx.data) {
    scratch.row_parts = {teams.count * teams.parts.value(), true, true, workspace};
    scratch.corrections = workspace.take<Correction<Real>>(teams.count);
    queue.launch(kernel, grid, problem, plan, Step::reduce, scratch);
    merge_sums<Real>(scratch.row_parts, plan.partials(),
                     {{}, {}, scratch.corrections, problem.scaling, problem.rstd}, queue,
                     workspace);
  }

  const int64_t length = problem.shape.reduced;
  const bool with_dbias = problem.dbias.data, with_dweight = problem.dweight.data;
  if (with_dbias || with_dweight) {
    const size_t sums_bytes = teams.threads() * ColumnSums<A>::bytes_per_thread;
    Grid with_both = grid;  // so that wanting one gradient cannot change the bits of the other
    with_both.shared_bytes += 2 * sums_bytes;
    scratch.partial_rows = count_partial_rows(
        teams, queue.resident_blocks(reinterpret_cast<const void*>(kernel), with_both));
    grid.shared_bytes += (with_dbias + with_dweight) * sums_bytes;
    grid.blocks = scratch.partial_rows * teams.parts.value();
    scratch.columns = {scratch.partial_rows * length, with_dbias, with_dweight, workspace};
  }
  queue.launch(kernel, grid, problem, plan, teams.split ? Step::apply : Step::whole, scratch);
  if (with_dbias || with_dweight) {
    merge_sums<Real>(scratch.columns, {1, scratch.partial_rows, length, 1, length},
                     {problem.dweight, problem.dbias}, queue, workspace);
  }
}

void run(const FeatureBackward& problem, const Queue& queue, Workspace& workspace) {
  with_feature_access<false>(problem, {problem.dy, problem.dtotal, problem.dx}, {},
                             [&](auto access) { launch(access, problem, queue, workspace); });
}

}  // namespace pynorm::cuda
