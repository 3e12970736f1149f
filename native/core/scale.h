// to = from * factor, rounded once. Both are contiguous and aligned, and they may be the same.
#pragma once

#include "core/dtype.h"

namespace flashloss::core {

struct ScaleCall {
  int64_t count = 0;
  Values from, to, factor;
};

}  // namespace flashloss::core
