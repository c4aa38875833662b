// Device memory. Going past the end by 16 bytes or more hits a guard page and ends the process with
// a segmentation fault. Nearer misses, and writes before the start, fail the launch.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <map>
#include <mutex>

#include "emulator.h"

namespace emulator {
namespace {

constexpr size_t alignment = 16, front_margin = 64;
constexpr size_t device_bytes = size_t{16} << 30;
const size_t page = sysconf(_SC_PAGESIZE);

struct Allocation {
  unsigned char *mapping, *end, *guard;
};

std::mutex mutex;
std::map<unsigned char*, Allocation> allocations;

size_t round_up(size_t value, size_t step) { return (value + step - 1) / step * step; }

// Margins hold poison, so that a stray read spoils the result too. Mends them if they do not.
bool was_intact(unsigned char* from, unsigned char* to) {
  const bool intact = std::all_of(from, to, [](unsigned char byte) { return byte == poison; });
  if (!intact) std::fill(from, to, poison);
  return intact;
}

}  // namespace

void* allocate(size_t bytes) {
  if (bytes > device_bytes) throw Fault{cudaErrorMemoryAllocation, "out of memory"};
  const size_t usable = round_up(front_margin + round_up(bytes, alignment), page);
  void* const mapped =
      mmap(nullptr, usable + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) throw Fault{cudaErrorMemoryAllocation, "out of memory"};
  auto* const mapping = static_cast<unsigned char*>(mapped);
  unsigned char* const guard = mapping + usable;
  mprotect(guard, page, PROT_NONE);
  memset(mapping, poison, usable);

  unsigned char* const start = guard - round_up(bytes, alignment);
  const std::lock_guard lock(mutex);
  allocations[start] = {mapping, start + bytes, guard};
  return start;
}

void release(void* block) {
  const std::lock_guard lock(mutex);
  const auto found = allocations.find(static_cast<unsigned char*>(block));
  if (found == allocations.end()) throw Fault{cudaErrorInvalidValue, "not an allocation"};
  munmap(found->second.mapping, found->second.guard + page - found->second.mapping);
  allocations.erase(found);
}

void check_margins() {
  const std::lock_guard lock(mutex);
  for (const auto& [start, allocation] : allocations) {
    if (!was_intact(start - front_margin, start) || !was_intact(allocation.end, allocation.guard)) {
      throw Fault{cudaErrorIllegalAddress, "a write outside an allocation"};
    }
  }
}

}  // namespace emulator
