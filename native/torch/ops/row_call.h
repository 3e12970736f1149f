// The part of a kernel call that all losses over rows fill in alike.
#pragma once

#include "core/rows/plan.h"
#include "core/rows/row_call.h"
#include "core/rows/scaling.h"
#include "ops/binding.h"

namespace flashloss::ops {

core::ScalingOptions bind_scaling(Binding& binding, const LossOptions& options);

// The tensor, or a copy if a SampleGrid cannot describe its layout.
at::Tensor readable_rows(Binding& binding, const at::Tensor& tensor);

// Room for a gradient, in the tensor's layout where the kernels can write that.
at::Tensor new_rows_like(const at::Tensor& tensor, at::ScalarType dtype);

// The sample weights, the reduction and its divisor, for a call whose samples and targets are
// bound.
void bind_reduction(Binding& binding, core::RowCall& call, const LossOptions& options,
                    const Shape& samples, at::ScalarType real, const at::Tensor& known_divisor);

// Runs what must precede a gradient: the count of a mean's targets, and the making of a guess.
void plan_gradient(Binding& binding, core::RowCall& call, bool has_gradient,
                   const core::Values& class_weight = {}, const core::Holding& holding = {});

}  // namespace flashloss::ops
