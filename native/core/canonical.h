// Turns a checked call into a back end's problem, and runs it.
#pragma once

#include "staging.h"

namespace pynorm {

void run_feature_norm(const Norm&, const Forward&, Staging&, Workspace&);
void run_feature_norm(const Norm&, const Backward&, Staging&, Workspace&);
void run_channel_norm(const Norm&, const Forward&, Staging&, Workspace&);
void run_channel_norm(const Norm&, const Backward&, Staging&, Workspace&);

// Says whether the call is a group norm without positions, and then has run it.
bool run_groups_as_rows(const Norm& norm, const Forward& arrays, Workspace& workspace);
bool run_groups_as_rows(const Norm& norm, const Backward& arrays, Workspace& workspace);

}  // namespace pynorm
