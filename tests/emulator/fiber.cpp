#include "fiber.h"

#include <cstdint>

// Weak, and so null in a process without AddressSanitizer.
extern "C" {
__attribute__((weak)) void __sanitizer_start_switch_fiber(void**, const void*, size_t);
__attribute__((weak)) void __sanitizer_finish_switch_fiber(void*, const void**, size_t*);
__attribute__((weak)) void __asan_unpoison_memory_region(const volatile void*, size_t);
}

namespace emulator {
namespace {

// Not a power of two, or the tops of all stacks would share a few cache sets.
constexpr size_t stack_bytes = 64 * 1024 + 5 * 64;

#ifdef __x86_64__
// swapcontext() makes a system call for the signal mask, and a block switches thousands of times.
extern "C" void emulator_switch(void** from, void** to);
asm(R"(
  .pushsection .text
  .type emulator_switch, @function
emulator_switch:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov (%rsi), %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");

void prepare(Fiber::Registers& registers, char* stack, void (*entry)()) {
  constexpr int saved_registers = 6;
  auto* top = reinterpret_cast<uintptr_t*>(stack + stack_bytes);
  *--top = 0;  // entry's return address
  *--top = reinterpret_cast<uintptr_t>(entry);
  for (int i = 0; i < saved_registers; ++i) *--top = 0;
  registers = top;
}
#else
void emulator_switch(ucontext_t* from, ucontext_t* to) { swapcontext(from, to); }

void prepare(Fiber::Registers& registers, char* stack, void (*entry)()) {
  getcontext(&registers);
  registers.uc_stack.ss_sp = stack;
  registers.uc_stack.ss_size = stack_bytes;
  makecontext(&registers, entry, 0);
}
#endif

}  // namespace

Fiber::Fiber() : stack_(new char[stack_bytes]) {}

void Fiber::reset(void (*entry)()) {
  if (__asan_unpoison_memory_region) __asan_unpoison_memory_region(stack_.get(), stack_bytes);
  prepare(mine_, stack_.get(), entry);
}

void Fiber::resume() {
  if (!__sanitizer_start_switch_fiber) return emulator_switch(&caller_, &mine_);
  void* locals;
  __sanitizer_start_switch_fiber(&locals, stack_.get(), stack_bytes);
  emulator_switch(&caller_, &mine_);
  __sanitizer_finish_switch_fiber(locals, nullptr, nullptr);
}

void Fiber::begin() {
  if (!__sanitizer_finish_switch_fiber) return;
  __sanitizer_finish_switch_fiber(nullptr, &caller_stack_, &caller_stack_bytes_);
}

void Fiber::pause() {
  if (!__sanitizer_start_switch_fiber) return emulator_switch(&mine_, &caller_);
  void* locals;
  __sanitizer_start_switch_fiber(&locals, caller_stack_, caller_stack_bytes_);
  emulator_switch(&mine_, &caller_);
  __sanitizer_finish_switch_fiber(locals, &caller_stack_, &caller_stack_bytes_);
}

}  // namespace emulator
