// The parameters of one call of cross entropy's kernels: forward, backward, or both at once.
#pragma once

#include "core/rows/row_call.h"
#include "core/rows/scaling.h"

namespace flashloss::core {

// Its summaries are RowSummary. With neither targets nor probabilities, rows are only summarised.
struct CrossEntropyCall : Scaling, RowCall {
  Rows logits;
  Rows probabilities;                  // of the logits' type or their RealOf type
  const void* class_weight = nullptr;  // of that RealOf type

  ScalingOptions scaling_options;
  Constant smoothing;
  Constant smoothing_share;  // each class's
  Constant z_loss;
  bool tracks_stats = false;  // entropy and argmax

  const double* known_lse = nullptr;

  Values logprob, lse, entropy;
  int64_t* argmax = nullptr;

  Values grad_logprob, grad_lse, grad_entropy;
  Rows target_gradient;
  double* scaling_gradients = nullptr;  // of the learned scale and temperature

  // With learned values, only the device can call it.
  FLASHLOSS_INLINE void load_scaling() { static_cast<Scaling&>(*this) = scaling_options.scaling(); }

  // Whether the loss has a term for every class, not for the target alone.
  FLASHLOSS_INLINE bool has_soft_targets() const { return probabilities || smoothing.wide != 0; }

  // Whether the softmax is of the logits as they are, and is wanted for the loss alone.
  FLASHLOSS_INLINE bool scores_are_logits() const {
    return transform == Transform::kIdentity && !tracks_stats;
  }

  // Whether no option costs anything for each class.
  FLASHLOSS_INLINE bool is_basic() const { return scores_are_logits() && !has_soft_targets(); }

  // Whether the loss needs more of a row than its target's logit.
  FLASHLOSS_INLINE bool reads_rows() const {
    return known_parts == 0 && (!known_lse || has_soft_targets() || tracks_stats);
  }

  FLASHLOSS_INLINE bool has_outputs() const { return loss || lse || summaries; }
};

}  // namespace flashloss::core
