// The parameters of one pass of cross entropy: forward, backward, or both at once.
#pragma once

#include "core/plan.h"

namespace flashloss::core {

// The softmax is taken of z = gain * u, where u = f(slope * x) and the gain is positive.
enum class Transform : int8_t { kIdentity, kLinear, kTanh };

// The part that this pass plays in the one-pass gradient.
enum class Guess : int8_t {
  kNone,
  kMake,   // write the gradient for the plan's guess, if it has one
  kCheck,  // the gradient may be there already: write it only if the guess was wrong
};

// Arrays that are `void*` hold the logits' RealOf type. An absent array is null.
struct CrossEntropyCall {
  SampleGrid samples;
  int64_t classes = 0;      // in this tensor; targets.classes counts those of all shards
  int64_t first_class = 0;  // of this shard
  Rows logits;
  IndexTargets targets;  // with neither these nor probabilities, rows are only summarised
  Rows probabilities;    // of the logits' type or their RealOf type
  const void* class_weight = nullptr;
  const void* sample_weight = nullptr;

  Transform transform = Transform::kIdentity;
  Constant slope = 1;
  Constant gain = 1;
  Constant rate;  // gain * log2(e)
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
  void* summaries = nullptr;  // RowSummary[samples]
  Plan* plan = nullptr;

  Values grad_loss;  // absent, it is default_grad_loss
  double default_grad_loss = 0;
  Values grad_logprob, grad_lse, grad_entropy;
  Rows gradient;  // may be the logits
  Rows target_gradient;
  Guess guess = Guess::kNone;
  int history_slot = kNoHistory;

  // Whether the loss has a term for every class, not for the target alone.
  FLASHLOSS_INLINE bool spreads() const { return probabilities || smoothing.wide != 0; }

  // Whether the softmax is of the logits as they are, and is wanted for the loss alone.
  FLASHLOSS_INLINE bool is_bare() const {
    return transform == Transform::kIdentity && !tracks_stats;
  }

  FLASHLOSS_INLINE bool is_plain() const { return is_bare() && !spreads(); }

  // Whether the loss needs more of a row than its target's logit.
  FLASHLOSS_INLINE bool reads_rows() const {
    return known_parts == 0 && (!known_lse || spreads() || tracks_stats);
  }

  FLASHLOSS_INLINE bool has_outputs() const { return loss || lse || summaries; }

  FLASHLOSS_INLINE bool reduces_loss() const { return loss && reduction != Reduction::kNone; }

  FLASHLOSS_INLINE bool writes_gradient() const {
    if (!gradient) return false;
    if (guess == Guess::kMake) return plan->guessing != 0;
    return guess == Guess::kNone || !plan->guessed(grad_loss.load<double>(0));
  }

  // The upstream gradient of every sample's loss, where that is one number.
  FLASHLOSS_INLINE double shared_upstream() const {
    if (reduction == Reduction::kNone && grad_loss) return 1;
    return (grad_loss ? grad_loss.load<double>(0) : default_grad_loss) / divisor.value();
  }

  // Called by one thread of a pass.
  FLASHLOSS_INLINE void record_upstream(UpstreamHistory* histories) const {
    if (guess == Guess::kCheck) histories[history_slot].record(grad_loss.load<double>(0));
  }

  FLASHLOSS_INLINE void store_reduced_loss(const Totals& totals) const {
    const double denominator = divisor.value(totals.weight);
    loss.store(0, totals.loss / denominator);
    if (plan) plan->divisor = denominator;
  }
};

}  // namespace flashloss::core
