// The general kernels. Parts are reduced, parts merge into cells, cells and ranks merge into
// statistics, and those are applied. Backward, the two sums travel as a Moments' mean and m2.
#include "cuda/device/stage_math.cuh"
#include "cuda/runtime/operators.h"
#include "general_plan.cuh"

namespace pynorm::cuda::general {

// Three arrays with a value per cell, as ranks send them.
struct Cells {
  __device__ __forceinline__ Moments get(int64_t cell, int64_t rank) const {
    const double* own = values + rank * 3 * count + cell;
    return {own[0], own[count], own[2 * count]};
  }
  __device__ __forceinline__ void put(int64_t cell, Moments moments) const {
    values[cell] = moments.count;
    values[count + cell] = moments.mean, values[2 * count + cell] = moments.m2;
  }

  double* values;
  int64_t count;
};

// One pack of a row. Slots that are masked out, or past the row's end, are never used.
template <class Real>
struct Line {
  __device__ __forceinline__ bool counts(int i) const { return flags >> 8 * i & 0xff; }
  __device__ __forceinline__ int64_t index(Slot slot, int i) const {
    return offsets[slot] + i * plan.step(slot);
  }
  __device__ __forceinline__ int64_t statistic(int i) const {
    return group.divide(index(Slot::cell, i)).quotient;
  }
  __device__ __forceinline__ Values read(Slot slot, Vector array) const {
    return array.data && flags ? load_values(array, offsets[slot], count) : Values{};
  }

  __device__ __forceinline__ double standard(double x, const double* mean, const double* rstd,
                                             int i) const {
    if (problem.has(Stages::from_output)) return x;
    return (mean ? x - mean[statistic(i)] : x) * rstd[statistic(i)];
  }
  __device__ __forceinline__ double weighted(double v, int i) const {
    return problem.weight ? v * (problem.weight[index(Slot::weight, i)] + problem.weight_offset)
                          : v;
  }
  // The activation's input.
  __device__ __forceinline__ double argument(double standard, double skip, int i) const {
    const double z = weighted(standard, i);
    return add(problem.bias ? z + problem.bias[index(Slot::bias, i)] : z, skip);
  }

  __device__ __forceinline__ double y(double standard, double skip, int i) const {
    const double z = argument(standard, skip, i);
    return problem.has(kActivations) ? stages().epilogue(static_cast<Real>(z), nullptr, nullptr)
                                     : z;
  }
  __device__ __forceinline__ double dz(double dy, double standard, double skip, int i) const {
    if (!problem.has(kActivations)) return dy;
    const auto z = [&] { return static_cast<Real>(argument(standard, skip, i)); };
    return stages().epilogue_adjoint(static_cast<Real>(dy), z, nullptr, nullptr);
  }
  __device__ __forceinline__ auto stages() const {
    return Pointwise<Math<Real>, kActivations>(problem.pipeline);
  }

  const GeneralProblem& problem;
  const Plan& plan;
  const Divisor& group;
  const Offsets& offsets;
  int count;
  uint32_t flags = load_flags(problem.where, offsets[Slot::where], plan.step(Slot::where), count);
};

// What differs between the directions. Real is what an activation is computed in.
template <class Real>
struct Forward : GeneralForward {
  // A thread sums around its first value, which loses little accuracy over the few values that it
  // takes.
  struct Sums {
    __device__ __forceinline__ Moments result(bool centred) const {
      if (!centred || count == 0) return {count, 0, second};
      const double rest = first / count, m2 = second - first * rest;
      return {count, centre + rest, m2 < 0 ? 0 : m2};
    }

    double count, centre, first, second;
  };

  __device__ __forceinline__ static Moments merged(Moments a, Moments b) {
    return b.count == 0 ? a : merge(a, b);
  }

  __device__ __forceinline__ void reduce(const Line<Real>& line, Sums (&sums)[pack_values]) const {
    const Values values = line.read(Slot::x, x);
#pragma unroll
    for (int i = 0; i < pack_values; ++i) {
      if (!line.counts(i)) continue;
      Sums& own = sums[i];
      if (own.count == 0 && scaling.centred && isfinite(values[i])) own.centre = values[i];
      const double d = values[i] - own.centre;
      own.count += 1, own.first += d, own.second = fma(d, d, own.second);
    }
  }

