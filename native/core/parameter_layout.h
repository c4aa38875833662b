// Weights and biases of any shape that broadcasts, as the sets of values that the kernels take.
#pragma once

#include "staging.h"

namespace pynorm {

// Returns a view of `array` with all of x's axes, of length 1 where it lacks one. `own` are the
// axes of x that the array has if it does not broadcast.
Array with_axes_of(const Array& x, AxisSet own, const Array& array);
// The axes of x along which a parameter varies; none if it is not given.
AxisSet varying_axes(const Array& x, AxisSet own, const Array& parameter);

class ParameterLayout {
 public:
  // A set runs along `values`, and there is one for each index along `sets`. All are axes of x.
  ParameterLayout(const Array& x, AxisSet own, const Order& sets, const Order& values,
                  Staging& staging)
      : x_(x), own_(own), sets_(sets), values_(values), staging_(staging) {}

  Parameter read(const Array& parameter) const;
  // Where the kernels' sets hold a value several times, its gradients are summed after the call.
  ParameterGradient gradient(const Array& gradient, bool accumulate) const;
  // The scratch memory that read() and gradient() need for a parameter.
  int64_t scratch_bytes(const Array& parameter, bool with_gradient) const;

 private:
  // Broadcasts a view to the sets that the kernels take. Returns whether they can use it without a
  // copy.
  bool repeat(Array& view, bool is_broadcast) const;

  const Array& x_;
  AxisSet own_;
  Order sets_, values_;
  Staging& staging_;
};

}  // namespace pynorm
