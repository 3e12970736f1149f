// What the functors of the pointwise losses share. Each is a function of the input x, the target y
// and the positive class's weight. docs/contributing.md shows how to add one.
#pragma once

#include "core/base/math.h"

namespace flashloss::core {

// How a loss pairs its input with its target.
enum class Pairing {
  kSameShape,
  kTargetBroadcasts,  // to the input
  // They broadcast and promote each other, as in x - y. A weight has the input's shape.
  kSymmetric,
};

// What stock's backward reads of a loss's arguments. A program may overwrite the rest before then,
// so the override must not need more.
enum class StockSaves { kArguments, kTarget, kNeither, kSignsOfDifference };

// What a functor inherits unless it says otherwise. Its constructor takes the scalar options of its
// schema, in their order, and runs on the host.
struct PointwiseLoss {
  static constexpr Pairing kPairing = Pairing::kSameShape;
  static constexpr bool kNeedsUnitInterval = false;    // of x and y
  static constexpr bool kMeanDividesByWeight = false;  // by its sum, in place of the count
  static constexpr bool kHasBatchMean = false;
  static constexpr bool kWeightMasks = false;  // a weight of 0 hides even NaN, in every result

  StockSaves stock_saves() const { return StockSaves::kArguments; }

  // What invalid options lack, such as "a positive delta"; or null.
  const char* unmet_need() const { return nullptr; }
};

// `value`, or 0 if `weight` masks its element.
template <class M, class V = typename M::Value>
FLASHLOSS_INLINE V unless_masked(bool weight_masks, V weight, V value) {
  return weight_masks ? M::select(weight == M::of(0), M::of(0), value) : value;
}

// A scalar option as a value of the arithmetic M, with all the digits that M can use.
template <class M>
FLASHLOSS_INLINE typename M::Value option(const Constant& value) {
  if constexpr (requires { typename M::Real; }) {
    return M::of(value.as<typename M::Real>());
  } else {
    return M::of_float64(value.wide);
  }
}

}  // namespace flashloss::core
