// The CPU quota, read from made-up /proc and /sys folders.
#include <unistd.h>

#include <climits>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <map>

#include "cpu/runtime/quota.h"

namespace {

namespace fs = std::filesystem;

struct Case {
  const char* name;
  int cpus;
  std::string own_groups;
  std::map<std::string, std::string> files;  // under /sys/fs/cgroup
};

const Case cases[] = {
    {"no quota", INT_MAX, "0::/a\n", {{"a/cpu.max", "max 100000"}}},
    {"own group", 3, "0::/a/b\n", {{"a/b/cpu.max", "250000 100000"}, {"c/cpu.max", "1 1"}}},
    {"tighter parent", 2, "0::/a/b\n", {{"a/b/cpu.max", "8 1"}, {"a/cpu.max", "2 1"}}},
    {"container that sees only its own", 4, "0::/docker/1f\n", {{"cpu.max", "4 1"}}},
    {"no list of groups", 4, "", {{"cpu.max", "4 1"}}},
    {"v1",
     2,
     "5:cpu,cpuacct:/job\n4:cpuset:/other\n0::/\n",
     {{"cpu/cpu.cfs_quota_us", "-1"},
      {"cpu/cpu.cfs_period_us", "100000"},
      {"cpu/job/cpu.cfs_quota_us", "150000"},
      {"cpu/job/cpu.cfs_period_us", "100000"}}},
};

void write_file(const fs::path& path, const std::string& text) {
  fs::create_directories(path.parent_path());
  std::ofstream(path) << text;
}

}  // namespace

int main() {
  const fs::path root = fs::temp_directory_path() / ("pynorm-quota-" + std::to_string(getpid()));
  int failed = 0;
  for (const Case& each : cases) {
    write_file(root / "proc/self/cgroup", each.own_groups);
    for (const auto& [name, text] : each.files) write_file(root / "sys/fs/cgroup" / name, text);
    const int found = pynorm::cpu::read_quota(root);
    fs::remove_all(root);
    if (found == each.cpus) continue;
    std::printf("%s: %d CPUs, but should be %d\n", each.name, found, each.cpus);
    ++failed;
  }
  return failed != 0;
}
