// Argument checks, for C++ and Python callers alike. Each throws std::invalid_argument.
#pragma once

#include "layout.h"
#include "operands.h"

namespace pynorm {

// Null for a value that is none of the enumerators.
const char* name_of(DType dtype);

AxisSet reduced_axes(const Norm& norm, const Array& x);
int channel_axis(const Norm& norm, const Array& x);
int64_t group_count(const Norm& norm, const Array& x);

// For each axis of an operand with `ndim` of them, the axis of x whose length it has, or one of the
// values below. A mask, or a parameter with more axes than its plain shape, may also have a 1 on
// any. If the operand cannot have `ndim` axes, the result describes its plain shape. With segments,
// axis 0 of a statistic has one entry per segment instead.
constexpr int kGroups = -1, kNoAxis = -2, kOffsets = -3;  // of length num_groups; 1; unrelated to x
std::vector<int> axes_in_x(const Norm& norm, const OperandRow& row, int x_ndim, int ndim);

// Gives `result` the shape and dtype that a new array for this row should have, and dense strides.
void describe_result(const Norm& norm, const Operands& operands, const OperandRow& row,
                     Array& result);

// Returns the call's stages.
Stages check(const Norm& norm, const Forward& arrays);
Stages check(const Norm& norm, const Backward& arrays);

// `count` is the number of values per channel over all ranks.
void check_running_variance(double count, bool unbiased);

}  // namespace pynorm
