// to = from * factor, rounded once. Both have aligned rows, and they may be the same.
#pragma once

#include "core/base/dtype.h"

namespace flashloss::core {

struct ScaleCall {
  int64_t rows = 0, row_length = 0, pitch = 0;
  Values from, to;
  Values factor;  // one for each row; in float64, it may lie beyond the range of the others
};

}  // namespace flashloss::core
