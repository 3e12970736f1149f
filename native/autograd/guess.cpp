#include "autograd/guess.h"

#include <ATen/ATen.h>

#include "ops/settings.h"

namespace flashloss::autograd {
namespace {

using Role = core::Guess::Role;

// Forwards of each kind since its last backward. Not for each thread, since backwards run on
// autograd's own.
std::atomic<unsigned> places[core::kHistorySlots];

core::GuessedUpstream* guessed_in(const at::Tensor& tensor) {
  return static_cast<core::GuessedUpstream*>(tensor.mutable_data_ptr());
}

}  // namespace

int next_history_slot(size_t kind) {
  const size_t first = kind % core::kHistorySlots;
  return int((first + places[first]++) % core::kHistorySlots);
}

void note_backward_of(size_t kind) { places[kind % core::kHistorySlots] = 0; }

GradientGuess GradientGuess::make(const Step& step, const at::Tensor& input, size_t kind) {
  if (!step.eager || !step.may_work_early || !settings::one_pass_gradient ||
      int64_t(input.nbytes()) < settings::one_pass_min_bytes) {
    return {};
  }
  const at::Tensor guessed = at::empty({sizeof(core::GuessedUpstream) / sizeof(double)},
                                       input.options().dtype(at::kDouble));
  return {{Role::kMake, next_history_slot(kind), guessed_in(guessed)}, {}, guessed};
}

EarlyWork GradientGuess::as_early_work() const {
  return for_kernel ? EarlyWork{{gradient, guessed}, for_kernel.history_slot} : EarlyWork();
}

GradientGuess GradientGuess::take(const Step& step, const EarlyWork& early, size_t kind) {
  note_backward_of(kind);
  if (early.tensors.empty() || !step.claim_early_work()) return {};
  const at::Tensor& guessed = early.tensors[1];
  return {{Role::kCheck, early.history_slot, guessed_in(guessed)}, early.tensors[0], guessed};
}

}  // namespace flashloss::autograd
