// What must be known before a forward can write a gradient: the mean's divisor, and the guess of
// the upstream value. A small kernel finds both, so that neither has to reach the host.
#pragma once

#include "core/base/guess.h"
#include "core/base/reduction.h"
#include "core/rows/samples.h"

namespace flashloss::core {

// The class weights of the kept targets.
struct KeptWeights {
  double sum = 0, largest = 0;

  FLASHLOSS_INLINE KeptWeights operator+(const KeptWeights& other) const {
    return {sum + other.sum, std::fmax(largest, other.largest)};
  }
};

// What a gradient that is held in place of the logits was written for.
struct HeldFor {
  GuessedUpstream guessed;
  double divisor;
};

// A held gradient is all that its backward has, so it must neither overflow nor lose its small
// entries, whatever the guess was.
struct Holding {
  HeldFor* held_for = nullptr;
  double least = 0, greatest = 0;  // for the factor on probabilities in the heaviest row
  double widest_guess = 0;         // a guess beyond this factor from 1 is replaced by 1

  FLASHLOSS_INLINE explicit operator bool() const { return held_for != nullptr; }

  // The guess, times the power of two that brings it into range.
  FLASHLOSS_INLINE double fit(double guess, double divisor, double weight) const {
    constexpr int kWidestExponent = 120;  // the kernels keep guess / divisor in float32
    const bool is_trusted =
        std::fabs(guess) <= widest_guess && std::fabs(guess) * widest_guess >= 1;
    if (!is_trusted || !is_regular(guess / divisor * weight)) guess = 1;
    const double factor = std::fabs(guess / divisor * weight);
    if (!is_regular(factor)) return guess;
    const int shift = factor > greatest ? std::ilogb(greatest / factor)
                      : factor < least  ? std::ilogb(2 * least / factor)
                                        : 0;
    const int exponent = std::ilogb(guess / divisor);
    const int bounded = -smaller(kWidestExponent, -smaller(kWidestExponent, exponent + shift));
    return std::ldexp(guess, bounded - exponent);
  }

 private:
  static FLASHLOSS_INLINE bool is_regular(double x) {
    return std::fabs(x) > 0x1p-900 && std::fabs(x) < 0x1p900;
  }
};

struct PlanCall {
  int64_t samples = 0;
  IndexTargets targets;
  Values class_weight;
  double* kept_weight = nullptr;  // where to leave the kept targets' weight, if it is wanted
  Guess guess;
  // If the second is not 0, a guess is always made, and lies between these.
  double smallest_guess = 0, largest_guess = 0;
  Holding holding;
  Divisor divisor;  // for a held gradient

  FLASHLOSS_INLINE bool reads_targets() const { return kept_weight || (holding && class_weight); }

  FLASHLOSS_INLINE KeptWeights weight_of(int64_t sample) const {
    const Label label = targets.at(sample);
    const double weight = !label.kept    ? 0
                          : class_weight ? class_weight.load<double>(label.value)
                                         : 1;
    return {weight, std::fabs(weight)};
  }

  // Called by one thread.
  FLASHLOSS_INLINE void finish(const KeptWeights& kept, const UpstreamHistory* histories) const {
    if (kept_weight) *kept_weight = kept.sum;
    guess.make(histories);
    if (holding) {
      const double total = divisor.value(kept.sum), weight = class_weight ? kept.largest : 1;
      *holding.held_for = {{holding.fit(guess.guessed->value, total, weight), 1}, total};
    } else if (largest_guess != 0) {
      *guess.guessed = {std::fmin(std::fmax(guess.guessed->value, smallest_guess), largest_guess),
                        1};
    }
  }
};

}  // namespace flashloss::core
