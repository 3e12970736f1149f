// What a loss over rows of classes has to supply: one struct, which both devices' engines run.
//
// An engine walks over a row up to three times, N classes at a time:
//   1. it finds the normaliser of each softmax, from the operation's scores();
//   2. it adds up the operation's add_terms(), which may use those normalisers;
//   3. it stores the operation's write(), which may use the normalisers and the sums.
// M is the Math of a scalar on CUDA, and of a vector on the CPU.
#pragma once

#include <algorithm>

#include "core/base/math.h"
#include "core/rows/row_call.h"

namespace flashloss::core {

// A row's classes, as the inputs hold them.
template <class V, int kInputs, int N>
struct Classes {
  V input[kInputs][N];
  V is_target[N];  // 1 or 0
};

template <class V, int kCount>
struct Sums {
  V values[kCount > 0 ? kCount : 1];

  FLASHLOSS_INLINE V& operator[](int index) { return values[index]; }
  FLASHLOSS_INLINE const V& operator[](int index) const { return values[index]; }

  FLASHLOSS_INLINE Sums operator+(Sums other) const {
    for (int i = 0; i < kCount; ++i) other[i] = values[i] + other[i];
    return other;
  }
};

// The sum of exp2(rate * (score - max)) over some classes. The maxima, whose term is 1, are counted
// apart: in 1 + tiny, a confident row would lose its small terms.
template <class Real>
struct Normalizer {
  // Finite, so that a part holding only -inf has gaps of -inf, not NaN.
  Real max = std::numeric_limits<Real>::lowest();
  Real maxima = 0, below_max = 0;

  FLASHLOSS_INLINE Real total() const { return maxima + below_max; }
  FLASHLOSS_INLINE Real excess() const { return (maxima - 1) + below_max; }
  FLASHLOSS_INLINE Real log_total() const { return std::log1p(excess()); }

  FLASHLOSS_INLINE void raise_max(Real new_max, Real rate) {
    if (!(new_max > max)) return;
    below_max = total() * ScalarMath<Real>::exp2((max - new_max) * rate);
    maxima = 0;
    max = new_max;
  }

  FLASHLOSS_INLINE void merge(Normalizer other, Real rate) {
    other.raise_max(max, rate);
    raise_max(other.max, rate);
    maxima += other.maxima;
    below_max += other.below_max;
  }
};

// Adds one class, whose score is `gap` from the maximum, to a Normalizer's two sums.
template <class M, class V>
FLASHLOSS_INLINE void add_exponential(V gap, V rate, V& maxima, V& below_max) {
  const V exponential = M::exp2(gap * rate);
  const auto is_maximum = gap == M::of(0);
  maxima = M::select(is_maximum, maxima + M::of(1), maxima);
  below_max = M::select(is_maximum, below_max, below_max + exponential);
}

// If so, the arithmetic is float64; otherwise it is float32.
template <int kInputs>
bool has_float64(const Rows (&inputs)[kInputs]) {
  return std::ranges::any_of(inputs, [](const Rows& rows) { return rows.dtype == Dtype::kDouble; });
}

// All that an operation needs from a row.
template <class Real, int kSoftmaxes, int kSums>
struct OperationSummary {
  Normalizer<Real> softmax[kSoftmaxes > 0 ? kSoftmaxes : 1];
  Sums<Real, kSums> sums = {};
};

// The defaults of an operation, which is a template <class Math, bool kBasic>. kBasic promises
// call.is_basic(). Beyond these, it has:
//   Call      a RowCall with `Rows inputs[kInputs]` and is_basic()
//   Summary   an OperationSummary with room for its softmaxes and sums
//   a constructor from (call, row, target, summary), for one row
//   rate(call, k) and scores(call, classes, score), if it has softmaxes
//   add_terms(classes, sums), if it has sums
//   write(classes, result)
struct RowOperation {
  static constexpr int kInputs = 1, kSoftmaxes = 0, kSums = 0;

  // Whether store_outputs() does anything, and whether the call has load_scaling().
  static constexpr bool kHasOutputs = false, kMayLearn = false;

  static constexpr bool kTakesFloat64 = false;

  // Writes the sample's own outputs, and returns its share of a reduced loss.
  FLASHLOSS_INLINE Totals store_outputs() const { return {}; }

  // Called before write(), with RowCall::shared_upstream().
  FLASHLOSS_INLINE void take_upstream(double) {}

  // An operation whose write() seldom depends on its sums can make the second and third walks one.
  // If can_write_early(call), that walk calls add_terms_and_write(classes, sums, result), and the
  // row is written again unless early_write_stands(sums).
  static constexpr bool kMayWriteEarly = false;
};

}  // namespace flashloss::core
