#pragma once

#include <cfloat>

#include "core/pointwise/logistic.h"

namespace flashloss::core {

// balance * miss^gamma * BCE. `miss` is the probability given to the wrong label, and `balance`
// goes from 1 - alpha at y = 0 to alpha at y = 1.
struct SigmoidFocal : PointwiseLoss {
  Constant negative_balance, positive_balance, gamma;
  Constant smallest_normal;
  bool is_square;

  // A negative alpha means no balancing.
  SigmoidFocal(double alpha, double gamma)
      : negative_balance(alpha < 0 ? 1 : 1 - alpha),
        positive_balance(alpha < 0 ? 1 : alpha),
        gamma(gamma),
        smallest_normal(DBL_MIN),
        is_square(gamma == 2) {
    smallest_normal.narrow = FLT_MIN;
  }

  const char* unmet_need() const {
    if (!(positive_balance.wide <= 1)) return "an alpha of at most 1";
    if (!(gamma.wide >= 0)) return "a gamma that is not negative";
    return gamma.wide <= FLT_MAX ? nullptr : "a gamma within the range of float32";
  }

  template <class M, class V>
  FLASHLOSS_INLINE V loss(V x, V y, V) const {
    const Terms<M> terms(*this, x, y);
    return weighted<M>(terms.balance * terms.focus, terms.bce);
  }

  template <class M, class V>
  FLASHLOSS_INLINE V input_gradient(V x, V y, V) const {
    const Terms<M> terms(*this, x, y);
    const V miss_slope = M::fma(M::of(-2), y, M::of(1)) * terms.p * terms.q;
    return terms.balance * terms.focus *
           (terms.false_positive - terms.false_negative + through_focus<M>(terms, miss_slope));
  }

  template <class M, class V>
  FLASHLOSS_INLINE V target_gradient(V x, V y, V) const {
    const Terms<M> terms(*this, x, y);
    const V balance_slope = option<M>(positive_balance) - option<M>(negative_balance);
    return terms.focus * (weighted<M>(balance_slope, terms.bce) +
                          terms.balance * (through_focus<M>(terms, terms.q - terms.p) - x));
  }

 private:
  template <class M, class V = typename M::Value>
  struct Terms {
    V p, q;                            // sigmoid(x) and sigmoid(-x)
    V false_positive, false_negative;  // which add up to `miss` without cancelling
    V miss;                            // or 1 if it has underflowed, so that it can divide
    V focus;                           // miss^gamma
    V bce, balance;

    FLASHLOSS_INLINE Terms(const SigmoidFocal& focal, V x, V y) {
      const V one = M::of(1), not_y = one - y;
      const Logistic<M> logistic(x);
      const V larger = M::reciprocal(one + logistic.tail), smaller = logistic.tail * larger;
      p = M::select(logistic.negative, smaller, larger);
      q = M::select(logistic.negative, larger, smaller);
      false_positive = not_y * p;
      false_negative = y * q;
      const V sum = false_positive + false_negative;
      const auto has_underflowed = M::abs(sum) <= option<M>(focal.smallest_normal);
      miss = M::select(has_underflowed, one, sum);
      focus = focal.is_square ? sum * sum
                              : M::select(has_underflowed, M::of(focal.gamma.narrow == 0),
                                          M::exp(option<M>(focal.gamma) * M::log(miss)));
      bce = logistic.softplus(not_y, y);
      balance =
          M::fma(y, option<M>(focal.positive_balance), not_y * option<M>(focal.negative_balance));
    }
  };

  // BCE times the derivative of log(focus), given the derivative of `miss`.
  template <class M, class V>
  FLASHLOSS_INLINE V through_focus(const Terms<M>& terms, V miss_slope) const {
    return weighted<M>(option<M>(gamma) * (miss_slope * M::reciprocal(terms.miss)), terms.bce);
  }
};

}  // namespace flashloss::core
