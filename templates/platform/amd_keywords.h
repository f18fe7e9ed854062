#ifndef __global__
#define __global__ __attribute__((global))
#define __device__ __attribute__((device))
#define __shared__ __attribute__((shared))
#define __launch_bounds__(threads, waves) \
  __attribute__((amdgpu_flat_work_group_size(threads, threads), amdgpu_waves_per_eu(waves)))
#endif
#ifndef UNROLL
#define UNROLL _Pragma("unroll")
#endif
// Both hide a value's origin from the compiler. What is worked out from a pinned one stays where it is written.
#ifdef __AMDGCN__
#define HIDE(value) asm("" : "+v"(value))
#define PIN(value) asm volatile("" : "+v"(value))
#else
#define HIDE(value)
#define PIN(value)
#endif
#define DEVICE __device__ inline __attribute__((always_inline))
#define MEMCPY __builtin_memcpy
#define CONSTEXPR constexpr
