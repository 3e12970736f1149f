#pragma once

#include <cfloat>

#include "core/pointwise/l1_loss.h"

namespace flashloss::core {

struct SmoothL1 : LossOfDifference<SmoothL1> {
  Constant beta, inverse_beta;
  bool is_l1;

  explicit SmoothL1(double beta) : beta(beta), inverse_beta(1 / beta), is_l1(beta == 0) {}

  const char* unmet_need() const {
    if (!(beta.wide >= 0)) return "a beta that is not negative";
    return is_l1 || beta.wide >= FLT_MIN ? nullptr : "a beta within the range of float32";
  }

  template <class M, class V>
  FLASHLOSS_INLINE V of_difference(V d) const {
    if (is_l1) return AbsoluteError::of_difference<M>(d);
    const V limit = option<M>(beta), half = M::of(0.5);
    const auto is_linear = M::abs(d) >= limit;
    const V near = M::select(is_linear, M::of(0), d);
    return M::select(is_linear, M::abs(d) - half * limit,
                     half * near * (near * option<M>(inverse_beta)));
  }

  template <class M, class V>
  FLASHLOSS_INLINE V slope(V d) const {
    const V sign = AbsoluteError::slope<M>(d);
    if (is_l1) return sign;
    return M::select(M::abs(d) >= option<M>(beta), sign, d * option<M>(inverse_beta));
  }
};

}  // namespace flashloss::core
