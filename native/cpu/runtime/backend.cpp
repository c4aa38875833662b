#include <cstdlib>

#include "cpu/lanes/lane_problem.h"
#include "drivers.h"
#include "tile.h"

namespace pynorm {
namespace {

template <class Problem>
void solve(const Problem& problem, Workspace& workspace) {
  if (const auto lanes = cpu::in_lanes(problem)) return cpu::solve(*lanes, workspace);
  cpu::solve(problem, workspace);
}

class CpuBackend final : public Backend {
  void run(const FeatureForward& problem, Workspace& w) const override { solve(problem, w); }
  void run(const FeatureBackward& problem, Workspace& w) const override { solve(problem, w); }
  void run(const ChannelForward& problem, Workspace& w) const override { solve(problem, w); }
  void run(const ChannelBackward& problem, Workspace& w) const override { solve(problem, w); }
  void run(const GeneralForward& problem, Workspace& w) const override { cpu::solve(problem, w); }
  void run(const GeneralBackward& problem, Workspace& w) const override { cpu::solve(problem, w); }

  void copy(const Array& from, const Array& to, const Context&) const override {
    cpu::copy(from, to);
  }

  void fill(Vector to, int64_t count, double value, const Context&) const override {
    cpu::copy({&value, DType::float64, {count}, {0}}, {to.data, to.dtype, {count}});
  }

  void sum(const MiddleSum& sum, const Context&) const override { cpu::solve(sum); }

  void* allocate(size_t bytes, const Context&) const override {
    void* block;
    if (posix_memalign(&block, cpu::kCacheLine, bytes) != 0) throw std::bad_alloc();
    return block;
  }

  void release(void* block, const Context&) const noexcept override { std::free(block); }
};

}  // namespace

const Backend& cpu_backend() {
  static const CpuBackend backend;
  cpu::kernels();  // a bad PYNORM_ISA throws here, and not on a worker thread
  return backend;
}

}  // namespace pynorm
