// How many CPUs this process's control groups allow it.
#pragma once

#include <string>

namespace pynorm::cpu {

// The tightest quota of the process's own group and those above it, in cgroup v2 or v1, rounded up
// to whole CPUs. INT_MAX without one. `root` is where /proc and /sys are.
int read_quota(const std::string& root = "");

}  // namespace pynorm::cpu
