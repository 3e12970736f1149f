// The calls of a head that is so narrow that its logits stay in registers. cuda/narrow/README.md
// explains the kernels.
#pragma once

#include "core/losses/cross_entropy_call.h"

namespace flashloss::core {

inline constexpr int kWidestNarrowHead = 256;

// Of 16-bit values. Its rows are `pitch` elements apart, and aligned to 16 bytes.
struct NarrowMatrix {
  const void* data = nullptr;
  int rows = 0;
  int64_t pitch = 0;
};

// Of the cross entropy's call, it uses the targets and the scaling, whose scale is a positive
// number. A backward also uses the weights, the z-loss and the upstream gradients.
struct NarrowCall : CrossEntropyCall {
  Dtype dtype = Dtype::kBFloat16;
  int hidden = 0;  // a multiple of 8
  NarrowMatrix input, weight;
  const float* bias = nullptr;

  // A forward writes `summaries`, and these if they are given. A backward reads `known_summaries`,
  // and these for the input's gradient. Each token has the sum of the weight's rows times their
  // exponentials, without its target.
  float* weighted_rows = nullptr;

  // Contiguous, and absent where they are not needed.
  void* grad_input = nullptr;
  Values grad_weight;  // in `dtype` or float32
  Values grad_bias;
};

}  // namespace flashloss::core
