#include "overlap.h"

#include <algorithm>
#include <cstdlib>
#include <map>
#include <numeric>

#include "layout.h"

namespace pynorm {
namespace {

// Decides whether a distance is a sum of strides, each multiplied by an integer from zero to its
// limit.
class StrideSums {
 public:
  void allow(int64_t stride, int64_t times) {
    if (stride != 0 && times > 0) limits_[std::abs(stride)] += times;
  }

  bool reach(int64_t distance) {
    terms_.assign(1, Term{});
    for (auto [stride, limit] : limits_) {
      const Term& smaller = terms_.back();
      terms_.push_back(
          {stride, limit, smaller.span + stride * limit, std::gcd(smaller.divisor, stride)});
    }
    return search(distance, terms_.size() - 1);
  }

 private:
  struct Term {
    int64_t stride, limit;
    int64_t span, divisor;  // of this term and all smaller ones together
  };

  bool search(int64_t distance, size_t index) {
    if (distance == 0) return true;
    const Term& term = terms_[index];
    if (distance < 0 || distance > term.span || distance % term.divisor != 0) return false;
    const int64_t rest = terms_[index - 1].span;
    for (int64_t times = std::min(term.limit, distance / term.stride);
         times >= 0 && distance - times * term.stride <= rest; --times) {
      if (--patience_ < 0 || search(distance - times * term.stride, index - 1)) return true;
    }
    return false;
  }

  std::map<int64_t, int64_t> limits_;
  std::vector<Term> terms_;
  int64_t patience_ = 1 << 20;
};

struct ByteRange {
  intptr_t first, last;
};

std::optional<ByteRange> byte_range(const Array& array) {
  if (!array) return std::nullopt;
  const intptr_t start = reinterpret_cast<intptr_t>(array.data), size = size_of(array.dtype);
  ByteRange range{start, start + size - 1};
  for (int axis = 0; axis < array.ndim; ++axis) {
    if (array.shape[axis] == 0) return std::nullopt;
    const int64_t span = (array.shape[axis] - 1) * array.strides[axis] * size;
    (span < 0 ? range.first : range.last) += span;
  }
  return range;
}

}  // namespace

bool overlap(const Array& a, const Array& b) {
  if (!a || !b) return false;
  const auto in_a = byte_range(a), in_b = byte_range(b);
  if (!in_a || !in_b || in_a->last < in_b->first || in_b->last < in_a->first) return false;

  // The arrays share a byte if strides forward from a's first byte and strides back from b's last
  // byte can add up to the distance between those two.
  StrideSums steps;
  for (const Array* array : {&a, &b}) {
    const int64_t size = size_of(array->dtype);
    steps.allow(1, size - 1);
    for (int axis = 0; axis < array->ndim; ++axis) {
      steps.allow(array->strides[axis] * size, array->shape[axis] - 1);
    }
  }
  return steps.reach(in_b->last - in_a->first);
}

bool overlaps_itself(const Array& array) {
  if (!byte_range(array)) return false;
  const Order order = memory_order(array);
  if (is_dense(array, order)) return false;

  // Two indices have the same address if the later axes can cancel the offset along the first axis
  // on which the indices differ. Each later axis moves by up to length - 1 either way.
  for (int first = 0; first < order.size; ++first) {
    const int64_t stride = std::abs(array.strides[order.axes[first]]);
    StrideSums steps;
    steps.allow(stride, array.shape[order.axes[first]] - 2);
    int64_t distance = -stride;
    for (int axis : order.slice(first + 1, order.size)) {
      steps.allow(array.strides[axis], 2 * (array.shape[axis] - 1));
      distance += std::abs(array.strides[axis]) * (array.shape[axis] - 1);
    }
    if (stride == 0 || steps.reach(distance)) return true;
  }
  return false;
}

bool same_elements(const Array& a, const Array& b) {
  if (a.data != b.data || a.dtype != b.dtype || a.ndim != b.ndim) return false;
  for (int axis = 0; axis < a.ndim; ++axis) {
    if (a.shape[axis] != b.shape[axis]) return false;
    if (a.shape[axis] > 1 && a.strides[axis] != b.strides[axis]) return false;
  }
  return true;
}

}  // namespace pynorm
