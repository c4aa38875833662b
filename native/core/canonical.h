// Turns a checked call into a back end's problem, and runs it.
#pragma once

#include <algorithm>

#include "staging.h"

namespace pynorm {

void run_feature_norm(const Norm&, const Forward&, Stages, Staging&, Workspace&);
void run_feature_norm(const Norm&, const Backward&, Stages, Staging&, Workspace&);
void run_channel_norm(const Norm&, const Forward&, Stages, Staging&, Workspace&);
void run_channel_norm(const Norm&, const Backward&, Stages, Staging&, Workspace&);

// Runs the call as a single problem of the operator's own family.
template <class Arrays>
void run_whole(const Norm& norm, const Arrays& arrays, Stages stages, Workspace& workspace) {
  Staging staging(norm, Operands(arrays), arrays.outputs_are_blank, workspace);
  if (is_channel_norm(norm.op)) {
    run_channel_norm(norm, arrays, stages, staging, workspace);
  } else {
    run_feature_norm(norm, arrays, stages, staging, workspace);
  }
  staging.finish();
}

// Runs the call on the general kernels.
void run_general(const Norm&, const Forward&, Stages, Workspace&);
void run_general(const Norm&, const Backward&, Stages, Workspace&);

// A rank with no channels still joins the all-gather, with a count of zero, so that the other ranks
// learn that it has no data.
void exchange_nothing(Exchange*, Staging&, Workspace&);

// Each of these runs the call and returns true if its path applies, and otherwise returns false.
bool run_in_other_family(const Norm&, const Forward&, Stages, Workspace&);
bool run_in_other_family(const Norm&, const Backward&, Stages, Workspace&);
bool run_in_pieces(const Norm&, const Forward&, Stages, Workspace&);
bool run_in_pieces(const Norm&, const Backward&, Stages, Workspace&);

// The scratch memory that run_whole() would need because of the shapes of a feature norm's
// parameters.
int64_t bytes_for_parameters(const Norm&, const Forward&, Workspace&);
int64_t bytes_for_parameters(const Norm&, const Backward&, Workspace&);

// The limit on that scratch memory: a quarter of x's size, and at least 1 MiB.
inline int64_t scratch_budget(const Array& x) {
  return std::max<int64_t>(element_count(x) * size_of(x.dtype) / 4, 1 << 20);
}
// The most scratch memory per repeated value: in the weight, the bias and both float64 gradients.
constexpr int64_t kMostBytesPerRepeat = 32;

}  // namespace pynorm
