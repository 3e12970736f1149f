#pragma once

#include "core/pointwise/logistic.h"

namespace flashloss::core {

struct BinaryCrossEntropyWithLogits : PointwiseLoss {
  template <class M, class V>
  static FLASHLOSS_INLINE V loss(V x, V y, V pos_weight) {
    return Logistic<M>(x).softplus(M::of(1) - y, pos_weight * y);
  }

  template <class M, class V>
  static FLASHLOSS_INLINE V input_gradient(V x, V y, V pos_weight) {
    return Logistic<M>(x).sigmoid(M::of(1) - y, pos_weight * y);
  }

  template <class M, class V>
  static FLASHLOSS_INLINE V target_gradient(V x, V, V pos_weight) {
    return Logistic<M>(x).softplus(M::of(-1), pos_weight);
  }
};

}  // namespace flashloss::core
