// One class's share of a divergence between the teacher's probability p and the student's q.
//
// The textbook term, p * log(p / q), has either sign, and the terms cancel as q nears p. Adding
// q - p to each changes no sum, and leaves a term that is never negative and is of second order in
// the difference. Near zero it comes from a series, so it keeps its relative accuracy.
#pragma once

#include "core/base/math.h"

namespace flashloss::core {

// How far from zero the series are used, and the terms that they need there.
template <class Math>
struct Series {
  static constexpr bool kQuick = std::is_same_v<Math, QuickMath>;
  static constexpr bool kWide = std::is_same_v<typename Math::Real, double>;
  static constexpr double kReach = kQuick ? 0.125 : 0.25;
  static constexpr int kExpTerms = kQuick ? 4 : kWide ? 12 : 6;
  static constexpr int kLogTerms = kQuick ? 4 : kWide ? 23 : 9;
  static constexpr int kMixtureTerms = kQuick ? 5 : 8;  // for twice that reach, in float32
};

// The teacher's share, beta, in a mixture m = beta * p + rest * q, and two power series in
// d = log q - log p that depend on it.
struct Mixture {
  static constexpr int kTerms = Series<ScalarMath<float>>::kMixtureTerms;

  Constant beta, rest;
  float log_series[kTerms] = {};   // log(q / m) / d
  float loss_series[kTerms] = {};  // a class's loss / (m * d^2)

  Mixture() = default;

  // With u = log(q / m), the loss is m * (u - d * u'), and u' solves u'' = u' * u' - u'.
  explicit Mixture(double beta) : beta(beta), rest(1 - beta) {
    double slope[kTerms + 1] = {beta};  // the series of u'
    for (int k = 0; k < kTerms; ++k) {
      double square = 0;
      for (int j = 0; j <= k; ++j) square += slope[j] * slope[k - j];
      slope[k + 1] = (square - slope[k]) / (k + 1);
      log_series[k] = float(slope[k] / (k + 1));
      loss_series[k] = float(-slope[k + 1] * (k + 1) / (k + 2));
    }
  }

  // Otherwise m stays near p or q, however far apart those are.
  bool is_balanced() const { return std::fmin(beta.wide, rest.wide) >= 1.0 / 16; }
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

  // beta * KL(p || m) + rest * KL(q || m).
  static FLASHLOSS_INLINE ClassTerm<V> mixed(V p, V q, V d, const Mixture& mixture) {
    const V beta = V(mixture.beta.as<typename M::Real>());
    const V rest = V(mixture.rest.as<typename M::Real>());
    const V difference = forward(p, q, d).slope;
    const V inverse = M::reciprocal(M::fma(beta, p, M::fma(rest, q, smallest())));
    const ClassTerm<V> of_p = from_mixture(p, -rest * difference, inverse);
    const ClassTerm<V> of_q = from_mixture(q, beta * difference, inverse);
    return {M::fma(beta, of_p.loss, rest * of_q.loss), rest * of_q.slope};
  }

  // The same for a balanced mixture in float32, in half the instructions.
  static FLASHLOSS_INLINE ClassTerm<V> balanced(V p, V q, V d, const Mixture& mixture) {
    const V of_p = V(mixture.beta.narrow) * p, of_q = V(mixture.rest.narrow) * q, m = of_p + of_q;
    const V inverse = M::reciprocal(m + smallest());
    const auto is_near = M::abs(d) < M::of(2 * Series::kReach);
    const V slope = of_q * M::select(is_near, d * power_series(mixture.log_series, d),
                                     log_of_ratio(q, inverse));
    return {M::select(is_near, m * (d * d) * power_series(mixture.loss_series, d),
                      M::fma(of_p, log_of_ratio(p, inverse), slope)),
            slope};
  }

 private:
  static FLASHLOSS_INLINE V power_series(const float (&coefficients)[Mixture::kTerms], V d) {
    V sum = V(coefficients[Series::kMixtureTerms - 1]);
    for (int k = Series::kMixtureTerms - 2; k >= 0; --k) sum = M::fma(sum, d, V(coefficients[k]));
    return sum;
  }

  // log(a / m), from 1 / m.
  static FLASHLOSS_INLINE V log_of_ratio(V a, V inverse) {
    return M::of(1 / kLog2E) * M::log2(M::fma(a, inverse, smallest()));
  }

  // Keeps a reciprocal or a logarithm finite where the probabilities are 0.
  static FLASHLOSS_INLINE V smallest() {
    return M::of(std::numeric_limits<typename M::Real>::min());
  }

  // The term of KL(a || m), from a - m and 1 / m. Its slope is a * log(a / m).
  static FLASHLOSS_INLINE ClassTerm<V> from_mixture(V a, V excess, V inverse) {
    const V x = excess * inverse, curved = excess * x * log_remainder<0>(x);
    const V far = a * log_of_ratio(a, inverse);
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
