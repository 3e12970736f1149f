#pragma once

#include "cuda/base/launch.h"

namespace flashloss::cuda {

// torch's current stream and its allocator, as the kernels take them.
Runtime current_runtime();

}  // namespace flashloss::cuda
