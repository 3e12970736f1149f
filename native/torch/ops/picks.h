// Operations on the classes that each sample picks, from the rows' summaries. See
// core/losses/picks.h.
#pragma once

#include "ops/cross_entropy.h"

namespace flashloss::ops {

// Up to K classes for each sample. Without an index, the target is the one pick.
struct Picks {
  at::Tensor index;     // (*samples, K), int64 and contiguous
  at::Tensor logits;    // of those classes, in the real type
  at::Tensor upstream;  // of their log-probabilities
  at::Tensor order;     // from order_of_picks(), which several calls may share
};

// Raises unless `index` has the samples' shape, with or without a last dimension of picks.
void check_index(const at::Tensor& index, const Shape& samples, const at::Tensor& input);

// The target that stands for a sample's picks: the greatest, so that its check covers them all. It
// is kNoPick, the index to ignore, if there is none.
inline constexpr int64_t kNoPick = -1;
at::Tensor target_for_picks(const at::Tensor& index);

// The logits of the picks, from rows whose classes come last.
at::Tensor gather_picks(const at::Tensor& rows, const at::Tensor& index);

// Sorted, the picks of one class are summed in a fixed order without a search.
at::Tensor order_of_picks(const at::Tensor& index);

// What the picks' upstream gradients amount to for the rest of each row.
RowUpstream upstream_of_picks(const Picks& picks);

// Each tensor may be undefined. core::PicksCall says more of them.
struct PickRequest {
  RowUpstream upstream;
  at::Tensor gradient;  // receives the picks' entries
  bool zeroes_picks = false;
  // For a `gradient` that holds exponentials.
  at::Tensor shifts, row_factors, row_offsets, hidden, scaled_hidden;
  at::Tensor terms, scaling_shares;            // to be filled
  at::Tensor logprobs, entries, coefficients;  // to be filled, in the real type
  at::Tensor needs_logits;                     // to be filled
  bool restores_leaders = false;               // in a `gradient` that still holds logits
};

// In these, shard.summaries has one summary for each row of problem.input.
void run_picks(const CrossEntropyProblem& problem, const Shard& shard, const Picks& picks,
               const PickRequest& request);
at::Tensor pick_logprobs(const CrossEntropyProblem& problem, const Shard& shard,
                         const Picks& picks);

}  // namespace flashloss::ops
