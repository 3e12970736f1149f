// The host's half of the one-pass gradient, for any loss with one upstream value. core/base/guess.h
// is the kernels' half.
#pragma once

#include "autograd/loss.h"
#include "core/base/guess.h"

namespace flashloss::autograd {

// The slot of the history for a forward that is about to guess. Calls of one `kind`, such as a hash
// of the loss and its class count, are told apart by their place since the last backward of that
// kind: in ce(a) + 0.3 * ce(b), each loss has a history of its own.
int next_history_slot(size_t kind);
void note_backward_of(size_t kind);

// For the forward and the backward of every loss that has a node.
void note_pass();

bool is_worth_guessing(const Step& step, const at::Tensor& input);

struct GradientGuess {
  core::Guess for_kernel{.history_slot = -1};  // false if there is no guess
  at::Tensor gradient;                         // where the kernel writes it, or has written it
  at::Tensor guessed;                          // holds the core::GuessedUpstream
  std::shared_ptr<void> turn;

  // For a forward that could write the gradient of `input`. The caller fills in `gradient`.
  static GradientGuess make(const Step& step, const at::Tensor& input, size_t kind);

  // Likewise where stock would hold no buffer. So that the peak stays stock's, one such gradient
  // waits at a time, and only for a loss whose last backward followed at once.
  static GradientGuess make_in_turn(const Step& step, const at::Tensor& input, size_t kind);

  EarlyWork as_early_work() const;

  // For the backward, which then owns the gradient's memory.
  static GradientGuess take(const Step& step, const EarlyWork& early, size_t kind);
};

// For the backward of a forward that called make_in_turn().
void note_backward_in_turn(const EarlyWork& early);

}  // namespace flashloss::autograd
