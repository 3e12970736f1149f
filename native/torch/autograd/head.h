#pragma once

#include "autograd/loss.h"
#include "generated/Operators.h"

namespace flashloss::autograd {

// The log-probabilities of head.index, if there is one; else the loss, and any statistics.
Tensors run_head(Head head);

// The log-probabilities of several picks a sample, in aten operators.
at::Tensor picks_formula(const CrossEntropyProblem& problem, const at::Tensor& index);

}  // namespace flashloss::autograd
