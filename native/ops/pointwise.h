// The pointwise losses, on any device.
#pragma once

#include "ops/checks.h"

namespace flashloss::ops {

// Returns the loss's place in codegen.yaml.
int check_pointwise(const PointwiseProblem& problem);

at::Tensor pointwise_forward(const PointwiseProblem& problem, at::ScalarType dtype);

// The gradients of the input and the target. One that is not needed is undefined.
std::tuple<at::Tensor, at::Tensor> pointwise_backward(const at::Tensor& grad_output,
                                                      std::array<bool, 2> needed,
                                                      const PointwiseProblem& problem);

}  // namespace flashloss::ops
