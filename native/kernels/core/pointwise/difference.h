#pragma once

#include "core/pointwise/functor.h"

namespace flashloss::core {

// The base of a loss that depends on x - y alone, and is the same for y - x. `Derived` gives
// `of_difference` and its derivative, `slope`.
template <class Derived>
struct LossOfDifference : PointwiseLoss {
  static constexpr Pairing kPairing = Pairing::kSymmetric;
  static constexpr bool kWeightMasks = true;  // since a missing measurement is often NaN or inf

  template <class M, class V>
  FLASHLOSS_INLINE V loss(V x, V y, V) const {
    return static_cast<const Derived&>(*this).template of_difference<M>(x - y);
  }

  template <class M, class V>
  FLASHLOSS_INLINE V input_gradient(V x, V y, V) const {
    return static_cast<const Derived&>(*this).template slope<M>(x - y);
  }

  template <class M, class V>
  FLASHLOSS_INLINE V target_gradient(V x, V y, V pos_weight) const {
    return input_gradient<M>(y, x, pos_weight);
  }
};

}  // namespace flashloss::core
