// Copies between any layouts and dtypes, for the arrays that no kernel takes as they are.
#include "operators.h"
#include "team.cuh"
#include "tile.cuh"

namespace pynorm::cuda {

struct CopyPlan {
  struct Axis {
    Divisor length;
    int64_t from_stride, to_stride;
  };
  Vector from, to;
  int64_t count = 1;
  int ndim;
  Axis axes[Array::max_dims];  // innermost first
};

// Every dtype passes through float64 unchanged, and is rounded once on the way out.
__global__ void copy_kernel(const __grid_constant__ CopyPlan plan) {
  for (int64_t i = thread_in_grid(); i < plan.count; i += threads_in_grid()) {
    int64_t rest = i, from = 0, to = 0;
    for (int axis = 0; axis < plan.ndim; ++axis) {
      const Division place = plan.axes[axis].length.divide(rest);
      from += place.remainder * plan.axes[axis].from_stride;
      to += place.remainder * plan.axes[axis].to_stride;
      rest = place.quotient;
    }
    write(plan.to, to, read<double>(plan.from, from));
  }
}

__global__ void fill_kernel(const Vector to, int64_t count, double value) {
  for (int64_t i = thread_in_grid(); i < count; i += threads_in_grid()) write(to, i, value);
}

static Grid striding_grid(int64_t count, const Device& device) {
  constexpr int64_t blocks_per_multiprocessor = 32;
  return {
      std::min(ceil_div(count, usual_block), blocks_per_multiprocessor * device.multiprocessors),
      dim3(usual_block)};
}

void copy(const Array& from, const Array& to, const Queue& queue) {
  CopyPlan plan;
  plan.from = {from.data, from.dtype};
  plan.to = {to.data, to.dtype};
  plan.ndim = to.ndim;
  for (int axis = 0; axis < to.ndim; ++axis) {
    plan.axes[to.ndim - 1 - axis] = {Divisor(to.shape[axis]), from.strides[axis], to.strides[axis]};
    plan.count *= to.shape[axis];
  }
  queue.launch(copy_kernel, striding_grid(plan.count, queue.device()), plan);
}

void fill(Vector to, int64_t count, double value, const Queue& queue) {
  queue.launch(fill_kernel, striding_grid(count, queue.device()), to, count, value);
}

}  // namespace pynorm::cuda
