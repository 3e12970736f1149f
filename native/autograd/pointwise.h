#pragma once

#include "generated/Operators.h"

namespace flashloss::autograd {

// The override gives the dtype of stock's loss. The backward then needs no more than stock's does.
at::Tensor pointwise_loss(const PointwiseProblem& problem,
                          std::optional<at::ScalarType> stock_dtype = {});

}  // namespace flashloss::autograd
