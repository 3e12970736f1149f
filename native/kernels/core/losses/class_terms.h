// The arithmetic of cross entropy for each class, on N values at a time so that a branch on an
// option is paid once for all N. kScoresAreLogits promises call.scores_are_logits(), and compiles
// those options out. native/kernels/README.md has the equations.
#pragma once

#include "core/losses/cross_entropy_call.h"
#include "core/losses/row_summary.h"
#include "core/rows/scores.h"

namespace flashloss::core {

// A soft target, before class weights.
template <class M, class V = typename M::Value>
FLASHLOSS_INLINE V smoothed(const CrossEntropyCall& call, V probability) {
  using Real = typename M::Real;
  return M::fma(probability, V(1 - call.smoothing.as<Real>()), V(call.smoothing_share.as<Real>()));
}

// A LoadSoft fills an array with soft targets, and is called only if the call has them. These two
// make a promise instead: that there are none, or that each is the smoothing's share.
struct NoSoftTargets {};
struct EvenSoftTargets {};

template <bool kBasic, class LoadSoft>
FLASHLOSS_INLINE auto unless_basic(LoadSoft load_soft) {
  if constexpr (kBasic) {
    return NoSoftTargets{};
  } else {
    return load_soft;
  }
}

// `max` is the greatest score so far.
template <class M, bool kScoresAreLogits, int N, class V, class LoadSoft>
FLASHLOSS_INLINE void add_classes(const CrossEntropyCall& call, const V (&score)[N], V max,
                                  const LoadSoft& load_soft, ClassSums<V>& sums) {
  const V zero = M::of(0), rate = V(call.rate.as<typename M::Real>());
  V gap[N], exponential[N];
  for (int i = 0; i < N; ++i) {
    gap[i] = score[i] - max;
    exponential[i] = M::exp2(gap[i] * rate);
    const auto is_maximum = gap[i] == zero;
    sums.maxima = M::select(is_maximum, sums.maxima + M::of(1), sums.maxima);
    sums.below_max = M::select(is_maximum, sums.below_max, sums.below_max + exponential[i]);
  }
  if (!kScoresAreLogits && call.tracks_stats) {
    for (int i = 0; i < N; ++i) {
      sums.exp_gaps = M::select(exponential[i] == zero, sums.exp_gaps,
                                M::fma(exponential[i], gap[i], sums.exp_gaps));
    }
  }
  if constexpr (std::is_same_v<LoadSoft, EvenSoftTargets>) {
    if (!kScoresAreLogits && !call.has_soft_targets()) return;
    const V share = V(call.smoothing_share.as<typename M::Real>());
    sums.soft_mass = M::fma(share, M::of(N), sums.soft_mass);
    for (int i = 0; i < N; ++i) sums.soft_gaps = M::fma(-share, gap[i], sums.soft_gaps);
  } else if constexpr (!std::is_same_v<LoadSoft, NoSoftTargets>) {
    if (!kScoresAreLogits && !call.has_soft_targets()) return;
    V soft[N];
    load_soft(soft);
    for (int i = 0; i < N; ++i) {
      sums.soft_mass = sums.soft_mass + soft[i];
      sums.soft_gaps =
          M::select(soft[i] == zero, sums.soft_gaps, M::fma(-soft[i], gap[i], sums.soft_gaps));
    }
  }
}

// The coefficients from which each class's gradient follows, in the terms of ClassSums.
template <class Real>
struct RowGradient {
  Real max, rate;
  Real per_exp;          // multiplies the exponential
  Real per_exp_gap;      // multiplies exponential * gap
  Real per_soft_target;  // multiplies -soft target
  Real soft_mass;
  Real confident_gap;  // 0 if one class has most of the probability; else NaN, which no gap equals
  // For probability targets: the gradient at that class, less per_soft_target * (soft_mass - soft).
  Real at_maximum;
  Real at_target;  // for index targets: the gradient there
};

// Writes each class's gradient into `x`, but for the factor that a tanh adds.
template <class M, bool kScoresAreLogits, int N, class V, class Coefficient, class LoadSoft>
FLASHLOSS_INLINE void score_gradients(const CrossEntropyCall& call,
                                      const RowGradient<Coefficient>& row,
                                      const LoadSoft& load_soft, const V (&score)[N], V (&x)[N]) {
  const V zero = M::of(0);
  V gap[N];
  for (int i = 0; i < N; ++i) {
    gap[i] = score[i] - V(row.max);
    x[i] = M::exp2(gap[i] * V(row.rate));
  }
  V per_exp = V(row.per_exp);
  if (!kScoresAreLogits && call.tracks_stats) {
    for (int i = 0; i < N; ++i) {
      x[i] = M::select(x[i] == zero, zero, x[i] * M::fma(gap[i], V(row.per_exp_gap), per_exp));
    }
    per_exp = M::of(1);
  }
  if constexpr (std::is_same_v<LoadSoft, NoSoftTargets>) {
    for (int i = 0; i < N; ++i) x[i] = x[i] * per_exp;
  } else if constexpr (std::is_same_v<LoadSoft, EvenSoftTargets>) {
    const V even = call.has_soft_targets()
                       ? -row.per_soft_target * call.smoothing_share.as<typename M::Real>()
                       : zero;
    for (int i = 0; i < N; ++i) x[i] = M::fma(x[i], per_exp, even);
  } else if (kScoresAreLogits || call.has_soft_targets()) {
    V soft[N];
    load_soft(soft);
    for (int i = 0; i < N; ++i) x[i] = M::fma(soft[i], V(-row.per_soft_target), x[i] * per_exp);
    // At a confident row's maximum, soft_mass * p and soft would cancel.
    if (call.probabilities && M::any(row.confident_gap == Coefficient(0))) {
      for (int i = 0; i < N; ++i) {
        const V exact =
            M::fma(V(row.soft_mass) - soft[i], V(row.per_soft_target), V(row.at_maximum));
        x[i] = M::select(gap[i] == V(row.confident_gap), exact, x[i]);
      }
    }
  } else {
    for (int i = 0; i < N; ++i) x[i] = x[i] * per_exp;
  }
}

// Replaces each logit by its gradient. The caller puts `at_target` in its place.
template <class M, bool kScoresAreLogits, int N, class V, class Coefficient, class LoadSoft>
FLASHLOSS_INLINE void to_gradients(const CrossEntropyCall& call,
                                   const RowGradient<Coefficient>& row, const LoadSoft& load_soft,
                                   V (&x)[N]) {
  const Transformed<M, kScoresAreLogits, N> transformed(call, x);
  score_gradients<M, kScoresAreLogits>(call, row, load_soft, transformed.score, x);
  if (!kScoresAreLogits && call.transform == Transform::kTanh) {
    for (int i = 0; i < N; ++i) x[i] = x[i] * transformed.tanh_slope[i];
  }
}

// One class's terms for a learned scale and temperature. `row` gives the gradient for z.
template <class M, class Real, class LoadSoft>
FLASHLOSS_INLINE ScalingSums scaling_terms(const CrossEntropyCall& call,
                                           const RowGradient<Real>& row, const LoadSoft& load_soft,
                                           Real x, bool is_target) {
  const Transformed<M, false, 1> transformed(call, {x});
  Real gradient[1] = {row.at_target};
  if (!is_target) score_gradients<M, false>(call, row, load_soft, transformed.score, gradient);
  if (gradient[0] == 0) return {};  // a masked class, whose logit may be infinite
  if (call.transform == Transform::kTanh) x = std::isinf(x) ? 0 : x * transformed.tanh_slope[0];
  return {double(gradient[0]) * x, double(gradient[0]) * transformed.score[0]};
}

// Finds the first greatest z among the classes that it is shown, in rising order. It compares
// logits, which tanh has not yet rounded together.
template <class Real, class Index>
class LeaderSearch {
 public:
  FLASHLOSS_INLINE LeaderSearch(const Scaling& scaling, Index first) : index_(first) {
    const Real slope = scaling.slope.as<Real>();
    direction_ = (slope > 0) - (slope < 0);
  }

  FLASHLOSS_INLINE void consider(Real x, Index index) {
    const Real value = x * direction_;
    if (!(value <= best_) && best_ == best_) {
      best_ = value;
      index_ = index;
    }
  }

  FLASHLOSS_INLINE Leader<Real> leader(int64_t offset) const { return {best_, index_ + offset}; }

 private:
  Real direction_;
  Real best_ = Real(-kInfinity);
  Index index_;
};

}  // namespace flashloss::core
