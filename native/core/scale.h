// to = from * factor, rounded once. Both are contiguous and aligned, and they may be the same.
#pragma once

#include "core/dtype.h"

namespace flashloss::core {

struct ScaleCall {
  int64_t count = 0;
  int64_t row_length = 0;  // if each row has a factor of its own; then a whole number of packs
  Values from, to, factor;
};

}  // namespace flashloss::core
