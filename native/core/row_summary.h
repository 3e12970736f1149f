// All that cross entropy needs from a row, or from a part of one. Parts merge, whether they come
// from threads, blocks or ranks.
#pragma once

#include "core/math.h"

namespace flashloss::core {

// Sums over classes. `gap` is u minus the maximum, e = exp(gain * gap), and q is the target's
// weight on the class from smoothing or probabilities. The maxima, whose e is 1, are counted apart
// from the rest, which keeps a confident row's small terms.
template <class V>
struct ClassSums {
  V ties;    // of the maxima
  V rest;    // of the other e
  V mass;    // of q
  V spread;  // of -q * gap
  V moment;  // of e * gap

  FLASHLOSS_INLINE ClassSums operator+(const ClassSums& other) const {
    return {ties + other.ties, rest + other.rest, mass + other.mass, spread + other.spread,
            moment + other.moment};
  }

  template <class Convert>
  auto map(Convert convert) const -> ClassSums<decltype(convert(ties))> {
    return {convert(ties), convert(rest), convert(mass), convert(spread), convert(moment)};
  }
};

// The first class with the greatest value. NaN is greatest, as in torch.argmax.
template <class Real>
struct Leader {
  Real value = Real(-kInfinity);
  int64_t index = std::numeric_limits<int64_t>::max();

  FLASHLOSS_INLINE Leader operator+(const Leader& other) const {
    const bool nan = value != value, other_nan = other.value != other.value;
    const bool level = value == other.value || (nan && other_nan);
    return (level ? other.index < index : other_nan || other.value > value) ? other : *this;
  }
};

template <class Real>
struct RowSummary {
  // Finite, so that a part holding only -inf has gaps of -inf, not NaN.
  Real max = std::numeric_limits<Real>::lowest();
  ClassSums<Real> sums = {};
  Real target_logit = 0;  // 0 in the parts that do not hold the target
  Leader<Real> leader;

  // Restates the sums for a maximum that is no lower. kPlain leaves out those that stay zero.
  template <bool kPlain>
  FLASHLOSS_INLINE void raise_max(Real new_max, Real rate) {
    if (!(new_max > max)) return;
    const Real gap = max - new_max, total = sums.ties + sums.rest;
    const Real factor = ScalarMath<Real>::exp2(gap * rate);
    if constexpr (!kPlain) {
      if (sums.mass != 0) sums.spread -= sums.mass * gap;
      sums.moment = factor == 0 ? 0 : factor * (sums.moment + gap * total);
    }
    sums.ties = 0;
    sums.rest = total * factor;
    max = new_max;
  }

  FLASHLOSS_INLINE void merge(RowSummary other, Real rate) {
    other.template raise_max<false>(max, rate);
    raise_max<false>(other.max, rate);
    sums = sums + other.sums;
    target_logit += other.target_logit;
    leader = leader + other.leader;
  }
};

static_assert(sizeof(RowSummary<float>) % 8 == 0, "summaries travel in int64 tensors");

}  // namespace flashloss::core
