#pragma once

#include "autograd/loss.h"
#include "generated/Operators.h"

namespace flashloss::autograd {

// A head's outputs in aten operators, from the problem of its logits. `logits_of` gives those of
// another head.
using LogitsOf = c10::function_ref<at::Tensor(const at::Tensor& hidden, const at::Tensor& weight,
                                              const at::Tensor& bias)>;
using HeadFormula = Tensors (*)(const Head& head, const CrossEntropyProblem& rows,
                                LogitsOf logits_of);

Tensors cross_entropy_of_head(const Head& head, const CrossEntropyProblem& rows, LogitsOf);

// The outputs of the loss that head::loss_of() finds. Only a sharded head has no formula.
Tensors run_head(Head head, HeadFormula formula);

// The log-probabilities of several picks a sample, in aten operators.
at::Tensor picks_formula(const CrossEntropyProblem& problem, const at::Tensor& index);

}  // namespace flashloss::autograd
