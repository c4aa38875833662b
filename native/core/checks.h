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

// For each axis of the statistics, the axis of x that has its length, or kGroups for num_groups.
constexpr int kGroups = -1;
std::vector<int> statistics_axes(const Norm& norm, int ndim);

// Gives `result` the shape and dtype that a new array for this row should have, and dense strides.
void describe_result(const Norm& norm, const Operands& operands, const OperandRow& row,
                     Array& result);

void check(const Norm& norm, const Forward& arrays);
void check(const Norm& norm, const Backward& arrays);

// `count` is the number of values per channel over all ranks.
void check_running_variance(double count, bool unbiased);

}  // namespace pynorm
