#pragma once

#include "core/pointwise/difference.h"

namespace flashloss::core {

struct AbsoluteError : LossOfDifference<AbsoluteError> {
  static constexpr bool kMeanDividesByWeight = true;

  StockSaves stock_saves() const { return StockSaves::kSignsOfDifference; }

  template <class M, class V>
  static FLASHLOSS_INLINE V of_difference(V d) {
    return M::abs(d);
  }

  // It is 0 for NaN, as in stock, on which programs rely when they mask missing targets afterwards.
  template <class M, class V>
  static FLASHLOSS_INLINE V slope(V d) {
    const V zero = M::of(0);
    return M::select(d > zero, M::of(1), M::select(d < zero, M::of(-1), zero));
  }
};

}  // namespace flashloss::core
