// The arithmetic of cross entropy for each class, on N values at a time so that a branch on an
// option is paid once for all N. kBare promises call.is_bare(), and compiles those options out.
#pragma once

#include "core/cross_entropy_call.h"
#include "core/row_summary.h"

namespace flashloss::core {

// The quick tanh's error, 1e-7 in absolute terms, reaches z multiplied by the gain.
inline constexpr float kQuickTanhMaxGain = 64;

template <class M, bool kBare, int N>
struct Transformed {
  using Real = typename M::Real;
  using V = typename M::Value;

  V u[N];
  V tanh_slope[N];  // for Transform::kTanh; not 1 - u^2, which far out has no relative accuracy

  FLASHLOSS_INLINE Transformed(const CrossEntropyCall& call, const V (&x)[N]) {
    const V slope = V(call.slope.as<Real>());
    if (kBare || call.transform == Transform::kIdentity) {
      for (int i = 0; i < N; ++i) u[i] = x[i];
    } else if (call.transform == Transform::kLinear) {
      for (int i = 0; i < N; ++i) u[i] = x[i] * slope;
    } else if (!take_quick_tanh(call, x)) {
      for (int i = 0; i < N; ++i) {
        u[i] = M::tanh(x[i] * slope);
        const V e = M::exp(M::abs(x[i] * slope) * M::of(-2));
        const V root = M::divide(M::of(2), M::of(1) + e);
        tanh_slope[i] = e * root * root;
      }
    }
  }

