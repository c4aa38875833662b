#include "quota.h"

#include <algorithm>
#include <climits>
#include <fstream>

#include "formulas.h"

namespace pynorm::cpu {
namespace {

int quota_of(const std::string& folder) {
  int64_t quota = 0, period = 0;
  if (!(std::ifstream(folder + "/cpu.max") >> quota >> period)) {
    std::ifstream(folder + "/cpu.cfs_quota_us") >> quota;
    std::ifstream(folder + "/cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? static_cast<int>(ceil_div(quota, period)) : INT_MAX;
}

// A container may see its own group as the top, where the longer paths do not exist.
int tightest_quota(const std::string& top, std::string group) {
  int least = quota_of(top);
  for (size_t slash; (slash = group.rfind('/')) != group.npos; group.resize(slash)) {
    least = std::min(least, quota_of(top + group));
  }
  return least;
}

}  // namespace

int read_quota(const std::string& root) {
  std::string v2_group, v1_group, id, controllers, group;
  std::ifstream groups(root + "/proc/self/cgroup");
  while (getline(groups, id, ':') && getline(groups, controllers, ':') && getline(groups, group)) {
    if (controllers.empty()) v2_group = group;
    if (("," + controllers + ",").find(",cpu,") != std::string::npos) v1_group = group;
  }
  return std::min(tightest_quota(root + "/sys/fs/cgroup", v2_group),
                  tightest_quota(root + "/sys/fs/cgroup/cpu", v1_group));
}

}  // namespace pynorm::cpu
