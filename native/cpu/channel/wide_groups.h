// Group norm with so many channels in a group, and so few positions, that coefficients and sums for
// all of them at once would outweigh x. A thread takes a slice of a group's channels at a time.
#pragma once

#include "backend.h"

namespace pynorm::cpu {

bool has_wide_groups(const ChannelProblem& problem);
void solve_in_slices(const ChannelForward& problem, Workspace& workspace);
void solve_in_slices(const ChannelBackward& problem, Workspace& workspace);

}  // namespace pynorm::cpu