  __device__ __forceinline__ Moments finish(int64_t, Moments cell) const { return cell; }

  __device__ __forceinline__ void conclude(int64_t index, Moments moments) const {
    double spread = averages ? moments.m2 / fmax(moments.count, 1.0) : moments.m2;
    if (given_mean) moments.mean = given_mean[index];
    if (given_variance) spread = given_variance[index];
    update_running(index, moments);
    if (count) count[index] = moments.count;
    if (variance) variance[index] = spread;
    if (mean) mean[index] = moments.mean;
    rstd[index] = given_rstd ? given_rstd[index] : scaling.rstd(spread);
  }

  __device__ __forceinline__ void apply(const Line<Real>& line, double poison) const {
    const Values values = line.read(Slot::x, x), skips = line.read(Slot::skip, skip);
    Values result{};
#pragma unroll
    for (int i = 0; i < pack_values; ++i) {
      if (!line.counts(i)) continue;
      result.values[i] = line.y(line.standard(values[i], mean, rstd, i), skips[i], i) * poison;
    }
    store_values(y, line.offsets[Slot::out], line.count, result);
  }
};

template <class Real>
struct Backward : GeneralBackward {
  struct Sums {
    __device__ __forceinline__ Moments result(bool) const { return {count, first, second}; }

    double count, first, second;
  };

  __device__ __forceinline__ static Moments merged(Moments a, Moments b) {
    return {a.count + b.count, a.mean + b.mean, a.m2 + b.m2};
  }

  // Calls visit(slot, x̂, dz) for the slots that count.
  template <class Visit>
  __device__ __forceinline__ void each_value(const Line<Real>& line, Visit visit) const {
    const Values values = line.read(Slot::x, x), gradients = line.read(Slot::dy, dy);
    const Values skips = has(kActivations) ? line.read(Slot::skip, skip) : Values{};
#pragma unroll
    for (int i = 0; i < pack_values; ++i) {
      if (!line.counts(i)) continue;
      const double standard = line.standard(values[i], mean, rstd, i);
      visit(i, standard, line.dz(gradients[i], standard, skips[i], i));
    }
  }

  __device__ __forceinline__ void reduce(const Line<Real>& line, Sums (&sums)[pack_values]) const {
    each_value(line, [&](int i, double standard, double dz) {
      const double term = weighs_values() ? line.weighted(dz, i) : dz;
      sums[i] = {sums[i].count + 1, sums[i].first + term, fma(term, standard, sums[i].second)};
    });
  }

  __device__ __forceinline__ Moments finish(int64_t index, Moments cell) const {
    if (cell_dz) cell_dz[index] = cell.mean;
    if (cell_dz_standard) cell_dz_standard[index] = cell.m2;
    if (!weight || !weight_period) return cell;
    const double factor =
        weight[index - wide_quotient(index, weight_period) * weight_period] + weight_offset;
    return {cell.count, cell.mean * factor, cell.m2 * factor};
  }

  __device__ __forceinline__ void conclude(int64_t index, Moments sums) const {
    const double divisor = averages ? fmax(sums.count, 1.0) : 1;
    mean_g[index] = scaling.mean_g(sums.mean / divisor);
    mean_gx[index] = scaling.mean_gx(sums.m2 / divisor, rstd[index]);
  }

  __device__ __forceinline__ void apply(const Line<Real>& line, double poison) const {
    Values of_x{}, of_skip{};
    each_value(line, [&](int i, double standard, double dz) {
      const int64_t index = line.statistic(i);
      double g = line.weighted(dz, i);
      if (mean_g) g -= fma(standard, mean_gx[index], mean_g[index]);
      of_x.values[i] = g * rstd[index] * poison, of_skip.values[i] = dz * poison;
    });
    const auto write = [&](Slot slot, Vector to, Values result, bool accumulates) {
      if (!to.data) return;
      if (accumulates) {
        const Values earlier = load_values(to, line.offsets[slot], line.count);
#pragma unroll
        for (int i = 0; i < pack_values; ++i) result.values[i] += earlier[i];
      }
      store_values(to, line.offsets[slot], line.count, result);
    };
    write(Slot::dskip, dskip, of_skip, accumulate_dskip), write(Slot::out, dx, of_x, accumulate_dx);
  }

