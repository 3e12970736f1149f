#pragma once

#include "generated/Operators.h"

namespace flashloss::autograd {

// For the override, whose loss has stock's dtype.
at::Tensor cross_entropy_as(const CrossEntropyProblem& problem, at::ScalarType dtype);

// The upstream gradients of a loss and, if it has them, its statistics.
inline CrossEntropyUpstream upstream_of(const std::vector<at::Tensor>& gradients) {
  if (gradients.size() == 1) return {gradients[0]};
  return {gradients[0], gradients[1], gradients[2], gradients[3]};
}

template <class Result>
std::vector<at::Tensor> outputs_of(const Result& result, bool stats) {
  if (!stats) return {result.loss};
  return {result.loss, result.logprob, result.lse, result.entropy, result.argmax};
}

using StatsTuple = std::tuple<at::Tensor, at::Tensor, at::Tensor, at::Tensor, at::Tensor>;

inline StatsTuple as_tuple(const std::vector<at::Tensor>& outputs) {
  return {outputs[0], outputs[1], outputs[2], outputs[3], outputs[4]};
}

}  // namespace flashloss::autograd
