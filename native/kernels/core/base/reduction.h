// How per-sample losses become the result.
#pragma once

#include "core/base/dtype.h"

namespace flashloss::core {

// In the order of at::Reduction.
enum class Reduction : int8_t { kNone, kMean, kSum };

// Sums over samples are kept in float64, whatever the tensors' type.
struct Totals {
  double loss = 0;
  double weight = 0;

  FLASHLOSS_INLINE Totals operator+(const Totals& other) const {
    return {loss + other.loss, weight + other.weight};
  }
};

// What a summed loss is divided by: a value in memory, the kept targets' weight, or a number.
struct Divisor {
  Values stored;
  bool is_kept_weight = false;
  double number = 1;

  FLASHLOSS_INLINE double value(double kept_weight = 0) const {
    return stored ? stored.load<double>(0) : is_kept_weight ? kept_weight : number;
  }
};

}  // namespace flashloss::core