  double *mean_g, *mean_gx;  // per statistic, if corrects()
};

// Runs as one block. Bad offsets are replaced by one segment that has all the rows, followed by
// empty segments.
__global__ void __launch_bounds__(block_threads)
    check_segments_kernel(const Segments given, int64_t count, int64_t total,
                          const CheckedSegments checked) {
  wait_for_previous_kernel();
  bool is_bad = given[0] != 0 || given[count] != total;
  for (int64_t i = threadIdx.x; i < count; i += block_threads) is_bad |= given[i] > given[i + 1];
  is_bad = __syncthreads_or(is_bad);
  for (int64_t i = threadIdx.x; i <= count; i += block_threads) {
    checked.offsets[i] = !is_bad ? given[i] : i == 0 ? 0 : total;
  }
  if (threadIdx.x == 0) *checked.poison = is_bad ? NAN : 1;
}

template <template <class> class Job, class Real>
__global__ void __launch_bounds__(block_threads, 2)
    reduce_parts_kernel(const __grid_constant__ Job<Real> job, const __grid_constant__ Plan plan,
                        const Divisor group, Moments* partials) {
  const Team team(plan.shift);
  wait_for_previous_kernel();
  const Plan::Part part = plan.part_of(team);
  typename Job<Real>::Sums sums[pack_values] = {};
  plan.each_pack(team, part, [&](const Offsets& offsets, int count) {
    job.reduce({job, plan, group, offsets, count}, sums);
  });
  const auto merge = [](Moments a, Moments b) { return Job<Real>::merged(a, b); };
  const int64_t column = plan.first_column(team, part);
  Moments along{};
#pragma unroll
  for (int i = 0; i < pack_values; ++i) {
    const Moments own = sums[i].result(job.scaling.centred);
    if (plan.across) {
      const Moments total = team.merged(own, plan.lanes, merge);
      if (team.member < plan.lanes && column + i < part.right) {
        partials[part.slab * plan.width + column + i] = total;
      }
    } else {
      along = merge(along, own);
    }
  }
  if (plan.across) return;
  along = team.merged(along, 1, merge);
  if (team.member == 0 && part.right > 0) partials[team.index] = along;
}

// The merge of get(0) to get(count - 1), in a team's first member.
template <class Job, class Get>
__device__ __forceinline__ Moments merge_all(const Team& team, int64_t count, Get get) {
  Moments total{};
#pragma unroll 1
  for (int64_t i = team.member; i < count; i += 1 << team.shift) total = Job::merged(total, get(i));
  return team.merged(total, 1, [](Moments a, Moments b) { return Job::merged(a, b); });
}

template <class Job>
__global__ void __launch_bounds__(block_threads)
    merge_parts_kernel(const __grid_constant__ Job job, const __grid_constant__ Plan plan,
                       int shift, const Moments* partials, const Cells cells) {
  const Team team(shift);
  wait_for_previous_kernel();
  const bool exists = team.index < cells.count;
  const Plan::Partials own = exists ? plan.partials_of(team.index) : Plan::Partials{};
  const Moments total = merge_all<Job>(
      team, own.count, [&](int64_t i) { return partials[own.first + i * own.stride]; });
  if (!exists || team.member != 0) return;
  const double poison = plan.poison();
  cells.put(team.index,
            job.finish(team.index, {total.count * poison, total.mean * poison, total.m2 * poison}));
}

// A statistic has several cells, or one on each of several ranks. A frozen one has none.
template <class Job>
__global__ void __launch_bounds__(block_threads)
    merge_cells_kernel(const __grid_constant__ Job job, int shift, const Cells cells,
                       int64_t statistics, int64_t entries) {
  const Team team(shift);
  wait_for_previous_kernel();
  const bool exists = team.index < statistics;
  const Moments total = merge_all<Job>(team, exists ? entries : 0, [&](int64_t i) {
    return job.exchange ? cells.get(team.index, i) : cells.get(team.index * job.group + i, 0);
  });
  if (exists && team.member == 0) job.conclude(team.index, total);
}

template <template <class> class Job, class Real>
__global__ void __launch_bounds__(block_threads, 2)
    apply_kernel(const __grid_constant__ Job<Real> job, const __grid_constant__ Plan plan,
                 const Divisor group) {
  const Team team(plan.shift);
  wait_for_previous_kernel();
  const double poison = plan.poison();
  plan.each_pack(team, plan.part_of(team), [&](const Offsets& offsets, int count) {
    job.apply({job, plan, group, offsets, count}, poison);
  });
}

static CheckedSegments checked_segments(const GeneralProblem& problem, const Queue& queue,
                                        Workspace& workspace) {
  if (!problem.segments.data) return {};
  const int64_t count = problem.walk->sets.count();
  const CheckedSegments checked{workspace.take<int64_t>(count + 1), workspace.take<double>(1)};
  queue.launch(check_segments_kernel, {1, block_threads}, problem.segments, count,
               problem.walk->rows.count(), checked);
  return checked;
}

// The log2 of the threads in a team that merges this many entries.
static int shift_for(int64_t entries) {
  return std::min(ceil_log2(ceil_div(entries, 4)), ceil_log2(block_threads));
}

struct Steps {
  bool reduces, concludes, applies;
};

// The two jobs differ only in the activation's precision. `narrow` also serves the kernels that
// have no activation.
template <template <class> class Job>
void run_steps(const Job<float>& narrow, const Job<double>& wide, Steps steps, const Queue& queue,
               Workspace& workspace) {
  const GeneralProblem& problem = narrow;
  require_stages(problem.pipeline.stages, GeneralProblem::kStages, "CUDA's general kernels");
  const Plan plan(problem, checked_segments(problem, queue, workspace));
  const Divisor group(problem.group);
  const bool is_wide = problem.has(kActivations) && problem.activates_in_float64();
  Cells cells{nullptr, problem.walk->cells()};
  int64_t entries = 0;
  if (steps.reduces) {
    const int ranks = problem.exchange ? problem.exchange->size() : 0;
    Moments* const partials = workspace.take<Moments>(plan.partial_count());
    cells.values = workspace.take<double>((1 + ranks) * 3 * cells.count);
    is_wide
        ? queue.launch(reduce_parts_kernel<Job, double>, plan.grid(), wide, plan, group, partials)
        : queue.launch(reduce_parts_kernel<Job, float>, plan.grid(), narrow, plan, group, partials);
    const int shift = shift_for(plan.usual_partials());
    queue.launch(merge_parts_kernel<Job<float>>, Team::grid(cells.count, shift), narrow, plan,
                 shift, partials, cells);
    entries = problem.exchange ? ranks : problem.group;
    if (problem.exchange) {
      const double* mine = std::exchange(cells.values, cells.values + 3 * cells.count);
      problem.exchange->all_gather(mine, cells.values, 3 * cells.count, queue.context());
    }
  }
  if (steps.concludes) {
    const int shift = shift_for(entries);
    const int64_t statistics = cells.count / problem.group;
    queue.launch(merge_cells_kernel<Job<float>>, Team::grid(statistics, shift), narrow, shift,
                 cells, statistics, entries);
  }
  if (!steps.applies) return;
  is_wide ? queue.launch(apply_kernel<Job, double>, plan.grid(), wide, plan, group)
          : queue.launch(apply_kernel<Job, float>, plan.grid(), narrow, plan, group);
}

}  // namespace pynorm::cuda::general

namespace pynorm::cuda {

void run(const GeneralForward& given, const Queue& queue, Workspace& workspace) {
  GeneralForward problem = given;
  const int64_t statistics = problem.walk->cells() / problem.group;
  if (!problem.mean && problem.scaling.centred) problem.mean = workspace.take<double>(statistics);
  if (!problem.rstd) problem.rstd = workspace.take<double>(statistics);
  general::run_steps<general::Forward>(
      {problem}, {problem}, {!problem.has(Stages::frozen), true, problem.y.data != nullptr}, queue,
      workspace);
}

void run(const GeneralBackward& problem, const Queue& queue, Workspace& workspace) {
  const int64_t statistics = problem.corrects() ? problem.walk->cells() / problem.group : 0;
  double *mean_g = workspace.take<double>(statistics),
         *mean_gx = workspace.take<double>(statistics);
  general::run_steps<general::Backward>(
      {problem, mean_g, mean_gx}, {problem, mean_g, mean_gx},
      {problem.reduces(), problem.corrects(), problem.dx.data || problem.dskip.data}, queue,
      workspace);
}

}  // namespace pynorm::cuda
