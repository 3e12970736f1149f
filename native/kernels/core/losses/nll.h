// Negative log likelihood: its parameters, and its arithmetic for one sample.
#pragma once

#include "core/base/math.h"
#include "core/base/reduction.h"
#include "core/rows/samples.h"

namespace flashloss::core {

struct NllCall {
  SampleGrid samples;
  Rows rows;  // the input in the forward; in the backward its gradient, which is dense
  IndexTargets targets;
  Values class_weight;
  Reduction reduction = Reduction::kNone;
  Divisor divisor;
  Values loss;          // in the backward, its upstream gradient
  Values total_weight;  // in the backward, only if it has 16 bits; the divisor is then a recount

  template <class Real>
  FLASHLOSS_INLINE Real weight_of(const Label& label) const {
    return class_weight ? class_weight.load<Real>(label.value) : 1;
  }

  // Writes an unreduced loss, and returns the sample's share of a reduced one.
  template <class T>
  FLASHLOSS_INLINE Totals forward(int64_t sample) const {
    using Real = RealOf<T>;
    const Label label = targets.at(sample);
    targets.assert_in_range(label, sample);
    Real value = 0, weight = 0;
    if (label.kept) {
      const Real picked =
          Real(read_once(rows.row<const T>(samples, sample) + label.value * rows.class_stride));
      weight = weight_of<Real>(label);
      value = weighted<ScalarMath<Real>>(weight, -picked);
    }
    if (reduction == Reduction::kNone) loss.store(sample, value);
    return {value, weight};
  }

  FLASHLOSS_INLINE void store_totals(const Totals& totals) const {
    if (reduction != Reduction::kNone) loss.store(0, totals.loss / divisor.value(totals.weight));
    // Stock leaves it zero beside unreduced losses.
    total_weight.store(0, reduction == Reduction::kNone ? 0 : totals.weight);
  }

  // The gradient at a kept sample's target.
  template <class T>
  FLASHLOSS_INLINE T gradient(int64_t sample, const Label& label) const {
    using Real = RealOf<T>;
    Real total = Real(divisor.value());
    // A total that is not the recount, rounded, comes from elsewhere: DTensor sums it over ranks.
    if (total_weight && Real(T(total)) != total_weight.load<Real>(0)) {
      total = total_weight.load<Real>(0);
    }
    return T(-weight_of<Real>(label) * loss.load<Real>(sample) / total);
  }
};

}  // namespace flashloss::core
