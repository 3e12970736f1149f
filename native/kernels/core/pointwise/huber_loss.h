#pragma once

#include "core/pointwise/difference.h"

namespace flashloss::core {

struct Huber : LossOfDifference<Huber> {
  Constant delta;

  explicit Huber(double delta) : delta(delta) {}

  const char* unmet_need() const { return delta.wide > 0 ? nullptr : "a positive delta"; }

  template <class M, class V>
  FLASHLOSS_INLINE V of_difference(V d) const {
    const V clamped = slope<M>(d);
    return clamped * M::fma(M::of(-0.5), clamped, d);
  }

  template <class M, class V>
  FLASHLOSS_INLINE V slope(V d) const {
    const V limit = option<M>(delta);
    return M::select(d >= limit, limit, M::select(d <= -limit, -limit, d));
  }
};

}  // namespace flashloss::core
