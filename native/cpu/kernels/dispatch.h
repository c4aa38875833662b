// Turns a tile's run-time options into template arguments.
#pragma once

#include "cpu/runtime/tile.h"
#include "cpu/simd/formats.h"

namespace pynorm::cpu::PYNORM_ISA {

// An operation is a struct with `template <class Format, bool across, Form form> static bool
// run(...)` and `static constexpr Form equivalent(Form)`, which maps forms that it treats alike to
// one.
template <class Operation, class Format, bool across, Form form>
[[gnu::flatten, gnu::noinline]] bool specialised(const Tile& tile, int64_t* too_wide) {
  // No store can alias a copy, so its fields stay in registers. That, and the closures built from
  // it, must not be const: GCC keeps a const aggregate in memory.
  Tile own = tile;
  return Operation::template run<Format, across, form>(own, too_wide);
}

template <class Operation, class Format, Form form>
bool by_direction(const Tile& tile, int64_t* too_wide) {
  return tile.across
             ? specialised<Operation, Format, true, Operation::equivalent(form)>(tile, too_wide)
             : specialised<Operation, Format, false, Operation::equivalent(form)>(tile, too_wide);
}

template <class Operation, class Format>
bool by_form(const Tile& tile, int64_t* too_wide) {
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

template <class Operation>
constexpr OperationKernels kernels_of() {
  return {{by_form<Operation, Plain<DType::float32>>, by_form<Operation, Plain<DType::float64>>,
           by_form<Operation, Plain<DType::float16>>, by_form<Operation, Plain<DType::bfloat16>>},
          by_form<Operation, Fused>,
          by_form<Operation, Wide>};
}

extern const OperationKernels add, moments, normalize, gradient_sums, parameter_sums,
    input_gradient;

void run_in_lanes(LaneTile tile);
void transpose(const char* from, int64_t from_stride, char* to, int64_t to_stride, int64_t rows,
               int64_t columns, int64_t size);
void empty_into(float* recent, double* totals, int64_t count);
float find_peak(const float* y, int64_t count, float so_far);
void quantize(const float* y, int64_t count, float scale, Vector to);

}  // namespace pynorm::cpu::PYNORM_ISA
