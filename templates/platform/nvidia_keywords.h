#define UNROLL _Pragma("unroll")
// Hints for AMD's register allocation, which ptxas has no use for.
#define HIDE(value)
#define PIN(value)
#define DEVICE __device__ __forceinline__
#define MEMCPY memcpy
#define CONSTEXPR __host__ __device__ constexpr
