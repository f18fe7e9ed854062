#define UNROLL _Pragma("unroll")
#define HIDE(value)
#define PIN(value)
#define DEVICE __device__ __forceinline__
#define COPY_BYTES memcpy
#define CONSTEXPR __host__ __device__ constexpr
