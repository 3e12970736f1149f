#pragma once

#include "generated/Operators.h"

namespace flashloss::autograd {

// What the override tells of the autograd node that ours stands in for.
struct StockNode {
  at::ScalarType dtype;  // of its loss
  bool saves_arguments;  // as ours does, and not results on the way
};

at::Tensor pointwise_loss(const PointwiseProblem& problem, std::optional<StockNode> stock = {});

}  // namespace flashloss::autograd
