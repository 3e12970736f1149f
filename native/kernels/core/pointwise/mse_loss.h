#pragma once

#include "core/pointwise/difference.h"

namespace flashloss::core {

struct SquaredError : LossOfDifference<SquaredError> {
  static constexpr bool kMeanDividesByWeight = true;

  template <class M, class V>
  static FLASHLOSS_INLINE V of_difference(V d) {
    return d * d;
  }

  template <class M, class V>
  static FLASHLOSS_INLINE V slope(V d) {
    return d + d;
  }
};

}  // namespace flashloss::core
