// Included ahead of a kernel's source. After the source, SIM_EXPORT(name) gives each kernel its entry point.
#pragma once

#include "builtins.h"
#include "matrix_builtins.h"

namespace sim {

template <class T>
SIM_INLINE T argument(const Launch& launch, unsigned index) {
  if (launch.offsets[index] + sizeof(T) > launch.argument_bytes) fail(0, "argument %u was not passed in full", index);
  T value;
  __builtin_memcpy(&value, launch.arguments + launch.offsets[index], sizeof(T));
  return value;
}

template <class, unsigned... INDEX>
struct Indices {};

template <class... Argument, unsigned... INDEX>
SIM_INLINE void call(void (*kernel)(Argument...), const Launch& launch, Indices<unsigned, INDEX...>) {
  if (launch.argument_count != sizeof...(Argument))
    fail(0, "it takes %zu arguments, and was given %u", sizeof...(Argument), launch.argument_count);
  kernel(argument<Argument>(launch, INDEX)...);
}

template <class... Argument>
SIM_INLINE void call(void (*kernel)(Argument...), const Launch& launch) {
  call(kernel, launch, __make_integer_seq<Indices, unsigned, sizeof...(Argument)>{});
}

}  // namespace sim

// The call goes through a volatile pointer so that the kernel is compiled once, and not again inline.
#define SIM_EXPORT(name)                                                                                     \
  namespace gemmery {                                                                                        \
  static_assert(sizeof(lds) <= SIM_LDS_BYTES, "the target has less LDS than this");                          \
  extern "C" __attribute__((visibility("default"))) const char* sim_launch_##name(const ::sim::Launch* on) { \
    static auto* volatile function = name;                                                                   \
    auto call = [](const ::sim::Launch& launch) { ::sim::call(function, launch); };                          \
    return ::sim::run({call, SIM_WAVE, sizeof(lds)}, *on);                                                   \
  }                                                                                                          \
  }
