// All that cross entropy needs from a row, or from a part of one. Parts merge, whether they come
// from threads, blocks or ranks.
#pragma once

#include "core/base/math.h"

namespace flashloss::core {

// Sums over classes, in the words of the glossary in docs/architecture.md. A class's gap is its
// score minus the greatest score, and its exponential is exp(gain * gap). The maxima, whose
// exponential is 1, are counted apart: in 1 + tiny, a confident row would lose its small terms.
template <class V>
struct ClassSums {
  V maxima;     // how many classes have the greatest score
  V below_max;  // the other classes' exponentials
  V soft_mass;  // the soft targets
  V soft_gaps;  // -soft target * gap
  V exp_gaps;   // exponential * gap, for the entropy

  FLASHLOSS_INLINE ClassSums operator+(const ClassSums& other) const {
    return {maxima + other.maxima, below_max + other.below_max, soft_mass + other.soft_mass,
            soft_gaps + other.soft_gaps, exp_gaps + other.exp_gaps};
  }

  template <class Convert>
  auto map(Convert convert) const -> ClassSums<decltype(convert(maxima))> {
    return {convert(maxima), convert(below_max), convert(soft_mass), convert(soft_gaps),
            convert(exp_gaps)};
  }
};

// The first class with the greatest value. NaN is greatest, as in torch.argmax.
// It is packed so that a summary has no padding, which a copy of it would read uninitialised.
#pragma pack(push, 4)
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

#pragma pack(pop)

template <class Real>
struct alignas(8) RowSummary {
  // Finite, so that a part holding only -inf has gaps of -inf, not NaN.
  Real max = std::numeric_limits<Real>::lowest();
  ClassSums<Real> sums = {};
  Real target_logit = 0;  // 0 in the parts that do not hold the target
  Leader<Real> leader;

  // Restates the sums for a maximum that is no lower. kBasic leaves out those that stay zero.
  template <bool kBasic>
  FLASHLOSS_INLINE void raise_max(Real new_max, Real rate) {
    if (!(new_max > max)) return;
    const Real gap = max - new_max, total = sums.maxima + sums.below_max;
    const Real factor = ScalarMath<Real>::exp2(gap * rate);
    if constexpr (!kBasic) {
      if (sums.soft_mass != 0) sums.soft_gaps -= sums.soft_mass * gap;
      sums.exp_gaps = factor == 0 ? 0 : factor * (sums.exp_gaps + gap * total);
    }
    sums.maxima = 0;
    sums.below_max = total * factor;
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

static_assert(sizeof(RowSummary<float>) == 5 * sizeof(int64_t),
              "summaries travel in int64 tensors");

}  // namespace flashloss::core
