// Layer, RMS and L2 norm of rows, backward, in one pass over x and dy. A team takes row after row,
// with the next one in flight. The weight and the running sums for dweight and dbias stay in
// registers. Each block leaves those sums as one partial row, and a merge adds the partial rows.
#include "cuda/runtime/operators.h"
#include "row_sums.cuh"

namespace pynorm::cuda {

// The byte offsets from a team's row to its next, which save a multiplication. Where rows are
// unevenly spaced, some steps carry from the inner axis to the outer.
struct RowStep {
  struct Bytes {
    int64_t usual, with_carry;
  };

  RowStep(const FeatureBackward& problem, int64_t rows)
      : rows(rows), inner(rows % problem.shape.inner) {
    const auto bytes = [&](const FeatureOperand& operand) -> Bytes {
      const int64_t usual =
          rows / problem.shape.inner * operand.outer_stride + inner * operand.inner_stride;
      const int64_t carry = operand.outer_stride - problem.shape.inner * operand.inner_stride;
      return {usual * size_of_float(operand.dtype), (usual + carry) * size_of_float(operand.dtype)};
    };
    x = bytes(problem.x), dy = bytes(problem.dy), dtotal = bytes(problem.dtotal),
    dx = bytes(problem.dx);
  }

  int64_t rows, inner;
  Bytes x, dy, dtotal, dx;
};

// A thread's packs of one row, in each array.
template <class A>
struct Row {
  __device__ __forceinline__ Row(const FeatureBackward& problem,
                                 const FeaturePlace<A, false>& place)
      : index(place.owned.first),
        inner(place.inner()),
        x(place.line(problem.x)),
        dy(place.line(problem.dy)),
        dtotal(place.line(problem.dtotal)),
        dx(place.line(problem.dx)) {}

  __device__ __forceinline__ Row after(const RowStep& step, const FeatureShape& shape) const {
    Row next = *this;
    next.index += step.rows, next.inner += step.inner;
    const bool carries = next.inner >= shape.inner;
    if (carries) next.inner -= shape.inner;
    const auto of = [&](const RowStep::Bytes& bytes) {
      return carries ? bytes.with_carry : bytes.usual;
    };
    next.x.advance(of(step.x)), next.dy.advance(of(step.dy));
    next.dtotal.advance(of(step.dtotal)), next.dx.advance(of(step.dx));
    return next;
  }

  int64_t index, inner;
  Line<A> x, dy, dtotal, dx;
};

// Prefetches x and dy of the next row while this one is worked on. Aligned packs are copied to
// slots of shared memory that no other thread reads, so there is no barrier. Unaligned packs are
// prefetched into L2.
template <class A>
class RowsInFlight {
  using Held = typename A::Held;
  static constexpr int packs = packs_per_thread<A>;

 public:
  static constexpr size_t bytes_per_thread = A::aligned ? 2 * 2 * packs * sizeof(Held) : 0;

  __device__ __forceinline__ explicit RowsInFlight(char* shared)
      : slots_(reinterpret_cast<Held*>(shared) + threadIdx.x) {}

  __device__ __forceinline__ void request(const Row<A>& row, int rounds, bool with_dtotal) {
    turn_ ^= 1;
#pragma unroll
    for (int k = 0; k < packs; ++k) {
      if (A::width == 1 || k >= rounds) break;
      if constexpr (A::aligned) {
        start_copy(slot(turn_, 0, k), row.x.address(k));
        start_copy(slot(turn_, 1, k), row.dy.address(k));
      } else {
        prefetch_to_l2(row.x.address(k)), prefetch_to_l2(row.dy.address(k));
      }
      if (with_dtotal) prefetch_to_l2(row.dtotal.address(k));
    }
    if constexpr (A::aligned) wait_for_copies<1>();
  }

  // Reads the row of the request before the latest one.
  __device__ __forceinline__ void take(const Row<A>& row, const Share& share, Held (&x)[packs],
                                       Held (&dy)[packs]) const {
    if constexpr (A::aligned) {
#pragma unroll
      for (int k = 0; k < packs; ++k) {
        x[k] = load_whole<Held>(slot(turn_ ^ 1, 0, k));
        dy[k] = load_whole<Held>(slot(turn_ ^ 1, 1, k));
      }
    } else {
      row.x.load(share, 0, x), row.dy.load(share, 0, dy);
    }
  }

 private:
  __device__ __forceinline__ Held* slot(unsigned turn, int array, int k) const {
    return slots_ + ((turn * 2 + array) * packs + k) * blockDim.x;
  }

