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
};

// Raises unless `index` has the samples' shape, with or without a last dimension of picks.
void check_index(const at::Tensor& index, const Shape& samples, const at::Tensor& input);

// The target that stands for a sample's picks: the greatest, so that its check covers them all. It
// is kNoPick, the index to ignore, if there is none.
inline constexpr int64_t kNoPick = -1;
at::Tensor target_for_picks(const at::Tensor& index);

// The logits of the picks, from rows whose classes come last.
at::Tensor gather_picks(const at::Tensor& rows, const at::Tensor& index);

// What the picks' upstream gradients amount to for the rest of each row.
RowUpstream upstream_of_picks(const Picks& picks);

// Logits without memory, for a call that knows its rows' summaries. `dtype` must be that of the
// logits that were summarised, since it chooses the arithmetic.
at::Tensor absent_logits(int64_t samples, int64_t classes, const at::TensorOptions& options);

// In these, shard.summaries has one summary for each row of problem.input.
at::Tensor pick_logprobs(const CrossEntropyProblem& problem, const Shard& shard,
                         const Picks& picks);

struct PickRequest {
  RowUpstream upstream;
  at::Tensor gradient;  // receives the picks' entries; if undefined, they are returned
  bool zeroes_picks = false;
  at::Tensor row_factors;  // if `gradient` holds exponentials
};

struct PickResult {
  at::Tensor entries, coefficients;
};

// For a `request.gradient` that holds exponentials with these shifts. Fills request.row_factors,
// and returns a column by which the rows have to be multiplied before they get their entries.
at::Tensor choose_row_factors(const CrossEntropyProblem& problem, const Shard& shard,
                              const Picks& picks, const PickRequest& request,
                              const at::Tensor& shifts);

PickResult pick_gradients(const CrossEntropyProblem& problem, const Shard& shard,
                          const Picks& picks, const PickRequest& request);

}  // namespace flashloss::ops
