// A linear layer and its cross entropy, one chunk of logits at a time.
#pragma once

#include "ops/cross_entropy.h"

namespace flashloss::ops {

// The weight and the bias may have any floating type; they are cast to the input's.
CrossEntropyShape check_linear(const LinearProblem& problem);

// The gradients of input, weight and bias are `sums` times `factor`. They are kept so, unrounded,
// until the upstream gradient is known. A sum that is not needed is undefined.
struct LinearResult {
  CrossEntropyResult outputs;
  std::array<at::Tensor, 3> sums;
  at::Tensor factor;
};

// Of the request, only loss, stats and upstream count.
LinearResult run_linear(const LinearProblem& problem, const CrossEntropyRequest& request,
                        std::array<bool, 3> needed);

// A sum times its factor as `dtype`, which is the sum's own type or has it as its real type.
at::Tensor finish_gradient(const at::Tensor& sum, const at::Tensor& factor, at::ScalarType dtype,
                           bool may_overwrite);

}  // namespace flashloss::ops
