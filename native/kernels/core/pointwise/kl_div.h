#pragma once

#include "core/pointwise/functor.h"

namespace flashloss::core {

// p * (log p - x), where the target is p or its logarithm. A class with p = 0 counts for nothing,
// even if x is -inf, and its target gets a gradient of 0.
struct KlDivergence : PointwiseLoss {
  static constexpr Pairing kPairing = Pairing::kSymmetric;
  static constexpr bool kHasBatchMean = true;

  bool log_target;

  explicit KlDivergence(bool log_target) : log_target(log_target) {}

  StockSaves stock_saves() const { return log_target ? StockSaves::kNeither : StockSaves::kTarget; }

  template <class M, class V>
  FLASHLOSS_INLINE V loss(V x, V y, V) const {
    return weighted<M>(probability<M>(y), finite_log<M>(y) - x);
  }

  template <class M, class V>
  FLASHLOSS_INLINE V input_gradient(V, V y, V) const {
    return -probability<M>(y);
  }

  template <class M, class V>
  FLASHLOSS_INLINE V target_gradient(V x, V y, V) const {
    const V by_probability = finite_log<M>(y) - x + M::of(1);
    if (log_target) return weighted<M>(probability<M>(y), by_probability);
    return M::select(y == M::of(0), M::of(0), by_probability);
  }

 private:
  template <class M, class V>
  FLASHLOSS_INLINE V probability(V y) const {
    // The select changes no value, but it stops autograd where target_gradient gives 0.
    return log_target ? M::exp(y) : M::select(y == M::of(0), M::of(0), y);
  }

  // log p, or 0 where p is 0.
  template <class M, class V>
  FLASHLOSS_INLINE V finite_log(V y) const {
    if (log_target) return M::select(y == M::of(-kInfinity), M::of(0), y);
    const V p = M::select(y == M::of(0), M::of(1), y);
    if constexpr (std::is_same_v<M, QuickMath>) {
      // Its log has no relative accuracy near 1.
      return M::select((p > 0.5f) & (p < 2), M::log1p(p - 1), M::log(p));
    } else {
      return M::log(p);
    }
  }
};

}  // namespace flashloss::core
