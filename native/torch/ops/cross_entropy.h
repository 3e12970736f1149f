// One call of cross entropy, on any device. Every operator of the family is a request for one.
#pragma once

#include "core/losses/cross_entropy_call.h"
#include "core/rows/plan.h"
#include "ops/checks.h"

namespace flashloss::ops {

struct CrossEntropyShape {
  int64_t class_dim;
  Shape samples;
  core::Reduction reduction;
  bool has_probabilities;
};

int64_t class_dim_of(const CrossEntropyProblem& problem);

CrossEntropyShape check_cross_entropy(const CrossEntropyProblem& problem, const Shard& shard = {},
                                      bool stats = false);

// Raises unless `classes` from `first_class` on lie within the vocabulary.
void check_shard(const c10::SymInt& classes, int64_t first_class, int64_t total_classes);

struct CrossEntropyRequest {
  bool loss = false;
  std::optional<at::ScalarType> loss_dtype;  // by default the input's real_type
  bool stats = false;
  bool lse = false;  // alone, and in float64
  bool summaries = false;
  bool divisor = false;  // of a mean, for its backward

  bool gradient = false;
  bool target_gradient = false;
  bool scaling_gradients = false;  // of the learned scale and temperature, as two float64 values
  at::Tensor gradient_buffer;      // where to write it, which may be the input
  RowUpstream upstream;            // with none of these, the loss's is 1
  core::Guess guess;
  core::Holding holding;

  at::Tensor known_lse;
  at::Tensor known_divisor;
  bool needs_quick_tanh = false;  // see core::ScalingOptions
  bool targets_checked = false;
  int64_t first_row = 0;  // of this chunk, for error messages
};

// What was not requested is undefined.
struct CrossEntropyResult {
  at::Tensor loss, logprob, lse, entropy, argmax, summaries, divisor;
  at::Tensor gradient, target_gradient, scaling_gradients;

  // The loss and, if they were requested, the statistics.
  std::vector<at::Tensor> outputs() const {
    if (!argmax.defined()) return {loss};
    return {loss, logprob, lse, entropy, argmax};
  }
};

CrossEntropyResult run_cross_entropy(const CrossEntropyProblem& problem,
                                     const CrossEntropyRequest& request, const Shard& shard = {});

// Allocates the loss and the statistics that are requested.
CrossEntropyResult new_loss_outputs(const at::Tensor& input, const Shape& samples,
                                    core::Reduction reduction, const CrossEntropyRequest& request);

}  // namespace flashloss::ops
