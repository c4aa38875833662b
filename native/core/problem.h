// What a back end is asked to do: a checked call, reduced to a canonical shape.
//
// Every pointer is aligned to its dtype, and null where the array is not given or not wanted.
// A full-size output may be the very same elements as any full-size input; nothing else overlaps.
// dx has x's dtype. Any other array may have any float dtype, and only a feature norm's y an 8-bit
// one. The arithmetic is float64 if what is normalized is, and otherwise float32 or wider.
#pragma once

#include "stages.h"

namespace pynorm {

struct Problem {
  PYNORM_INLINE bool has(Stages stages) const { return has_any(pipeline.stages, stages); }

  Pipeline pipeline;
};

// A dense one-dimensional array.
struct Vector {
  void* data = nullptr;
  DType dtype = DType::float32;
};

// A weight or bias: one dense set of values, or one for each outer index or each sample.
struct Parameter : Vector {
  int64_t stride = 0;  // in elements, from a set to the next; zero if there is one
};

// A dense array that holds the gradients of all the parameter sets.
struct ParameterGradient : Vector {
  bool accumulate = false;
};

// Layer, RMS and L2 norm: outer * inner statistics, each over `reduced` values. No extent is zero.
// A set of parameters has `reduced` values; mean and rstd are dense (outer, inner).
struct FeatureShape {
  int64_t outer, inner, reduced;
  // Rows: reduced_stride is 1 in every operand, and the outer extent is 1 unless the rows are
  // unevenly spaced or have several sets of parameters. Otherwise columns: inner_stride is 1 in
  // every operand.
  bool rows;
};

struct FeatureOperand {
  void* data = nullptr;
  DType dtype = DType::float32;
  int64_t outer_stride = 0, inner_stride = 0, reduced_stride = 0;  // in elements, of any sign
};

// With Stages::parameter_sets, each outer index has its own parameters and their gradients. With a
// weight per sample, the outer axis is the samples. With one per head it is the heads, whose stride
// may be smaller than the inner axis's. With one per token inner is 1, and the weight is as large
// as x. With Stages::parameters_per_statistic, which never goes with a gate, the parameters are
// dense (outer, inner) like rstd.
struct FeatureProblem : Problem {
  FeatureShape shape;
  Scaling scaling;
  FeatureOperand x;
  Parameter weight, bias;  // backward, the bias is given only with an activation
  double weight_offset;    // zero where there is no weight
  FeatureOperand gate;     // only in a norm that has no mean
};

// For an 8-bit y, which is always in rows. Exactly one of the pointers is not null.
struct Quantization {
  int64_t block;  // divides `reduced`
  float* scale;   // dense (outer, inner, reduced / block)
  const float* fixed_scale;
};

struct FeatureForward : FeatureProblem {
  FeatureOperand residual, total;  // both or neither; total is normalized as it is stored
  FeatureOperand y;
  Quantization quantization;
  double *mean, *rstd;
};

struct FeatureBackward : FeatureProblem {
  FeatureOperand dy, dtotal;
  const double *mean, *rstd;  // mean is null unless scaling.centred
  FeatureOperand dx, dgate;
  bool accumulate_dx, accumulate_dgate;
  FeatureOperand dx_copy;  // only with dx, and never with a gate; nothing accumulates in it
  ParameterGradient dweight, dbias;
};

// Group, instance and batch norm on dense (samples, outer, channels, inner) arrays, with one
// statistic per sample and group of adjacent channels; mean and rstd are dense (samples, groups).
// Channels first has outer = 1 and channels last has inner = 1. Batch norm is one sample whose
// outer axis holds the batch, with a group per channel; the outer extent of a batch norm is the
// only extent that can be zero.
struct ChannelShape {
  int64_t samples, outer, channels, inner, groups;

  PYNORM_INLINE int64_t group_size() const { return channels / groups; }
  PYNORM_INLINE int64_t values_per_group() const { return outer * group_size() * inner; }
};

// With Stages::parameter_sets each sample has parameters, and both gradients, of its own.
// With Stages::uncentred_groups there is no mean, as in RMS norm.
struct ChannelProblem : Problem {
  PYNORM_INLINE Scaling scaling(double count) const {
    Scaling scaling = variance_scaling(count, eps);
    scaling.centred = !has(Stages::uncentred_groups);
    return scaling;
  }

  ChannelShape shape;
  double eps;
  // Batch norm across ranks, never frozen. Each rank sends 1 + 2 * channels values: its count per
  // channel, then the means and the m2 (forward) or the sums of g and of g * x̂ (backward). g
  // includes the weight, which may differ between ranks.
  Exchange* exchange;
  Vector x, skip;
  Parameter weight, bias;
  double weight_offset;  // zero where there is no weight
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
  Vector dx, dskip;
  bool accumulate_dx, accumulate_dskip;
  ParameterGradient dweight, dbias;  // this rank's share
};

}  // namespace pynorm
