// The pointwise losses, on any device.
#pragma once

#include "core/guess.h"
#include "core/pointwise/functor.h"
#include "ops/checks.h"

namespace flashloss::ops {

// What a loss's functor says of its arguments. core::PointwiseLoss explains each.
struct PointwiseRules {
  int functor;  // its place in codegen.yaml
  core::Pairing pairing;
  bool mean_divides_by_weight;
  bool has_batch_mean;
  core::StockSaves stock_saves;
  const char* unmet_need;
};

PointwiseRules pointwise_rules(std::string_view name, double first_option, double second_option);
PointwiseRules pointwise_rules(const PointwiseProblem& problem);

// The input must have been broadcast already.
PointwiseRules check_pointwise(const PointwiseProblem& problem);

// The dtype of input - target.
at::ScalarType promoted_type(const at::Tensor& input, const at::Tensor& target);

at::ScalarType direct_loss_type(const PointwiseProblem& problem);

// The input's gradient for a guessed upstream value, which a forward writes and a backward checks.
struct GuessedGradient {
  core::Guess guess;
  at::Tensor buffer;
  // Makes the forward write it even without a guess, for a positive upstream value that keeps
  // slopes of 1 apart from 0.
  bool keeps_signs = false;
};

// The memory order of an unreduced loss. Stock's follows one argument, and where that is broadcast
// the other. A direct call's is contiguous if either of them is.
enum class LossLayout { kDirect, kInput, kTarget };

struct LossFormat {
  at::ScalarType dtype;
  LossLayout layout = LossLayout::kDirect;
};

at::Tensor pointwise_forward(const PointwiseProblem& problem, LossFormat format,
                             const GuessedGradient& guessed = {});

// The gradients of the input and the target. One that is not needed is undefined.
std::tuple<at::Tensor, at::Tensor> pointwise_backward(const at::Tensor& grad_output,
                                                      std::array<bool, 2> needed,
                                                      const PointwiseProblem& problem,
                                                      const GuessedGradient& guessed = {});

}  // namespace flashloss::ops
