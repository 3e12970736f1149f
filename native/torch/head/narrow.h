// The back end for narrow heads, whose logits never leave the registers. It has no matrix to cut
// into parts, so it is its own schedule. kernels/cuda/narrow/README.md explains it.
#pragma once

#include "head/plan.h"

namespace flashloss::head {

// They only name the plan's choice. The last two functions below do their work.
inline constexpr Backend kNarrowKernels{"narrow", true};
inline constexpr Schedule kAllAtOnce{"whole"};

// Early work that is already chosen decides, since a tracer may not have seen the device or the
// sizes. The tokens have no say, so that each has the same bits in any batch.
bool takes_narrow_kernels(const Head& head, Work work);

// Fills in the memory's summaries and any sum, or for meta tensors only makes room.
void run_narrow_forward(const Plan& plan, Memory& memory, Work work);

// By Gradient, after Work::kNarrowSum.
Tensors run_narrow_backward(const Plan& plan, const Memory& memory, const Upstream& upstream);

}  // namespace flashloss::head
