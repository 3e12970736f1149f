// One class's share of a divergence between the teacher's probability p and the student's q.
//
// The textbook term, p * log(p / q), has either sign, and the terms cancel as q nears p. Adding
// q - p to each changes no sum, and leaves a term that is never negative and is of second order in
// the difference. Near zero it comes from a series, so it keeps its relative accuracy.
#pragma once

#include "core/math.h"

namespace flashloss::core {

// How far from zero the series are used, and the terms that they need there.
template <class Math>
struct Series {
  static constexpr bool kQuick = std::is_same_v<Math, QuickMath>;
  static constexpr bool kWide = std::is_same_v<typename Math::Real, double>;
  static constexpr double kReach = kQuick ? 0.125 : 0.25;
  static constexpr int kExpTerms = kQuick ? 4 : kWide ? 12 : 6;
  static constexpr int kLogTerms = kQuick ? 4 : kWide ? 23 : 9;
};

template <class V>
struct ClassTerm {
  V loss;
  V slope;  // the loss's derivative for log q, give or take a multiple of q
};

// In these, d is log q - log p. It may be infinite or NaN where p or q is 0.
template <class M, class Series>
class Divergence {
  using V = typename M::Value;

 public:
  // KL(p || q). Its slope is q - p.
  static FLASHLOSS_INLINE ClassTerm<V> forward(V p, V q, V d) {
    const V linear = p * d, curved = linear * d * exp_remainder<0>(d), difference = q - p;
    const auto is_near = M::abs(d) < M::of(Series::kReach);
    const V far = M::select(p == M::of(0), difference, difference - linear);
    return {M::select(is_near, curved, far), M::select(is_near, linear + curved, difference)};
  }

  // KL(q || p).
  static FLASHLOSS_INLINE ClassTerm<V> reverse(V p, V q, V d) {
    return {forward(q, p, -d).loss, M::select(q == M::of(0), M::of(0), q * d)};
  }

  // beta * KL(p || m) + rest * KL(q || m), with m = beta * p + rest * q and rest = 1 - beta.
  static FLASHLOSS_INLINE ClassTerm<V> mixed(V p, V q, V d, V beta, V rest) {
    const V difference = forward(p, q, d).slope;
    const V inverse = M::reciprocal(M::fma(beta, p, M::fma(rest, q, smallest())));
    const ClassTerm<V> of_p = from_mixture(p, -rest * difference, inverse);
    const ClassTerm<V> of_q = from_mixture(q, beta * difference, inverse);
    return {M::fma(beta, of_p.loss, rest * of_q.loss), rest * of_q.slope};
  }

 private:
  // Keeps a reciprocal or a logarithm finite where the probabilities are 0.
  static FLASHLOSS_INLINE V smallest() {
    return M::of(std::numeric_limits<typename M::Real>::min());
  }

  // The term of KL(a || m), from a - m and 1 / m. Its slope is a * log(a / m).
  static FLASHLOSS_INLINE ClassTerm<V> from_mixture(V a, V excess, V inverse) {
    const V x = excess * inverse, curved = excess * x * log_remainder<0>(x);
    const V far = a * M::of(1 / kLog2E) * M::log2(M::fma(a, inverse, smallest()));
    const auto is_near = M::abs(x) < M::of(Series::kReach);
    return {M::select(is_near, curved, far - excess), M::select(is_near, excess + curved, far)};
  }

  // (exp(d) - 1 - d) / d^2, from its term kFirst on.
  template <int kFirst, int64_t kFactorial = 2>
  static FLASHLOSS_INLINE V exp_remainder(V d) {
    if constexpr (kFirst + 1 == Series::kExpTerms) {
      return M::of(1.0 / kFactorial);
    } else {
      return M::fma(exp_remainder<kFirst + 1, kFactorial*(kFirst + 3)>(d), d,
                    M::of(1.0 / kFactorial));
    }
  }

  // ((1 + x) * log(1 + x) - x) / x^2, likewise.
  template <int kFirst>
  static FLASHLOSS_INLINE V log_remainder(V x) {
    constexpr double kCoefficient = (kFirst % 2 ? -1.0 : 1.0) / ((kFirst + 1) * (kFirst + 2));
    if constexpr (kFirst + 1 == Series::kLogTerms) {
      return M::of(kCoefficient);
    } else {
      return M::fma(log_remainder<kFirst + 1>(x), x, M::of(kCoefficient));
    }
  }
};

}  // namespace flashloss::core
