// The operations that the losses' formulas are written in. A formula takes its `Math` as a template
// argument, so that it serves scalars here, at::vec vectors in cpu/ and tensors in autograd/.
#pragma once

#include <cmath>
#include <limits>

#include "core/base/dtype.h"

namespace flashloss::core {

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();
inline constexpr double kLog2E = 1.4426950408889634;

#ifdef __CUDACC__
// Unlike fmaxf, it keeps NaN.
__device__ __forceinline__ float at_least(float x, float limit) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(limit));
  return x;
}

// The hardware's own approximations, good to two units in the last place.
__device__ __forceinline__ float hardware_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Near 1, its error is absolute.
__device__ __forceinline__ float hardware_log2(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ __forceinline__ float hardware_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

struct Tanh {
  float value, slope;
};

__device__ __forceinline__ float quick_tanh_rate(float slope) { return slope * float(2 * kLog2E); }

// tanh(slope * x), good to 1e-7 in absolute terms, and the tanh's own slope there.
__device__ __forceinline__ Tanh quick_tanh(float x, float rate) {
  // From the magnitude, so that it reaches exactly 1 on both sides.
  const float exponent = x * rate, e = hardware_exp2(-fabsf(exponent));
  const float r = hardware_reciprocal(e + 1);
  // Not 2 r - 1, in which the error of r would not shrink with the value.
  return {copysignf(fmaf(-e, r, r), exponent), e * r * (4 * r)};
}
#endif

template <class T>
struct ScalarMath {
  using Real = T;
  using Value = T;
  static FLASHLOSS_INLINE Real of(double x) { return Real(x); }
  static FLASHLOSS_INLINE Real select(bool condition, Real a, Real b) { return condition ? a : b; }
  static FLASHLOSS_INLINE bool any(bool condition) { return condition; }
  static FLASHLOSS_INLINE Real abs(Real x) { return std::fabs(x); }
  static FLASHLOSS_INLINE Real fma(Real a, Real b, Real c) { return std::fma(a, b, c); }
  static FLASHLOSS_INLINE Real divide(Real a, Real b) { return a / b; }
  static FLASHLOSS_INLINE Real exp(Real x) { return std::exp(x); }
  static FLASHLOSS_INLINE Real log(Real x) { return std::log(x); }
  static FLASHLOSS_INLINE Real tanh(Real x) { return std::tanh(x); }
  static FLASHLOSS_INLINE Real exp2(Real x) {
#ifdef __CUDA_ARCH__
    if constexpr (std::is_same_v<Real, float>) return hardware_exp2(x);
#endif
    return std::exp2(x);
  }
  static FLASHLOSS_INLINE Real log2(Real x) {
#ifdef __CUDA_ARCH__
    if constexpr (std::is_same_v<Real, float>) return hardware_log2(x);
#endif
    return std::log2(x);
  }
  static FLASHLOSS_INLINE Real reciprocal(Real x) {
#ifdef __CUDA_ARCH__
    if constexpr (std::is_same_v<Real, float>) return hardware_reciprocal(x);
#endif
    return 1 / x;
  }
  // For x from -1/2 to 1. On the GPU, libm's branches would bound the speed.
  static FLASHLOSS_INLINE Real log1p(Real x) {
#ifdef __CUDA_ARCH__
    if constexpr (std::is_same_v<Real, float>) {
      // The series of 2 atanh(s), with 2 s written as x - s x, which damps the error of s.
      const float s = x * hardware_reciprocal(2 + x), square = s * s;
      float series = 2.f / 13;
      for (int n = 11; n > 1; n -= 2) series = fma(series, square, 2.f / n);
      return fma(s, fma(series, square, -x), x);
    }
#endif
    return std::log1p(x);
  }
};

// For 16-bit tensors on the GPU, where libm's instruction count would bound the speed. Results are
// good to about 1e-6, thousands of times finer than the tensors.
struct QuickMath : ScalarMath<float> {
#ifdef __CUDA_ARCH__
  static __device__ float divide(float a, float b) { return a * hardware_reciprocal(b); }
  static __device__ float exp(float x) { return hardware_exp2(x * float(kLog2E)); }
  // For x up to 1/2: nearer 1, the hardware's error is absolute.
  static __device__ float log(float x) { return __logf(x); }
#endif
};

template <class T>
using MathFor = std::conditional_t<sizeof(T) == 2, QuickMath, ScalarMath<RealOf<T>>>;

// A term whose weight is zero counts for nothing, even where its `magnitude` is infinite.
template <class M, class V = typename M::Value>
FLASHLOSS_INLINE V weighted(V weight, V magnitude) {
  const V zero = M::of(0);
  return weight * M::select((weight == zero) & (magnitude == M::of(kInfinity)), zero, magnitude);
}

}  // namespace flashloss::core
