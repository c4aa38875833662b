// Turns a tile's run-time options into template arguments.
#pragma once

#include "cpu/runtime/tile.h"
#include "cpu/simd/formats.h"

namespace pynorm::cpu::PYNORM_ISA {

// An operation is a struct with `template <class Format, bool across, Form form> static int64_t
// run(...)`; `static constexpr Form equivalent(Form)`, which maps forms that it treats alike to
// one; and kStages, the stages that affect it.
template <class Operation, class Format, Form form>
int64_t by_direction(const Tile& tile, int64_t* too_wide) {
  constexpr Form same = Operation::equivalent(form);
  using Seen = typename Format::template Seeing<has_any(Operation::kStages, plain_stage(form))>;
  return tile.across ? Operation::template run<Seen, true, same>(tile, too_wide)
                     : Operation::template run<Seen, false, same>(tile, too_wide);
}

template <class Operation, class Format>
int64_t by_form(const Tile& tile, int64_t* too_wide) {
  switch (tile.form) {
    case Form::centred:
      return by_direction<Operation, Format, Form::centred>(tile, too_wide);
    case Form::uncentred:
      return by_direction<Operation, Format, Form::uncentred>(tile, too_wide);
    case Form::gated:  // a plain kernel gets only the passes that do not see the gate
      return by_direction<Operation, Format, Format::kFused ? Form::gated : Form::uncentred>(
          tile, too_wide);
    case Form::channel:
      return by_direction<Operation, Format, Form::channel>(tile, too_wide);
  }
  __builtin_unreachable();
}

template <class Operation, bool staged>
constexpr PlainKernels plain_kernels_of() {
#if defined(__SSE2__) && !defined(__AVX2__)
  // Converting 16-bit floats takes so long here that the fused kernel's branches are negligible.
  using Float16 = Fused;
  using BFloat16 = Fused;
#else
  using Float16 = Plain<DType::float16, staged>;
  using BFloat16 = Plain<DType::bfloat16, staged>;
#endif
  return {{by_form<Operation, Plain<DType::float32, staged>>,
           by_form<Operation, Plain<DType::float64, staged>>, by_form<Operation, Float16>,
           by_form<Operation, BFloat16>}};
}

template <class Operation>
constexpr OperationKernels kernels_of() {
  return {plain_kernels_of<Operation, false>(), plain_kernels_of<Operation, true>(),
          by_form<Operation, Fused>, by_form<Operation, Wide>};
}

extern const OperationKernels add, moments, normalize, gradient_sums, parameter_sums,
    input_gradient;
extern const GeneralKernels general;

void run_in_lanes(LaneTile tile);
void transpose(const char* from, int64_t from_stride, char* to, int64_t to_stride, int64_t rows,
               int64_t columns, int64_t size);
void empty_into(float* recent, double* totals, int64_t count);
float find_peak(const float* y, int64_t count, float so_far);
void quantize(const float* y, int64_t count, float scale, Vector to);

}  // namespace pynorm::cpu::PYNORM_ISA
