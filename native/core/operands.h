// The table of operands: a row for each array of a call. Checks, staging and the Python binding
// loop over it, so they know no array by name.
#pragma once

#include "stage_set.h"

namespace pynorm {

using OperatorSet = unsigned;

template <class... Operators>
constexpr OperatorSet set_of(Operators... operators) {
  return ((1u << static_cast<int>(operators)) | ...);
}

constexpr OperatorSet kChannelNorms = set_of(Operator::group, Operator::instance, Operator::batch);
constexpr OperatorSet kCentredNorms = kChannelNorms | set_of(Operator::layer);

constexpr bool is_channel_norm(Operator op) { return set_of(op) & kChannelNorms; }
constexpr bool is_centred(Operator op) { return set_of(op) & kCentredNorms; }

inline bool is_quantized(const Norm& norm) { return norm.dtype && is_8_bit(*norm.dtype); }

enum class ShapeRule {
  full,       // x's
  parameter,  // x's normalized axes, a value per channel or group, or one that broadcasts
  statistic,  // see statistics_shape()
  mask,       // booleans that broadcast against x
  offsets,    // integers along one axis
  scales,     // x's, with a value per block on the last axis; only where y is quantized
  one_scale,  // a single value; only where y is quantized
};

enum class Role {
  input,
  result,
  running,  // updated in training, and otherwise a required input
};

// The offset of a member in Forward or Backward.
using Member = ptrdiff_t;
constexpr Member kNoMember = -1;

template <class T, class Arrays>
T& member(Arrays& arrays, Member offset) {
  return *reinterpret_cast<T*>(reinterpret_cast<char*>(&arrays) + offset);
}

struct OperandRow {
  const char* name;  // the member's, which the binding and the kernels use too
  Member array;
  const char* label;  // in messages
  ShapeRule shape;
  Role role;
  Stages stages;  // that the array switches on; stage_set.cpp says which operators take them
  OperatorSet operators;  // the operators that can have this array
  bool is_required;       // whether those operators require it, provided that its source is given
  // These are mostly for results:
  Member model = kNoMember;       // the array whose shape and dtype it has; without one, any dtype
  Member source = kNoMember;      // the array without which this one cannot be given
  Member accumulate = kNoMember;  // the flag that makes the call add to it
  std::optional<DType> Norm::* dtype = nullptr;  // the option that overrides the model's dtype
};

// The arrays of one call, by the rows of their table. x is in row 0.
class Operands {
 public:
  static constexpr int kMostRows = 20;

  Operands() = default;
  explicit Operands(const Forward& arrays);
  explicit Operands(const Backward& arrays);

  int size() const { return size_; }
  const OperandRow* begin() const { return rows_; }
  const OperandRow* end() const { return rows_ + size_; }
  const OperandRow& row(int index) const { return rows_[index]; }
  int index_of(Member array) const {
    int index = 0;
    while (rows_[index].array != array) ++index;
    return index;
  }

  const Array& operator[](Member array) const {
    return *reinterpret_cast<const Array*>(members_ + array);
  }
  const Array& x() const { return (*this)[rows_->array]; }
  const Array& segments() const { return *segments_; }

  // Whether the call has a place for this array.
  bool takes(const Norm& norm, const OperandRow& row) const {
    if (!(set_of(norm.op) & row.operators)) return false;
    if (row.source != kNoMember && !(*this)[row.source]) return false;
    if (row.shape >= ShapeRule::scales && !is_quantized(norm)) return false;
    return row.stages == Stages::none || has_any(row.stages, stages_taken_by(norm.op));
  }

 private:
  const OperandRow* rows_ = nullptr;
  int size_ = 0;
  const char* members_ = nullptr;
  const Array* segments_ = nullptr;
};

inline bool is_written(const Norm& norm, const OperandRow& row) {
  return row.role == Role::result || (row.role == Role::running && norm.training);
}

// The rows of the arrays that a call writes.
class Outputs {
 public:
  Outputs(const Norm& norm, const Operands& operands) {
    for (const OperandRow& row : operands) {
      if (is_written(norm, row) && operands[row.array]) rows_[size_++] = &row;
    }
  }

  const OperandRow* const* begin() const { return rows_; }
  const OperandRow* const* end() const { return rows_ + size_; }

 private:
  const OperandRow* rows_[Operands::kMostRows];
  int size_ = 0;
};

}  // namespace pynorm
