// Gives the kernels arrays that they can use: the caller's own where possible, else a copy.
#pragma once

#include <forward_list>

#include "backend.h"
#include "layout.h"
#include "operands.h"

namespace pynorm {

class Staging {
 public:
  Staging(const Norm& norm, const Operands& operands, bool outputs_are_blank, Workspace& workspace);

  // The memory order to work in. It is the output's if outputs are blank, since x can then be
  // copied into the output. Otherwise it is x's.
  Order order_for(const Array& output) const {
    return memory_order(outputs_are_blank_ && output ? output : operands_.x());
  }

  // Full-size arrays. One whose layout is not `usable` is replaced by a copy that is dense in
  // `order`. Where outputs are blank, the copy of an input goes into `output`, which saves the
  // memory.
  const Array& input(const Array& array, bool usable, const Order& order,
                     const Array* output = nullptr);
  const Array& output(const Array& array, bool usable, const Order& order, bool accumulate = false);

  // An input that the kernels may read at any time. It is copied if any output overlaps it.
  const Array& whole_input(const Array& array, bool usable, const Order& order);

  // Small arrays, dense in `order`.
  Vector parameter(const Array& array, const Order& order);
  ParameterGradient gradient(const Array& array, const Order& order, bool accumulate);
  const void* read_as(DType dtype, const Array& array, const Order& order);
  const double* read_statistic(const Array& array, const Order& order) {
    return static_cast<const double*>(read_as(DType::float64, array, order));
  }
  // With `updates`, the statistic's old values are read too.
  double* write_statistic(const Array& array, const Order& order, bool updates = false);

  // An (outer, count, inner) gradient, which finish() sums over its middle axis into `to`.
  ParameterGradient summed_into(ParameterGradient to, int64_t outer, int64_t count, int64_t inner);

  // The results of a call with no values to reduce.
  void fill(Vector to, int64_t count, double value);
  void fill(double* statistic, int64_t count, double value) {
    fill({statistic, DType::float64}, count, value);
  }
  void clear(const Array& gradient, bool accumulate);

  // Whether an output shares memory with an input, other than element by element.
  bool overwrites_any_input() const;

  // Copies replaced outputs to where the caller wants them.
  void finish();

 private:
  struct Replacement {
    Array array, destination;  // only an output has a destination
  };

  const Array& replace(const Array& array, DType dtype, const Order& order, bool read, bool write);
  bool is_overwritten(const Array& input, bool elementwise) const;
  void copy(const Array& from, const Array& to);

  Workspace& workspace_;
  Operands operands_;
  Outputs outputs_;
  bool outputs_are_blank_;
  std::forward_list<Replacement> replacements_;
  std::forward_list<MiddleSum> sums_;  // the latest first, since it feeds an earlier one
};

}  // namespace pynorm
