// A gradient of cross entropy that is held from the forward to the backward, in the logits' place.
#pragma once

#include "core/base/guess.h"
#include "ops/checks.h"

namespace flashloss::ops {

// Whether the gradient alone gives every derivative, without loss of digits.
bool gradient_suffices(const CrossEntropyProblem& problem);

// Room for it: contiguous, as stock's gradient is, unless that would slow the forward down.
at::Tensor new_held_gradient(const CrossEntropyProblem& problem);

// Room for a core::HeldFor, as integers, which no saved-tensor hook would round.
at::Tensor new_held_for(const at::Tensor& input);

// Returns the loss, and fills `held` and `held_for`. Without a slot of history, the guess is 1.
// `may_be_compressed` says that a saved-tensor hook could convert `held` to a narrower type.
at::Tensor write_held_gradient(const CrossEntropyProblem& problem,
                               std::optional<at::ScalarType> loss_dtype, const at::Tensor& held,
                               const at::Tensor& held_for, int history_slot,
                               bool may_be_compressed);

// The contiguous gradient for `upstream`. The problem's input is the held gradient.
at::Tensor rescale_held_gradient(const at::Tensor& upstream, const at::Tensor& held_for,
                                 const CrossEntropyProblem& problem, bool may_overwrite,
                                 int history_slot);

}  // namespace flashloss::ops
