// The losses in aten operators, for torch.func, forward-mode and higher derivatives, and the
// gradients of weights. They check their arguments, and compute and return the input's real_type.
#pragma once

#include "generated/Operators.h"

namespace flashloss::autograd {

// The loss and, with `stats`, logprob, lse, entropy and argmax.
std::vector<at::Tensor> cross_entropy_formula(const CrossEntropyProblem& problem, bool stats);
std::vector<at::Tensor> linear_formula(const LinearProblem& problem, bool stats);
at::Tensor nll_formula(const NllProblem& problem);
at::Tensor pointwise_formula(const PointwiseProblem& problem);

}  // namespace flashloss::autograd
