#pragma once

#include "head/head.h"

namespace flashloss::ops {

// A power of two that brings the logits' gradient into its dtype's range, and to the top of
// float16's narrow one. A loss scaler's factor arrives too late to do that. `upstream` is for the
// unreduced outputs.
at::Tensor gradient_scale(const Head& head, const RowUpstream& upstream);

}  // namespace flashloss::ops
