// The pointwise losses, each a functor of input x, target y and the positive class's weight.
// docs/contributing.md shows how to add one.
#pragma once

#include "core/math.h"

namespace flashloss::core {

// What a functor inherits unless it says otherwise.
struct PointwiseLoss {
  static constexpr bool kNeedsUnitInterval = false;  // of x and y
  static constexpr bool kBroadcastsTarget = false;
};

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

struct SoftMargin : PointwiseLoss {
  static constexpr bool kBroadcastsTarget = true;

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
