// The CPU back end's entry points, one for each type of problem.
#pragma once

#include "backend.h"

namespace pynorm::cpu {

void solve(const FeatureForward& problem, Workspace& workspace);
void solve(const FeatureBackward& problem, Workspace& workspace);
void solve(const ChannelForward& problem, Workspace& workspace);
void solve(const ChannelBackward& problem, Workspace& workspace);
void solve(const GeneralForward& problem, Workspace& workspace);
void solve(const GeneralBackward& problem, Workspace& workspace);
void solve(const MiddleSum&);
void copy(const Array& from, const Array& to);

}  // namespace pynorm::cpu
