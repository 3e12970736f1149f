// Logits as scores, on N values at a time. kScoresAreLogits promises Transform::kIdentity.
#pragma once

#include "core/rows/scaling.h"

namespace flashloss::core {

template <class M, bool kScoresAreLogits, int N>
struct Transformed {
  using Real = typename M::Real;
  using V = typename M::Value;

  V score[N];
  V tanh_slope[N];  // for Transform::kTanh; not 1 - score^2, which far out has no relative accuracy

  FLASHLOSS_INLINE Transformed(const Scaling& scaling, const V (&x)[N]) {
    const V slope = V(scaling.slope.as<Real>());
    if (kScoresAreLogits || scaling.transform == Transform::kIdentity) {
      for (int i = 0; i < N; ++i) score[i] = x[i];
    } else if (scaling.transform == Transform::kLinear) {
      for (int i = 0; i < N; ++i) score[i] = x[i] * slope;
    } else if (!take_quick_tanh(scaling, x)) {
      for (int i = 0; i < N; ++i) {
        score[i] = M::tanh(x[i] * slope);
        const V e = M::exp(M::abs(x[i] * slope) * M::of(-2));
        const V root = M::divide(M::of(2), M::of(1) + e);
        tanh_slope[i] = e * root * root;
      }
    }
  }

 private:
  FLASHLOSS_INLINE bool take_quick_tanh(const Scaling& scaling, const V (&x)[N]) {
#ifdef __CUDA_ARCH__
    if constexpr (std::is_same_v<V, float>) {
      if (!std::is_same_v<M, QuickMath> && !scaling.needs_quick_tanh) return false;
      if (scaling.gain.narrow > kQuickTanhMaxGain) return false;
      const float rate = quick_tanh_rate(scaling.slope.narrow);
      for (int i = 0; i < N; ++i) {
        const Tanh tanh = quick_tanh(x[i], rate);
        score[i] = tanh.value;
        tanh_slope[i] = tanh.slope;
      }
      return true;
    }
#endif
    return false;
  }
};

}  // namespace flashloss::core
