#pragma once

#include "ops/pointwise.h"

namespace flashloss::autograd {

// The override gives the format of stock's results. The backward then needs no more than stock's
// does.
at::Tensor pointwise_loss(const PointwiseProblem& problem,
                          std::optional<ops::PointwiseFormat> stock_format = {});

}  // namespace flashloss::autograd
