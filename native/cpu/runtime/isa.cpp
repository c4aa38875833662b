// Chooses, at run time, among the builds of kernels/.
#include <atomic>
#include <cstdlib>

#ifdef __x86_64__
#include <cpuid.h>
#endif

#include "tile.h"

namespace pynorm {
namespace cpu {

// clang-format off
namespace baseline { extern const Kernels table; }
namespace avx2 { extern const Kernels table; }
namespace avx512 { extern const Kernels table; }
namespace neon { extern const Kernels table; }
// clang-format on

namespace {

struct Isa {
  const char* name;
  const Kernels* kernels;
};

std::vector<Isa> detect() {
#if defined(__aarch64__)
  return {{"neon", &neon::table}};
#else
  std::vector<Isa> found{{"baseline", &baseline::table}};
#if defined(__x86_64__)
  __builtin_cpu_init();
  unsigned eax, ebx, ecx, edx;
  const bool has_f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") || !has_f16c) return found;
  found.push_back({"avx2", &avx2::table});
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
      __builtin_cpu_supports("bmi2")) {
    found.push_back({"avx512", &avx512::table});
  }
#endif
  return found;
#endif
}

const std::vector<Isa>& available() {
  static const std::vector<Isa> isas = detect();
  return isas;
}

const Isa* find(const std::string& name, const char* source) {
  std::string choices;
  for (const Isa& isa : available()) {
    if (name == isa.name) return &isa;
    choices += std::string(choices.empty() ? "" : ", ") + isa.name;
  }
  throw std::invalid_argument(std::string(source) + " is '" + name +
                              "', but must be one that this CPU can run: " + choices);
}

std::atomic<const Isa*>& chosen() {
  static std::atomic<const Isa*> isa = [] {
    const char* name = std::getenv("PYNORM_ISA");
    return name && *name ? find(name, "PYNORM_ISA") : &available().back();
  }();
  return isa;
}

}  // namespace

const Kernels& kernels() { return *chosen().load(std::memory_order_relaxed)->kernels; }

}  // namespace cpu

std::string isa() { return cpu::chosen().load()->name; }

std::vector<std::string> available_isas() {
  std::vector<std::string> names;
  for (const cpu::Isa& isa : cpu::available()) names.emplace_back(isa.name);
  return names;
}

void set_isa(const std::string& name) { cpu::chosen() = cpu::find(name, "the instruction set"); }

}  // namespace pynorm
