#pragma once

#include "core/pointwise/functor.h"

namespace flashloss::core {

struct BinaryCrossEntropy : PointwiseLoss {
  static constexpr bool kNeedsUnitInterval = true;

  // -(positive * log(x) + negative * log(1 - x)), with stock's floor of -100 under each logarithm.
  template <class M, class V>
  static FLASHLOSS_INLINE V surprise(V x, V positive, V negative) {
    const auto low = x < M::of(0.5);
    const V near = M::select(low, x, M::of(1) - x), floor = M::of(-100);
    const V log_near = M::log(near);
    return -M::fma(M::select(low, positive, negative), M::select(log_near < floor, floor, log_near),
                   M::select(low, negative, positive) * M::log1p(-near));
  }

  template <class M, class V>
  static FLASHLOSS_INLINE V loss(V x, V y, V) {
    return surprise<M>(x, y, M::of(1) - y);
  }

  template <class M, class V>
  static FLASHLOSS_INLINE V input_gradient(V x, V y, V) {
    const V variance = x * (M::of(1) - x), floor = M::of(1e-12f);  // stock's
    return M::divide(x - y, M::select(variance < floor, floor, variance));
  }

  template <class M, class V>
  static FLASHLOSS_INLINE V target_gradient(V x, V, V) {
    return surprise<M>(x, M::of(1), M::of(-1));
  }
};

}  // namespace flashloss::core
