// The pointwise losses, on any device.
#pragma once

#include <torch/headeronly/version.h>

#include "core/base/guess.h"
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

// That release changed two of stock's formulas, and with them its gradients' strides.
inline constexpr bool kIsBeforeTorch216 = TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR < 16;

// The memory order of a result. Where the tensor that it follows is broadcast, the next one
// decides.
enum class Layout {
  kDirect,  // a direct call's: the input's, but a loss is contiguous if the target is
  kContiguous,
  kInput,          // then the target
  kTarget,         // after any pos_weight, for a gradient; then the input
  kUpstream,       // then as the unreduced loss
  kUpstreamAlone,  // and contiguous where that is broadcast
};

struct PointwiseFormat {
  at::ScalarType dtype = at::kFloat;  // of the loss
  Layout loss = Layout::kDirect, gradient = Layout::kDirect;
};

// Room for a gradient. A reduced loss needs no `upstream` for that.
at::Tensor new_pointwise_gradient(const PointwiseProblem& problem, PointwiseFormat format,
                                  at::ScalarType dtype, const at::Tensor& upstream = {});

at::Tensor pointwise_forward(const PointwiseProblem& problem, PointwiseFormat format,
                             const GuessedGradient& guessed = {});

// The gradients of the input and the target. One that is not needed is undefined.
std::tuple<at::Tensor, at::Tensor> pointwise_backward(const at::Tensor& grad_output,
                                                      std::array<bool, 2> needed,
                                                      const PointwiseProblem& problem,
                                                      PointwiseFormat format,
                                                      const GuessedGradient& guessed = {});

}  // namespace flashloss::ops
