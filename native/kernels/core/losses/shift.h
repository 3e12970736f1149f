// The head holds a row as 2^(exponent - shift), where a class's exponent is its z * log2(e).
#pragma once

#include <cmath>

#include "core/base/portability.h"

namespace flashloss::core {

// The rest of float32's range is for the two GEMMs that follow.
inline constexpr int kHighestExponent = 60;

// The shift for classes up to `exponent`: the one that is `wished`, unless they would overflow.
FLASHLOSS_INLINE double shift_for(double exponent, double wished) {
  return exponent - wished > kHighestExponent ? std::floor(exponent) : wished;
}

}  // namespace flashloss::core
