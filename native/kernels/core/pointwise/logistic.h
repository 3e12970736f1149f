#pragma once

#include "core/pointwise/functor.h"

namespace flashloss::core {

// The parts of softplus(x) and sigmoid(x) that neither overflow nor cancel.
template <class M, class V = typename M::Value>
struct Logistic {
  decltype(V() < V()) negative;
  V magnitude;
  V tail;  // exp(-|x|)

  // |x| comes from a select, which gives tensors the right derivatives at 0, as abs would not.
  FLASHLOSS_INLINE explicit Logistic(V x)
      : negative(x < M::of(0)), magnitude(M::select(negative, -x, x)), tail(M::exp(-magnitude)) {}

  // up * softplus(x) + down * softplus(-x)
  FLASHLOSS_INLINE V softplus(V up, V down) const {
    return M::fma(up + down, M::log1p(tail), weighted<M>(M::select(negative, down, up), magnitude));
  }

  // Its derivative: up * sigmoid(x) - down * sigmoid(-x)
  FLASHLOSS_INLINE V sigmoid(V up, V down) const {
    return M::divide(M::select(negative, M::fma(up, tail, -down), M::fma(-down, tail, up)),
                     M::of(1) + tail);
  }
};

}  // namespace flashloss::core
