// From a head's sums to its gradients, once the upstream gradients are known.
#pragma once

#include "head/step.h"

namespace flashloss::ops {

// `upstream` is one value, or a column with each token's where only the input's gradient is needed.
// If undefined, it is in the sums already.
std::array<at::Tensor, 4> finish_sums(const Head& head, const HeadSums& sums,
                                      const HeadNeeds& needed, const at::Tensor& upstream,
                                      bool may_overwrite);

// The input's gradient after EarlyHeadWork::kSumOverSoftmax: its sum times each token's
// coefficient, plus the weight's rows at the picks.
at::Tensor finish_sum_over_softmax(const Head& head, const HeadSums& sums, const PickResult& picks);

}  // namespace flashloss::ops
