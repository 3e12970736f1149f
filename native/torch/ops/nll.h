// Negative log likelihood, on any device.
#pragma once

#include "ops/checks.h"

namespace flashloss::ops {

inline int64_t nll_class_dim(const at::Tensor& input) { return input.dim() > 1; }

// Returns the samples' shape.
Shape check_nll(const NllProblem& problem);

// The loss and the kept targets' weight, both as `dtype`.
std::tuple<at::Tensor, at::Tensor> nll_forward(const NllProblem& problem, at::ScalarType dtype);

}  // namespace flashloss::ops
