// oneDNN as the peer of the CPU benchmark. Arrays are (outer, length, inner), as in operators.cpp.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <dnnl.hpp>
#include <numeric>

#include "peer.h"

namespace {

using dnnl::memory;
using pynorm::Array;
using pynorm::DType;
using pynorm::Norm;
using pynorm::Operator;
using Arguments = std::unordered_map<int, memory>;

const dnnl::engine engine(dnnl::engine::kind::cpu, 0);

int64_t count(const Array& array) {
  return std::accumulate(array.shape, array.shape + array.ndim, int64_t{1}, std::multiplies<>());
}

// In the order of memory.
std::vector<float> floats(const Array& array) {
  std::vector<float> values(count(array));
  for (size_t i = 0; i < values.size(); ++i) {
    const uint32_t bits = array.dtype == DType::float32
                              ? static_cast<const uint32_t*>(array.data)[i]
                              : uint32_t{static_cast<const uint16_t*>(array.data)[i]} << 16;
    std::memcpy(&values[i], &bits, sizeof bits);
  }
  return values;
}

bool is_feature_norm(const Norm& norm) {
  return norm.op == Operator::layer || norm.op == Operator::rms;
}

memory::desc describe(const Norm& norm, const Array& array) {
  const auto type =
      array.dtype == DType::float32 ? memory::data_type::f32 : memory::data_type::bf16;
  memory::dims shape(array.shape, array.shape + 3), strides(array.strides, array.strides + 3);
  if (shape[2] == 1) {
    shape.pop_back(), strides.pop_back();
  } else if (is_feature_norm(norm)) {  // oneDNN normalizes the last axis
    std::swap(shape[1], shape[2]), std::swap(strides[1], strides[2]);
  }
  return {shape, type, strides};
}

memory full(const Norm& norm, const Array& array) {
  return {describe(norm, array), engine, array.data};
}

// A copy, since oneDNN's parameters are float32.
memory parameter(const Array& array) {
  memory copy({{count(array)}, memory::data_type::f32, memory::format_tag::a}, engine);
  const std::vector<float> values = floats(array);
  std::copy(values.begin(), values.end(), static_cast<float*>(copy.get_data_handle()));
  return copy;
}

struct Primitives {
  dnnl::primitive_desc forward, backward;  // empty where oneDNN has no kernel
};

// `middle` is what the operator's descriptors take between the arrays and the flags.
template <class Forward, class Backward, class... Middle>
Primitives choose(const memory::desc& x, dnnl::normalization_flags flags, Middle... middle) {
  constexpr bool allow_empty = true;
  const dnnl::primitive_attr attributes;
  const typename Forward::primitive_desc forward(engine, dnnl::prop_kind::forward_training, x, x,
                                                 middle..., flags, attributes, allow_empty);
  if (!forward) return {};
  return {forward,
          typename Backward::primitive_desc(engine, dnnl::prop_kind::backward, x, x, x, middle...,
                                            flags, forward, attributes, allow_empty)};
}

Primitives choose(const Norm& norm, const pynorm::Forward& f) {
  using namespace dnnl;
  if (norm.op == Operator::l2 || f.residual) return {};
  const memory::desc x = describe(norm, f.x);
  const float eps = norm.eps;
  const auto flags =
      normalization_flags::use_scale |
      (norm.op == Operator::rms ? normalization_flags::rms_norm : normalization_flags::use_shift);
  if (is_feature_norm(norm)) {
    return choose<layer_normalization_forward, layer_normalization_backward>(x, flags, eps);
  }
  if (norm.op == Operator::batch) {
    return choose<batch_normalization_forward, batch_normalization_backward>(x, flags, eps);
  }
  const memory::dim groups = norm.op == Operator::group ? norm.num_groups : f.x.shape[1];
  return choose<group_normalization_forward, group_normalization_backward>(x, flags, groups, eps);
}

// Its reference kernels are a hundred times slower, and are not meant to be timed.
bool is_optimized(const dnnl::primitive_desc& chosen) {
  return chosen && std::strncmp(chosen.impl_info_str(), "ref", 3) != 0;
}

Arguments forward_arguments(const Norm& norm, const pynorm::Forward& f,
                            const dnnl::primitive_desc& chosen) {
  const memory::desc statistic = chosen.query_md(dnnl::query::exec_arg_md, DNNL_ARG_VARIANCE);
  Arguments arguments{{DNNL_ARG_SRC, full(norm, f.x)},
                      {DNNL_ARG_DST, full(norm, f.y)},
                      {DNNL_ARG_SCALE, parameter(f.weight)},
                      {DNNL_ARG_VARIANCE, {statistic, engine}}};
  if (f.mean) arguments[DNNL_ARG_MEAN] = {statistic, engine};
  if (f.bias) arguments[DNNL_ARG_SHIFT] = parameter(f.bias);
  return arguments;
}

PeerCall prepare(const dnnl::primitive_desc& chosen, const Arguments& arguments) {
  auto run = [=, primitive = dnnl::primitive(chosen), stream = dnnl::stream(engine)]() mutable {
    primitive.execute(stream, arguments);
    stream.wait();
  };
  return {chosen.impl_info_str(), run};
}

// Runs the call, and holds each of these arguments against the array that has pynorm's result.
bool agrees(const PeerCall& call, const Arguments& arguments,
            const std::vector<std::pair<int, Array>>& results) {
  std::vector<std::vector<float>> expected;
  for (const auto& [argument, ours] : results) {
    expected.push_back(floats(ours));
    const memory& theirs = arguments.at(argument);
    std::memset(theirs.get_data_handle(), 0, theirs.get_desc().get_size());
  }
  call.run();
  for (size_t r = 0; r < results.size(); ++r) {
    const auto& [argument, ours] = results[r];
    const std::vector<float> theirs = floats({arguments.at(argument).get_data_handle(),
                                              ours.ndim == 1 ? DType::float32 : ours.dtype,
                                              {count(ours)}});
    float largest = 0;
    for (float value : expected[r]) largest = std::max(largest, std::abs(value));
    const float bound = largest * (ours.dtype == DType::float32 ? 1e-3f : 2e-2f);
    const auto near = [bound](float a, float b) { return std::abs(a - b) <= bound; };
    if (!std::equal(theirs.begin(), theirs.end(), expected[r].begin(), near)) return false;
  }
  return true;
}

std::optional<PeerCall> forward(const Norm& norm, const pynorm::Forward& f) {
  const Primitives chosen = choose(norm, f);
  if (!is_optimized(chosen.forward)) return {};
  const Arguments arguments = forward_arguments(norm, f, chosen.forward);
  PeerCall call = prepare(chosen.forward, arguments);
  call.agrees = agrees(call, arguments, {{DNNL_ARG_DST, f.y}});
  return call;
}

std::optional<PeerCall> backward(const Norm& norm, const pynorm::Forward& f,
                                 const pynorm::Backward& b) {
  const Primitives chosen = choose(norm, f);
  if (!is_optimized(chosen.backward)) return {};
  // For its statistics. y goes elsewhere, since ours shares its memory with dx.
  Arguments arguments = forward_arguments(norm, f, chosen.forward);
  arguments[DNNL_ARG_DST] = {describe(norm, f.y), engine};
  prepare(chosen.forward, arguments).run();
  arguments.erase(DNNL_ARG_DST);
  arguments.erase(DNNL_ARG_SHIFT);

  arguments[DNNL_ARG_DIFF_DST] = full(norm, b.dy);
  arguments[DNNL_ARG_DIFF_SRC] = full(norm, b.dx);
  arguments[DNNL_ARG_DIFF_SCALE] = parameter(b.dweight);
  std::vector<std::pair<int, Array>> results{{DNNL_ARG_DIFF_SRC, b.dx},
                                             {DNNL_ARG_DIFF_SCALE, b.dweight}};
  if (b.dbias) {
    arguments[DNNL_ARG_DIFF_SHIFT] = parameter(b.dbias);
    results.emplace_back(DNNL_ARG_DIFF_SHIFT, b.dbias);
  }
  PeerCall call = prepare(chosen.backward, arguments);
  call.agrees = agrees(call, arguments, results);
  return call;
}

constexpr Peer kOneDnn{"oneDNN", forward, backward};
[[maybe_unused]] const Peer* const registered = peer = &kOneDnn;

}  // namespace
