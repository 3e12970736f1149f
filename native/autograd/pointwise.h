#pragma once

#include "generated/Operators.h"

namespace flashloss::autograd {

// The override names stock's dtype for the loss.
at::Tensor pointwise_loss(const PointwiseProblem& problem,
                          std::optional<at::ScalarType> dtype = {});

}  // namespace flashloss::autograd
