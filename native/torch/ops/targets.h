// Index targets: their check on the host, and the divisor that they give a mean.
#pragma once

#include "ops/binding.h"

namespace flashloss::ops {

// Raises IndexError for a target out of range, and returns how many are kept. It waits for a GPU.
int64_t count_kept_targets(const at::Tensor& target, int64_t ignore_index, int64_t classes);

// Does that check on the CPU, and on a GPU if the user has asked for it.
void check_target_range(const at::Tensor& target, int64_t ignore_index, int64_t classes);

core::IndexTargets bind_targets(Binding& binding, const at::Tensor& target, int64_t ignore_index,
                                int64_t classes);

// The kept targets' weight, as a 0-dim float64 tensor.
at::Tensor weigh_kept_targets(const at::Tensor& target, const at::Tensor& weight,
                              int64_t ignore_index, int64_t classes);

}  // namespace flashloss::ops
