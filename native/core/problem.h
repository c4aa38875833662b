// What a back end is asked to do: a checked call, reduced to a canonical shape.
//
// Every pointer is aligned to its dtype, and null where the array is not given or not wanted.
// A full-size output may be the very same elements as any full-size input; nothing else overlaps.
// dx has x's dtype. Any other array may have any float dtype, and only a feature norm's y an 8-bit
// one. The arithmetic is float64 if what is normalized is, and otherwise float32 or wider.
#pragma once

#include "formulas.h"
#include "pynorm.h"

namespace pynorm {

// A dense one-dimensional array.
struct Vector {
  void* data = nullptr;
  DType dtype = DType::float32;
};

// A weight or bias: one dense set of values, or one for each outer or sample.
struct Parameter : Vector {
  int64_t stride = 0;  // in elements, from a set to the next; zero if there is one
};

// Dense, with every set.
struct ParameterGradient : Vector {
  bool accumulate = false;
};

// Layer, RMS and L2 norm: outer * inner statistics, each over `reduced` values. No extent is zero.
// A set of parameters has `reduced` values; mean and rstd are dense (outer, inner).
struct FeatureShape {
  int64_t outer, inner, reduced;
  // Rows: reduced_stride is 1 in every operand, and outer is 1 unless the rows are unevenly spaced
  // or have several sets of parameters. Otherwise columns: inner_stride is 1 in every operand.
  bool rows;
};

struct FeatureOperand {
  void* data = nullptr;
  DType dtype = DType::float32;
  int64_t outer_stride = 0, inner_stride = 0, reduced_stride = 0;  // in elements, of any sign
};

struct FeatureProblem {
  FeatureShape shape;
  Scaling scaling;
  FeatureOperand x;
  Parameter weight;
  double weight_offset;  // zero where there is no weight
  // Whether each outer has parameters, and both gradients, of its own. A weight per sample makes
  // outer the samples. One per head makes it the heads, which lie within inner in memory. One per
  // token leaves inner = 1, and is as large as x.
  bool parameters_per_outer;
  bool
      parameters_broadcast;  // even if outer is 1, so that a row's kernel need not follow the batch
  FeatureOperand gate;       // never with a mean, a bias, a residual or an 8-bit y
  GateActivation gate_activation;
  bool gate_first;
};

// For an 8-bit y, which is always in rows. One of the pointers is given.
struct Quantization {
  int64_t block;  // divides `reduced`
  float* scale;   // dense (outer, inner, reduced / block)
  const float* fixed_scale;
};

struct FeatureForward : FeatureProblem {
  Parameter bias;
  FeatureOperand residual, total;  // both or neither; total is normalized as it is stored
  FeatureOperand y;
  Quantization quantization;
  double *mean, *rstd;
};

struct FeatureBackward : FeatureProblem {
  FeatureOperand dy, dtotal;
  const double *mean, *rstd;  // mean is null unless scaling.centred
  bool from_output;           // x is already normalized
  FeatureOperand dx, dgate;
  bool accumulate_dx, accumulate_dgate;
  FeatureOperand dx_copy;  // only with dx, and never with a gate; nothing accumulates in it
  ParameterGradient dweight, dbias;
};

// Group, instance and batch norm on dense (samples, outer, channels, inner) arrays, with one
// statistic per sample and group of adjacent channels; mean and rstd are dense (samples, groups).
// Channels first has outer = 1 and channels last has inner = 1. Batch norm is one sample whose
// outer axis holds the batch, with a group per channel; only there can an extent, outer, be zero.
struct ChannelShape {
  int64_t samples, outer, channels, inner, groups;

  PYNORM_INLINE int64_t group_size() const { return channels / groups; }
  PYNORM_INLINE int64_t values_per_group() const { return outer * group_size() * inner; }
};

struct ChannelProblem {
  ChannelShape shape;
  double eps;
  Activation activation;
  bool frozen;  // batch norm on its running statistics
  // Batch norm across ranks, never frozen. Each rank sends 1 + 2 * channels values: its count per
  // channel, then the means and the m2 (forward) or the sums of dy and of dy * x̂ (backward).
  Exchange* exchange;
  Vector x, skip;
  Parameter weight, bias;
  double weight_offset;        // zero where there is no weight
  bool parameters_per_sample;  // and so are both gradients
  // Channels that share one value of each parameter and its gradient: 1 or the group size.
  int64_t channels_per_weight, channels_per_bias;
};

struct ChannelForward : ChannelProblem {
  // Read when frozen. Otherwise each that is given is updated, unless the count over all ranks is
  // zero or NaN, or is one where an unbiased running_var is asked for.
  Vector running_mean, running_var;
  double momentum;
  bool unbiased;
  Vector y;
  double *mean, *rstd;
  double* variance;  // batch norm only
};

struct ChannelBackward : ChannelProblem {
  Vector dy;
  const double *mean, *rstd;
  DType y_dtype;  // for relu_threshold()
  Vector dx, dskip;
  bool accumulate_dx, accumulate_dskip;
  ParameterGradient dweight, dbias;  // this rank's share
};

}  // namespace pynorm
