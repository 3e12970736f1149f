// What must be known before a forward can write a gradient: the mean's divisor, and the guess of
// the upstream value. A small kernel finds both, so that neither has to reach the host.
#pragma once

#include "core/guess.h"
#include "core/reduction.h"
#include "core/samples.h"

namespace flashloss::core {

struct PlanCall {
  int64_t samples = 0;
  IndexTargets targets;
  Values class_weight;
  double* kept_weight = nullptr;  // where to leave the kept targets' weight, if it is wanted
  Guess guess;
  // If the second is not 0, a guess is always made, and lies between these.
  double smallest_guess = 0, largest_guess = 0;

  FLASHLOSS_INLINE void make_guess(const UpstreamHistory* histories) const {
    guess.make(histories);
    if (largest_guess == 0) return;
    *guess.guessed = {std::fmin(std::fmax(guess.guessed->value, smallest_guess), largest_guess), 1};
  }

  FLASHLOSS_INLINE double weight_of(int64_t sample) const {
    const Label label = targets.at(sample);
    return !label.kept ? 0 : class_weight ? class_weight.load<double>(label.value) : 1;
  }
};

}  // namespace flashloss::core
