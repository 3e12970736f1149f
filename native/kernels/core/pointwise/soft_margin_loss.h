#pragma once

#include "core/pointwise/logistic.h"

namespace flashloss::core {

struct SoftMargin : PointwiseLoss {
  static constexpr Pairing kPairing = Pairing::kTargetBroadcasts;

  template <class M, class V>
  static FLASHLOSS_INLINE V loss(V x, V y, V) {
    return Logistic<M>(x * y).softplus(M::of(0), M::of(1));
  }

  template <class M, class V>
  static FLASHLOSS_INLINE V input_gradient(V x, V y, V) {
    return y * Logistic<M>(x * y).sigmoid(M::of(0), M::of(1));
  }

  template <class M, class V>
  static FLASHLOSS_INLINE V target_gradient(V x, V y, V pos_weight) {
    return input_gradient<M>(y, x, pos_weight);
  }
};

}  // namespace flashloss::core
