#pragma once

#include "ops/head/head.h"

namespace flashloss::ops {

// A power of two that brings the logits' gradient to the top of float16's narrow range. A loss
// scaler's factor arrives too late to do that. `upstream` is for the unreduced outputs.
at::Tensor half_gradient_scale(const Head& head, const RowUpstream& upstream);

}  // namespace flashloss::ops