  Held* slots_;
  unsigned turn_ = 0;
};

template <class A>
__device__ __forceinline__ void load_weight(const FeatureBackward& problem,
                                            const FeaturePlace<A, false>& place,
                                            typename A::Real offset, RowPart<A>& weight) {
  using Real = typename A::Real;
  with_dtype(problem.weight.dtype, [&](auto tag) {
    using One = Pack<typename decltype(tag)::type, 1>;
#pragma unroll
    for (int k = 0; k < packs_per_thread<A>; ++k) {
      const One* const values =
          static_cast<const One*>(problem.weight.data) + place.position + k * place.step;
      const int count = problem.weight.data ? place.share.template count<A>(k) : 0;
#pragma unroll
      for (int i = 0; i < A::width; ++i) {
        weight[k][i] =
            static_cast<Real>((count && holds<A>(i, count) ? values[i] : One{})[0]) + offset;
      }
    }
  });
}

template <class A, class Real = typename A::Real>
__global__ void __launch_bounds__(largest_row_block<A>, 1)
    rows_backward_kernel(const FeatureBackward problem, const FeaturePlan plan, const Step step,
                         const GradientPlan<Real> gradient, const RowStep row_step) {
  constexpr int packs = packs_per_thread<A>, width = A::width;
  const int64_t rows = plan.teams.count;
  Team<Real, 2> team(plan.teams, step);
  const FeaturePlace<A, false> place(problem.shape, plan, team.index(), team.lane());
  const Share whole_share = plan.rounds.share(team.lane(), true);
  Row<A> row(problem, place);
  RowsInFlight<A> in_flight(team.other_shared_memory());
  Statistic next_statistic{0, 1};
  const auto request = [&](const Row<A>& next) {
    const bool exists = next.index < rows;
    if (exists) next_statistic = read_statistic(problem.mean, problem.rstd, next.index);
    in_flight.request(next, exists ? whole_share.packs : 0, problem.dtotal.data);
  };
  wait_for_previous_kernel();

  request(row);
  RowPart<A> weight, dweight = {}, dbias = {};
  load_weight(problem, place, gradient.weight_offset, weight);

  // Teams with no row left still run, since they must reach their block's barriers.
  for (int64_t first = int64_t{team.batch} * plan.teams.per_block; first < rows;
       first += row_step.rows) {
    const Normalizer<Real> statistic = normalizer_for<Real>(next_statistic);
    const Normalizer<Real> normalize =
        problem.has(Stages::from_output) ? Normalizer<Real>{} : statistic;
    const bool is_clamped = gradient.corrector.is_clamped(next_statistic.rstd);
    const Row<A> current = row;
    request(row = row.after(row_step, problem.shape));
    const bool exists = current.index < rows;
    const Share share{exists ? whole_share.packs : 0, width, whole_share.last};
    typename A::Held x[packs], dy[packs];
    in_flight.take(current, share, x, dy);

    RowPart<A> g, normalized;
    Real sums[2] = {};
#pragma unroll
    for (int k = 0; k < packs; ++k) {
#pragma unroll
      for (int i = 0; i < width; ++i) {
        normalized[k][i] = normalize(x[k][i]),
        g[k][i] = affine_adjoint<Real>(dy[k][i], weight[k][i]);
      }
      if (k >= share.packs) continue;
#pragma unroll
      for (int i = 0; i < width; ++i) {
        if (!holds<A>(i, share.count<A>(k))) continue;
        dbias[k][i] += dy[k][i], dweight[k][i] = fma(dy[k][i], normalized[k][i], dweight[k][i]);
        sums[0] += g[k][i], sums[1] = fma(g[k][i], normalized[k][i], sums[1]);
      }
    }
    if (!problem.dx.data) continue;

    Correction<Real> correct;
    if (!find_correction(team, plan, step, gradient, current.index, exists, sums, is_clamped,
                         correct))
      continue;

#pragma unroll
    for (int k = 0; k < packs; ++k) {
      if (!A::unaligned && k >= share.packs) break;
      Real values[width];
#pragma unroll
      for (int i = 0; i < width; ++i) {
        values[i] = statistic.times_rstd(correct(g[k][i], normalized[k][i]));
      }
      // A loop, since the compiler would turn two ifs into predicated instructions, which cost
      // issue slots even when both are false.
#pragma unroll 1
      for (int addend = !problem.dtotal.data; addend < 1 + problem.accumulate_dx; ++addend) {
        (addend ? Line<A>(current.dx) : Line<A>(current.dtotal)).add_to(share, k, values);
      }
      current.dx.store(k, share.count<A>(k), values);
    }
  }

  if (step != Step::reduce) store_partial_rows<A>(dbias, dweight, problem, plan, gradient, team);
}

namespace {

template <class A>
constexpr size_t shared_bytes_per_thread =
    std::max(RowsInFlight<A>::bytes_per_thread, sizeof(RowPart<A>));

template <class A>
void launch(Tag<A>, const FeatureBackward& problem, const Queue& queue, Workspace& workspace) {
  using Real = typename A::Real;
  const auto kernel = rows_backward_kernel<A>;
  const FeaturePlan plan(
      problem.shape, A::width,
      plan_row_teams<A>(problem.shape, shared_bytes_per_thread<A>, queue.device()));
  Grid grid = Team<Real, 2>::grid(plan.teams, shared_bytes_per_thread<A>);
  const int64_t partial_rows = count_partial_rows(
      plan.teams, queue.resident_blocks(reinterpret_cast<const void*>(kernel), grid),
      problem.x.dtype);
  grid.blocks = partial_rows * plan.teams.parts.value();

  const GradientPlan<Real> gradient(problem, plan, partial_rows, workspace);
  const RowStep row_step(problem, partial_rows * plan.teams.per_block);
  const int64_t length = problem.shape.reduced;
  run_backward_steps(
      problem, plan, gradient, {1, partial_rows, length, 1, length}, queue,
      [&](Step step) { queue.launch(kernel, grid, problem, plan, step, gradient, row_step); });
}

}  // namespace

void run_rows(const FeatureBackward& problem, const Queue& queue, Workspace& workspace) {
  const FeatureOperands operands{problem.dy, problem.dtotal, problem.dx};
  if (!is_within(problem.pipeline.stages, plain_feature_stages)) {
    return run_fused_rows(problem, queue, workspace);
  }
  with_feature_access(problem, operands,
                      [&](auto access) { launch(access, problem, queue, workspace); });
}

}  // namespace pynorm::cuda
