// Layer, RMS and L2 norm, forward, with every stage: add, gate, statistics, affine, activation or
// gate, quantize. As in feature_forward.cu, a team keeps its row or its columns on chip.
#include "cuda/runtime/operators.h"
#include "quantize.cuh"

namespace pynorm::cuda {

template <class A, bool Columns>
using FusedTeam = Team<typename A::Real, Columns ? 2 * A::width : 2>;

template <class A, bool Columns, class Real = typename A::Real>
__global__ void __launch_bounds__(Columns ? largest_column_block : threads_with(80),
                                  Columns ? 2 : 1)
    fused_forward_kernel(const FeatureForward problem, const FeaturePlan plan,
                         const QuantizePlan quantize, const FeatureActivator<A> activator,
                         const __grid_constant__ StatisticsPlan<Real> statistics) {
  using Held = typename A::Held;
  constexpr int width = A::width, S = FeaturePlace<A, Columns>::statistics;
  FusedTeam<A, Columns> team(plan.teams, statistics.step);
  const FeaturePlace<A, Columns> place(problem.shape, plan, team.index(), team.lane());
  char* shared = team.other_shared_memory();
  const bool adds = problem.residual.data, gates_first = problem.has(Stages::gate_x);
  const bool gates = gates_first || (problem.gate.data && statistics.step != Step::reduce);
  // The tiles of x and of the gate have room for float32, so that stages can write their results
  // back in place.
  const int rounds = plan.rounds.count;
  SharedTile<A> x(place.share, rounds, shared, DType::float32),
      gate(place.share, problem.gate.data ? rounds : 0, shared, DType::float32),
      residual(place.share, adds ? rounds : 0, shared, problem.residual.dtype);
  wait_for_previous_kernel();

  x.request(place.line(problem.x));
  if (adds) residual.request(place.line(problem.residual));
  if (gates) gate.request(place.line(problem.gate));
  if (!Columns && statistics.step != Step::reduce) {
    place.prefetch(problem, problem.weight), place.prefetch(problem, problem.bias);
  }
  x.await();

  SharedTile<A> values = x.holding(DType::float32), factors = gate.holding(DType::float32);
  x.each([&](int round, int count) {
    Held pack = x[round];
    if (adds) {
      const Held addend = residual[round];
#pragma unroll
      for (int i = 0; i < width; ++i) pack.values[i] = add(pack.values[i], addend.values[i]);
      // What is normalized is the rounded sum.
      pack = place.line(problem.total).store(round, count, pack.values);
    }
    if (gates) {
      Held opened = gate[round];
#pragma unroll
      for (Real& value : opened.values) {
        value = open_gate<MathOf<A>>(problem.pipeline.gate_activation, value).factor;
      }
      factors.set(round, opened);
    }
    values.set(round, pack);
  });

  Normalizer<Real> normalize[S];
  const auto first_factors = [&](int round) {
    return gates_first ? factors[round] : pack_of_all<Held>(Real{1});
  };
  if (!find_normalizers<Norms::features>(team, values, plan.teams, statistics, place.owned,
                                         normalize, problem.has(kKinkedActivations),
                                         first_factors)) {
    return;
  }

  const auto weight_offset = static_cast<Real>(problem.weight_offset);
  const bool quantizes = !Columns && is_8_bit(problem.y.dtype);
  values.each([&](int round, int count) {
    const auto weight = place.values_of(problem, problem.weight, round, 1);
    Held pack = values[round];
    const auto gain = [&](int i) { return weight[i / S] + weight_offset; };
    if (gates) {
      const Held factor = factors[round];
#pragma unroll
      for (int i = 0; i < width; ++i) {
        const Real normalized = normalize[i % S](pack[i], gates_first ? factor[i] : 1);
        pack.values[i] =
            Gate<Real>{gates_first ? 1 : factor[i], 0}.apply(affine<Real>(normalized, gain(i)));
      }
    } else {
      const auto bias = place.values_of(problem, problem.bias, round, 0);
#pragma unroll
      for (int i = 0; i < width; ++i) {
        pack.values[i] =
            affine<Math<Real>, Real, Real>(normalize[i % S](pack[i]), gain(i), bias[i / S]);
      }
      activator.forward(pack.values);
    }
    if (quantizes) return values.set(round, pack);
    place.line(problem.y).store(round, count, pack.values);
  });
  if constexpr (!Columns) {
    if (!quantizes) return;
    Quantizer<A>(problem, quantize, place)
        .run(values, team, plan, reinterpret_cast<unsigned*>(shared));
  }
}

namespace {

// The size of a row's team does not depend on the other rows, and nor do the bits of its y.
template <class A>
FeaturePlan plan_rows(const FeatureForward& problem, size_t bytes_per_round, const Device& device) {
  const FeatureShape& shape = problem.shape;
  TileNeeds needs{rounds_for<A>(launch_table.fused_row_packs, DType::float32), bytes_per_round};
  needs.may_cluster = !problem.quantization.scale;
  const auto lanes = [&](int rounds) { return lanes_for<A>(shape.reduced, rounds); };
  const int64_t rows = shape.outer * shape.inner;
  return {shape, A::width,
          plan_tile_teams(FusedTeam<A, false>::grid, rows, needs, device, lanes).teams};
}

template <class A, bool Columns>
void launch(const FeatureForward& problem, const Queue& queue, Workspace& workspace) {
  using Real = typename A::Real;
  const FeatureShape& shape = problem.shape;
  const Quantization& quantization = problem.quantization;
  const size_t bytes = sizeof(typename A::Held) * (problem.gate.data ? 2 : 1) +
                       bytes_per_round<A>(problem.residual) +
                       (quantization.scale ? Quantizer<A>::bytes_per_round : 0);
  const FeaturePlan plan =
      Columns
          ? plan_columns<A>(shape, bytes, rounds_for<A>(launch_table.column_packs, DType::float32),
                            queue.device())
          : plan_rows<A>(problem, bytes, queue.device());
  const Grid grid = FusedTeam<A, Columns>::grid(plan.teams, plan.rounds.count * bytes);
  const int64_t blocks_per_row = shape.reduced / quantization.block;

  const auto launch_step = [&](const FeatureForward& step, const StatisticsPlan<Real>& statistics) {
    const auto launch_with = [&](Scales scales) {
      const QuantizePlan quantize{scales, Divisor(quantization.block), blocks_per_row};
      queue.launch(fused_forward_kernel<A, Columns>, grid, step, plan, quantize,
                   FeatureActivator<A>(problem), statistics);
    };
    if (!quantization.scale) return launch_with(Scales::fixed);
    if (statistics.step != Step::apply) return launch_with(Scales::on_chip);
    fill({quantization.scale}, plan.teams.count * blocks_per_row, 0, queue);
    launch_with(Scales::find), launch_with(Scales::read);
  };
  run_forward_steps<Real>(problem, plan, queue, workspace, launch_step);
}

}  // namespace

void run_fused(const FeatureForward& problem, const Queue& queue, Workspace& workspace) {
  const FeatureShape& shape = problem.shape;
  const FeatureOperands operands{problem.residual, problem.total, problem.gate, problem.y};
  const int64_t row_run = problem.quantization.scale ? problem.quantization.block : shape.reduced;
  with_fused_feature_access(problem, operands, shape.rows ? row_run : shape.inner, [&](auto tag) {
    using A = typename decltype(tag)::type;
    (shape.rows ? launch<A, false> : launch<A, true>)(problem, queue, workspace);
  });
}

}  // namespace pynorm::cuda
