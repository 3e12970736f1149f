// The guard and the adapter of every overridden pointwise loss. The generator gathers an aten
// operator's arguments for them, and adds what the loss's YAML entry says of stock.
#pragma once

#include "ops/pointwise.h"
#include "override/refusals.h"

namespace flashloss::override {

// Spelt as in codegen.yaml: the targets that stock takes, and the dtype of its loss.
enum class StockTargets { like_input, floating, numbers, numbers_or_bool };
enum class StockDtype { input, target, promoted };

struct AtenPointwiseCall {
  const char* loss;
  StockTargets targets;
  StockDtype dtype;
  ops::Layout layout, gradient_layout;

  Tensor grad_output;  // of a backward operator
  Tensor self, target;
  OptionalTensor weight, pos_weight;
  int64_t reduction;
  double options[2];
};

const char* refuse_pointwise(const AtenPointwiseCall& call);

// The loss, or for a backward operator the input's gradient.
Tensor serve_pointwise(const AtenPointwiseCall& call);

}  // namespace flashloss::override
