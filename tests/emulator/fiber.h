// A function that runs on a stack of its own, and can pause.
#pragma once

#include <cstddef>
#include <memory>

#ifndef __x86_64__
#include <ucontext.h>
#endif

namespace emulator {

class Fiber {
 public:
  Fiber();

  // Abandons whatever the fiber was doing. `entry` must never return.
  void reset(void (*entry)());
  // Runs the fiber until it pauses.
  void resume();
  // Called on the fiber: first of all, and to go back to whoever resumed it.
  void begin();
  void pause();

#ifdef __x86_64__
  using Registers = void*;  // the stack pointer, with everything else pushed
#else
  using Registers = ucontext_t;
#endif

 private:
  std::unique_ptr<char[]> stack_;
  Registers mine_{}, caller_{};
  // AddressSanitizer must be told of each change of stack.
  const void* caller_stack_ = nullptr;
  size_t caller_stack_bytes_ = 0;
};

}  // namespace emulator
