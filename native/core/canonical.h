// Turns a checked call into a back end's problem, and runs it.
#pragma once

#include <algorithm>

#include "staging.h"

namespace pynorm {

void run_feature_norm(const Norm&, const Forward&, Stages, Staging&, Workspace&);
void run_feature_norm(const Norm&, const Backward&, Stages, Staging&, Workspace&);
void run_channel_norm(const Norm&, const Forward&, Stages, Staging&, Workspace&);
void run_channel_norm(const Norm&, const Backward&, Stages, Staging&, Workspace&);

// As one problem of the operator's own family.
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

// As a problem of the general kernels.
void run_general(const Norm&, const Forward&, Stages, Workspace&);
void run_general(const Norm&, const Backward&, Stages, Workspace&);

// A rank with no channels has only a count to send, but the others must learn that it has none.
void exchange_nothing(Exchange*, Staging&, Workspace&);

// Each of these says whether the call is one for it, and then has run it.
bool run_in_other_family(const Norm&, const Forward&, Stages, Workspace&);
bool run_in_other_family(const Norm&, const Backward&, Stages, Workspace&);
bool run_in_pieces(const Norm&, const Forward&, Stages, Workspace&);
bool run_in_pieces(const Norm&, const Backward&, Stages, Workspace&);

// The scratch memory that the shapes of a feature norm's parameters would cost run_whole().
int64_t bytes_for_parameters(const Norm&, const Forward&, Workspace&);
int64_t bytes_for_parameters(const Norm&, const Backward&, Workspace&);

// What they may cost: a quarter of x, or a mebibyte.
inline int64_t scratch_budget(const Array& x) {
  return std::max<int64_t>(element_count(x) * size_of(x.dtype) / 4, 1 << 20);
}
// Of a value that is repeated in the weight, in the bias and in both float64 gradients.
constexpr int64_t kMostBytesPerRepeat = 32;

}  // namespace pynorm
