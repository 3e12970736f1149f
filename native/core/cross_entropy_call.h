// The parameters of one call of cross entropy's kernels: forward, backward, or both at once.
#pragma once

#include "core/guess.h"
#include "core/reduction.h"
#include "core/samples.h"
#include "core/scaling.h"

namespace flashloss::core {

// Arrays that are `void*` hold the logits' RealOf type. An absent array is null.
struct CrossEntropyCall : Scaling {
  SampleGrid samples;
  int64_t classes = 0;      // in this tensor; targets.classes counts those of all shards
  int64_t first_class = 0;  // of this shard
  Rows logits;
  IndexTargets targets;  // with neither these nor probabilities, rows are only summarised
  Rows probabilities;    // of the logits' type or their RealOf type
  const void* class_weight = nullptr;
  const void* sample_weight = nullptr;

  ScalingOptions scaling_options;
  Constant smoothing;
  Constant smoothing_share;  // each class's
  Constant z_loss;
  Reduction reduction = Reduction::kNone;
  Divisor divisor;
  bool tracks_stats = false;  // entropy and argmax

  // What is known of the rows already.
  const double* known_lse = nullptr;
  const void* known_summaries = nullptr;  // RowSummary[known_parts][samples]
  int known_parts = 0;

  Values loss, logprob, lse, entropy;
  int64_t* argmax = nullptr;
  void* summaries = nullptr;       // RowSummary[samples]
  double* kept_divisor = nullptr;  // where a mean leaves its divisor for the backward

  Values grad_loss;  // absent, it is default_grad_loss
  double default_grad_loss = 0;
  Values grad_logprob, grad_lse, grad_entropy;
  Rows gradient;  // may be the logits
  Rows target_gradient;
  double* scaling_gradients = nullptr;  // of the learned scale and temperature
  Guess guess;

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

  FLASHLOSS_INLINE bool reduces_loss() const { return loss && reduction != Reduction::kNone; }

  FLASHLOSS_INLINE bool writes_gradient() const {
    if (!gradient) return false;  // as `&&`, this makes the row kernels spill registers
    return guess.needs_gradient_written(grad_loss);
  }

  // The upstream gradient of every sample's loss, where that is one number.
  FLASHLOSS_INLINE double shared_upstream() const {
    if (reduction == Reduction::kNone && grad_loss) return 1;
    return (grad_loss ? grad_loss.load<double>(0) : default_grad_loss) / divisor.value();
  }

  FLASHLOSS_INLINE void store_reduced_loss(const Totals& totals) const {
    const double denominator = divisor.value(totals.weight);
    loss.store(0, totals.loss / denominator);
    if (kept_divisor) *kept_divisor = denominator;
  }
};

}  // namespace flashloss::core