 private:
  FLASHLOSS_INLINE bool take_quick_tanh(const CrossEntropyCall& call, const V (&x)[N]) {
#ifdef __CUDA_ARCH__
    if constexpr (std::is_same_v<M, QuickMath>) {
      if (call.gain.narrow > kQuickTanhMaxGain) return false;
      const float rate = call.slope.narrow * float(2 * kLog2E);
      for (int i = 0; i < N; ++i) {
        const float e = hardware_exp2(at_most(x[i] * rate, 125));  // whose reciprocal is normal
        const float r = hardware_reciprocal(e + 1);
        u[i] = M::fma(e, r, -r);  // not 1 - 2 r, in which the error of r would not shrink with u
        tanh_slope[i] = e * r * (4 * r);
      }
      return true;
    }
#endif
    return false;
  }
};

// q, before class weights.
template <class M, class V = typename M::Value>
FLASHLOSS_INLINE V smoothed(const CrossEntropyCall& call, V probability) {
  using Real = typename M::Real;
  return M::fma(probability, V(1 - call.smoothing.as<Real>()), V(call.smoothing_share.as<Real>()));
}

// A LoadQ fills an array with q, and is called only if the call spreads. These two make a promise
// instead: that the call does not spread, or that every q is the smoothing's share.
struct NoQ {};
struct EvenQ {};

template <bool kPlain, class LoadQ>
FLASHLOSS_INLINE auto unless_plain(LoadQ load_q) {
  if constexpr (kPlain) {
    return NoQ{};
  } else {
    return load_q;
  }
}

// `max` is the greatest u so far.
template <class M, bool kBare, int N, class V, class LoadQ>
FLASHLOSS_INLINE void add_classes(const CrossEntropyCall& call, const V (&u)[N], V max,
                                  const LoadQ& load_q, ClassSums<V>& sums) {
  const V zero = M::of(0), rate = V(call.rate.as<typename M::Real>());
  V gap[N], e[N];
  for (int i = 0; i < N; ++i) {
    gap[i] = u[i] - max;
    e[i] = M::exp2(gap[i] * rate);
    const auto is_maximum = gap[i] == zero;
    sums.ties = M::select(is_maximum, sums.ties + M::of(1), sums.ties);
    sums.rest = M::select(is_maximum, sums.rest, sums.rest + e[i]);
  }
  if (!kBare && call.tracks_stats) {
    for (int i = 0; i < N; ++i) {
      sums.moment = M::select(e[i] == zero, sums.moment, M::fma(e[i], gap[i], sums.moment));
    }
  }
  if constexpr (std::is_same_v<LoadQ, EvenQ>) {
    if (!kBare && !call.spreads()) return;
    const V share = V(call.smoothing_share.as<typename M::Real>());
    sums.mass = M::fma(share, M::of(N), sums.mass);
    for (int i = 0; i < N; ++i) sums.spread = M::fma(-share, gap[i], sums.spread);
  } else if constexpr (!std::is_same_v<LoadQ, NoQ>) {
    if (!kBare && !call.spreads()) return;
    V q[N];
    load_q(q);
    for (int i = 0; i < N; ++i) {
      sums.mass = sums.mass + q[i];
      sums.spread = M::select(q[i] == zero, sums.spread, M::fma(-q[i], gap[i], sums.spread));
    }
  }
}

// The coefficients from which each class's gradient follows, in the terms of ClassSums.
template <class Real>
struct RowGradient {
  Real max, rate;
  Real per_e;       // of e
  Real per_moment;  // of e * gap
  Real per_q;       // of -q
  Real mass;
  Real confident_gap;  // 0 if one class has most of the probability; else NaN, which no gap equals
  Real at_maximum;     // for probability targets: the gradient there, less per_q * (mass - q)
  Real at_target;      // for index targets: the gradient there
};

// Replaces each logit by its gradient. The caller puts `at_target` in its place.
template <class M, bool kBare, int N, class V, class Coefficient, class LoadQ>
FLASHLOSS_INLINE void to_gradients(const CrossEntropyCall& call,
                                   const RowGradient<Coefficient>& row, const LoadQ& load_q,
                                   V (&x)[N]) {
  const Transformed<M, kBare, N> transformed(call, x);
  const V zero = M::of(0);
  V gap[N];
  for (int i = 0; i < N; ++i) {
    gap[i] = transformed.u[i] - V(row.max);
    x[i] = M::exp2(gap[i] * V(row.rate));
  }
  V per_e = V(row.per_e);
  if (!kBare && call.tracks_stats) {
    for (int i = 0; i < N; ++i) {
      x[i] = M::select(x[i] == zero, zero, x[i] * M::fma(gap[i], V(row.per_moment), per_e));
    }
    per_e = M::of(1);
  }
  if constexpr (std::is_same_v<LoadQ, NoQ>) {
    for (int i = 0; i < N; ++i) x[i] = x[i] * per_e;
  } else if constexpr (std::is_same_v<LoadQ, EvenQ>) {
    const V even = call.spreads() ? -row.per_q * call.smoothing_share.as<typename M::Real>() : zero;
    for (int i = 0; i < N; ++i) x[i] = M::fma(x[i], per_e, even);
  } else if (kBare || call.spreads()) {
    V q[N];
    load_q(q);
    for (int i = 0; i < N; ++i) x[i] = M::fma(q[i], V(-row.per_q), x[i] * per_e);
    // At a confident row's maximum, mass * p and q would cancel.
    if (call.probabilities && M::any(row.confident_gap == Coefficient(0))) {
      for (int i = 0; i < N; ++i) {
        const V exact = M::fma(V(row.mass) - q[i], V(row.per_q), V(row.at_maximum));
        x[i] = M::select(gap[i] == V(row.confident_gap), exact, x[i]);
      }
    }
  } else {
    for (int i = 0; i < N; ++i) x[i] = x[i] * per_e;
  }
  if (!kBare && call.transform == Transform::kTanh) {
    for (int i = 0; i < N; ++i) x[i] = x[i] * transformed.tanh_slope[i];
  }
}

// Finds the first greatest z among the classes that it is shown, in rising order. It compares
// logits, which tanh has not yet rounded together.
template <class Real, class Index>
class LeaderSearch {
 public:
  FLASHLOSS_INLINE LeaderSearch(const CrossEntropyCall& call, Index first) : index_(first) {
    const Real slope = call.slope.as<Real>();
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
