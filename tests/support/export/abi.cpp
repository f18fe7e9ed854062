// Compiles only if the library's declarations agree with NVIDIA's own.
#include <cuda.h>

#include <cstddef>

#include "cuda_abi.h"

using namespace gemmery::internal::cuda;

static_assert(MULTIPROCESSOR_COUNT == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
static_assert(COMPUTE_CAPABILITY_MAJOR == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
static_assert(COMPUTE_CAPABILITY_MINOR == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
static_assert(MAX_DYNAMIC_SHARED_SIZE_BYTES == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
static_assert(CAPTURE_MODE_RELAXED == CU_STREAM_CAPTURE_MODE_RELAXED);
static_assert(PROGRAMMATIC_STREAM_SERIALIZATION == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION);
static_assert(INTERLEAVE_NONE == CU_TENSOR_MAP_INTERLEAVE_NONE && OOB_FILL_NONE == CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
static_assert(L2_PROMOTION_256B == CU_TENSOR_MAP_L2_PROMOTION_L2_256B);
static_assert(data_type(1) == CU_TENSOR_MAP_DATA_TYPE_UINT8 && data_type(2) == CU_TENSOR_MAP_DATA_TYPE_UINT16);
static_assert(data_type(4) == CU_TENSOR_MAP_DATA_TYPE_UINT32);
static_assert(swizzle(0) == CU_TENSOR_MAP_SWIZZLE_NONE && swizzle(32) == CU_TENSOR_MAP_SWIZZLE_32B);
static_assert(swizzle(64) == CU_TENSOR_MAP_SWIZZLE_64B && swizzle(128) == CU_TENSOR_MAP_SWIZZLE_128B);

static_assert(sizeof(LaunchAttribute) == sizeof(CUlaunchAttribute) && sizeof(LaunchConfig) == sizeof(CUlaunchConfig));
static_assert(offsetof(LaunchAttribute, value) ==
              offsetof(CUlaunchAttribute, value.programmaticStreamSerializationAllowed));
static_assert(offsetof(LaunchConfig, block) == offsetof(CUlaunchConfig, blockDimX));
static_assert(offsetof(LaunchConfig, shared_bytes) == offsetof(CUlaunchConfig, sharedMemBytes));
static_assert(offsetof(LaunchConfig, stream) == offsetof(CUlaunchConfig, hStream));
static_assert(offsetof(LaunchConfig, attributes) == offsetof(CUlaunchConfig, attrs));
static_assert(offsetof(LaunchConfig, attribute_count) == offsetof(CUlaunchConfig, numAttrs));
