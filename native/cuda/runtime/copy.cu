// Copies between any layouts and dtypes, for the arrays that no kernel takes as they are.
#include <algorithm>

#include "cuda/device/integers.cuh"
#include "cuda/device/pack.cuh"
#include "operators.h"

namespace pynorm::cuda {

struct CopyPlan {
  struct Axis {
    Divisor length;
    int64_t from_stride, to_stride;
  };
  struct Offsets {
    int64_t from, to;
  };

  __device__ __forceinline__ Offsets offsets(int64_t element) const {
    Offsets found{0, 0};
#pragma unroll 1
    for (int axis = 0; axis < ndim; ++axis) {
      const auto place = axes[axis].length.divide(element);
      found.from += place.remainder * axes[axis].from_stride;
      found.to += place.remainder * axes[axis].to_stride;
      element = place.quotient;
    }
    return found;
  }

  Vector from, to;
  int64_t count = 1;
  int ndim;
  Axis axes[Array::max_dims];  // innermost first
};

// Like Scalar, for the 8-bit dtypes.
struct Byte {
  Byte() = default;
  __device__ __forceinline__ Byte(Vector from, int64_t index)
      : bits(static_cast<const uint8_t*>(from.data)[index]) {}
  __device__ __forceinline__ void store(Vector to, int64_t index) const {
    static_cast<uint8_t*>(to.data)[index] = bits;
  }

  uint8_t bits = 0;
};

template <class Value>
__device__ __forceinline__ void copy_each(const CopyPlan& plan) {
  constexpr int in_flight = 4;
  for (int64_t first = thread_in_grid(); first < plan.count;
       first += in_flight * threads_in_grid()) {
    const auto exists = [&](int n) { return first + n * threads_in_grid() < plan.count; };
    Value values[in_flight];
    int64_t places[in_flight] = {};
#pragma unroll
    for (int n = 0; n < in_flight; ++n) {
      if (!exists(n)) break;
      const auto [from, to] = plan.offsets(first + n * threads_in_grid());
      values[n] = {plan.from, from}, places[n] = to;
    }
#pragma unroll
    for (int n = 0; n < in_flight; ++n) {
      if (exists(n)) values[n].store(plan.to, places[n]);
    }
  }
}

// Values of one dtype move as they are. Others pass through float64, and are rounded once.
__global__ void copy_kernel(const __grid_constant__ CopyPlan plan) {
  wait_for_previous_kernel();
  is_8_bit(plan.to.dtype) ? copy_each<Byte>(plan) : copy_each<Scalar>(plan);
}

__global__ void fill_kernel(const Vector to, int64_t count, double value) {
  wait_for_previous_kernel();
  for (int64_t i = thread_in_grid(); i < count; i += threads_in_grid()) write(to, i, value);
}

static Grid striding_grid(int64_t count, const Device& device) {
  constexpr int block = 256, blocks_per_multiprocessor = 32;
  return {
      std::min<int64_t>(ceil_div(count, block), blocks_per_multiprocessor * device.multiprocessors),
      block};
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

void copy(Vector from, Vector to, int64_t count, const Queue& queue) {
  const CopyPlan plan{from, to, count, 1, {{Divisor(count), 1, 1}}};
  queue.launch(copy_kernel, striding_grid(count, queue.device()), plan);
}

void fill(Vector to, int64_t count, double value, const Queue& queue) {
  queue.launch(fill_kernel, striding_grid(count, queue.device()), to, count, value);
}

}  // namespace pynorm::cuda
