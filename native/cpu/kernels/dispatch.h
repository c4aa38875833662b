// Turns a tile's run-time options into template arguments.
#pragma once

#include "cpu/simd/formats.h"
#include "cpu/tile.h"

namespace pynorm::cpu::PYNORM_ISA {

// A step is a struct with `template <class Format, bool across, Form form> static bool run(...)`
// and `static constexpr Form equivalent(Form)`, which maps forms that it treats alike to one.
template <class Step, class Format, bool across, Form form>
[[gnu::flatten, gnu::noinline]] bool specialised(const Tile& tile, int64_t* too_wide) {
  // No store can alias a copy, so its fields stay in registers. That, and the closures built from
  // it, must not be const: GCC keeps a const aggregate in memory.
  Tile own = tile;
  return Step::template run<Format, across, form>(own, too_wide);
}

template <class Step, class Format, Form form>
bool by_direction(const Tile& tile, int64_t* too_wide) {
  return tile.across ? specialised<Step, Format, true, Step::equivalent(form)>(tile, too_wide)
                     : specialised<Step, Format, false, Step::equivalent(form)>(tile, too_wide);
}

template <class Step, class Format>
bool by_form(const Tile& tile, int64_t* too_wide) {
  static constexpr Kernel forms[] = {
      by_direction<Step, Format, Form::centred>, by_direction<Step, Format, Form::uncentred>,
      by_direction<Step, Format, Form::channel>, by_direction<Step, Format, Form::channel_relu>,
      by_direction<Step, Format, Form::channel_silu>};
  return forms[static_cast<int>(tile.form)](tile, too_wide);
}

// Steps that read x alone have no mixed kernel.
template <class Step, bool mixes>
constexpr StepKernels kernels_of() {
  StepKernels result{
      {by_form<Step, Uniform<DType::float32>>, by_form<Step, Uniform<DType::float64>>,
       by_form<Step, Uniform<DType::float16>>, by_form<Step, Uniform<DType::bfloat16>>},
      nullptr,
      by_form<Step, Wide>};
  if constexpr (mixes) result.mixed = by_form<Step, Mixed>;
  return result;
}

extern const StepKernels add, moments, normalize, gradient_sums, parameter_sums, input_gradient;

}  // namespace pynorm::cpu::PYNORM_ISA
