// Stacks, and the switch between them. `swapcontext` makes a system call each time, and is a hundred times slower.
#pragma once

#include <stddef.h>
#include <string.h>

namespace sim {

// A suspended fiber is its stack pointer; the registers that a call must preserve lie on that stack.
using Fiber = void*;

#if defined(__x86_64__)

constexpr int FRAME_WORDS = 8, RESUME_WORD = 6;  // the spare word aligns the stack as a call would

__attribute__((naked, noinline)) static void switch_fiber(Fiber* /* suspended */, Fiber /* resumed */) {
  asm(R"(
    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi)
    mov %rsi, %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
    ret
  )");
}

#elif defined(__aarch64__)

constexpr int FRAME_WORDS = 20, RESUME_WORD = 11;  // x30

__attribute__((naked, noinline)) static void switch_fiber(Fiber* /* suspended */, Fiber /* resumed */) {
  asm(R"(
    sub sp, sp, #160
    stp x19, x20, [sp, #0];  stp x21, x22, [sp, #16];  stp x23, x24, [sp, #32]
    stp x25, x26, [sp, #48]; stp x27, x28, [sp, #64];  stp x29, x30, [sp, #80]
    stp d8, d9, [sp, #96];   stp d10, d11, [sp, #112]; stp d12, d13, [sp, #128]; stp d14, d15, [sp, #144]
    mov x2, sp
    str x2, [x0]
    mov sp, x1
    ldp x19, x20, [sp, #0];  ldp x21, x22, [sp, #16];  ldp x23, x24, [sp, #32]
    ldp x25, x26, [sp, #48]; ldp x27, x28, [sp, #64];  ldp x29, x30, [sp, #80]
    ldp d8, d9, [sp, #96];   ldp d10, d11, [sp, #112]; ldp d12, d13, [sp, #128]; ldp d14, d15, [sp, #144]
    add sp, sp, #160
    ret
  )");
}

#else
#error "the simulator runs on x86-64 and aarch64"
#endif

// A fiber that will start in `entry`, which must never return. `stack_top` is 16-byte aligned.
static Fiber make_fiber(char* stack_top, void (*entry)()) {
  void** frame = reinterpret_cast<void**>(stack_top) - FRAME_WORDS;
  memset(frame, 0, FRAME_WORDS * sizeof(void*));
  frame[RESUME_WORD] = reinterpret_cast<void*>(entry);
  return frame;
}

}  // namespace sim
