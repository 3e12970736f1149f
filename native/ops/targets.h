// Index targets: their check on the host, and the divisor that they give a mean.
#pragma once

#include "core/plan.h"
#include "ops/binding.h"

namespace flashloss::ops {

// Raises IndexError for a target out of range, and returns how many are kept. It waits for a GPU.
int64_t count_kept_targets(const at::Tensor& target, int64_t ignore_index, int64_t classes);

// Does that check on the CPU, and on a GPU if the user has asked for it.
void check_target_range(const at::Tensor& target, int64_t ignore_index, int64_t classes);

core::IndexTargets bind_targets(Binding& binding, const at::Tensor& target, int64_t ignore_index,
                                int64_t classes);

// A core::Plan lives in a float64 tensor, whose first element is the divisor.
at::Tensor new_plan(const at::Tensor& input);
core::Plan* plan_in(const at::Tensor& plan);
core::Divisor divisor_in(const at::Tensor& plan);

// A plan whose divisor is the kept targets' weight.
at::Tensor weigh_kept_targets(const at::Tensor& target, const at::Tensor& weight,
                              int64_t ignore_index, int64_t classes);

}  // namespace flashloss::ops
