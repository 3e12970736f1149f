// What lets one piece of arithmetic compile for the host and for the device.
#pragma once

#include <cstdint>
#include <cstdio>

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cassert>
#define FLASHLOSS_INLINE __host__ __device__ __forceinline__
#else
#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>
#define FLASHLOSS_INLINE inline __attribute__((always_inline))
#endif

#ifdef __CUDA_ARCH__
#define FLASHLOSS_NO_UNROLL _Pragma("unroll 1")
#else
#define FLASHLOSS_NO_UNROLL
#endif

namespace flashloss::core {

#ifdef __CUDACC__
using Half = __half;
using BFloat16 = __nv_bfloat16;
#else
using Half = c10::Half;
using BFloat16 = c10::BFloat16;
#endif

FLASHLOSS_INLINE constexpr int64_t divide_up(int64_t value, int64_t divisor) {
  return (value + divisor - 1) / divisor;
}

// A load that should not push other data out of the GPU's caches.
template <class T>
FLASHLOSS_INLINE T read_once(const T* address) {
#ifdef __CUDA_ARCH__
  return __ldcs(address);
#else
  return *address;
#endif
}

template <class T>
FLASHLOSS_INLINE constexpr T smaller(T a, T b) {
  return b < a ? b : a;
}

}  // namespace flashloss::core
