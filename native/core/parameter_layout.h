// Weights and biases of any shape that broadcasts, as the sets of values that the kernels take.
#pragma once

#include "staging.h"

namespace pynorm {

// `own` are the axes of x that a parameter has if it does not broadcast. This gives the others
// along which one varies.
AxisSet set_axes(const Array& x, AxisSet own, const Array& parameter);

class ParameterLayout {
 public:
  // A set runs along `values`, and there is one for each place along `sets`. All are axes of x.
  ParameterLayout(const Array& x, AxisSet own, const Order& sets, const Order& values,
                  Staging& staging)
      : x_(x), own_(own), sets_(sets), values_(values), staging_(staging) {}

  Parameter read(const Array& parameter) const;
  // Where the kernels' sets hold a value several times, its gradients are summed after the call.
  ParameterGradient gradient(const Array& gradient, bool accumulate) const;

 private:
  const Array& x_;
  AxisSet own_;
  Order sets_, values_;
  Staging& staging_;
};

}  // namespace pynorm
