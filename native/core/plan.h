// What must be known before a gradient is written: the divisor, and for a forward that writes the
// gradient ahead of its backward, a guess of the upstream value. Neither ever reaches the host.
#pragma once

#include <cmath>

#include "core/reduction.h"
#include "core/samples.h"

namespace flashloss::core {

// Travels from forward to backward in a float64 tensor.
struct Plan {
  double divisor;
  double guess;
  double guessing;  // 1 if the forward writes the gradient for `guess`, else 0

  FLASHLOSS_INLINE bool guessed(double upstream) const {
    return guessing != 0 && upstream == guess && std::signbit(upstream) == std::signbit(guess);
  }
};

// The upstream gradients that one kind of call has met. It starts as zeros. A race on it can cost
// a wrong guess but never a wrong gradient, since the backward compares with the Plan.
struct UpstreamHistory {
  double last;
  bool seen;
  bool changing;

  FLASHLOSS_INLINE double guess() const { return seen ? last : 1; }

  FLASHLOSS_INLINE void record(double upstream) {
    changing = upstream != guess();
    last = upstream;
    seen = true;
  }
};

inline constexpr int kHistorySlots = 251;
inline constexpr int kNoHistory = -1;

struct PlanCall {
  int64_t samples = 0;
  IndexTargets targets;
  Values class_weight;
  Divisor divisor;
  int history_slot = kNoHistory;
  Plan* plan = nullptr;

  FLASHLOSS_INLINE int64_t samples_to_weigh() const { return divisor.is_kept_weight ? samples : 0; }

  FLASHLOSS_INLINE double weight_of(int64_t sample) const {
    const Label label = targets.at(sample);
    return !label.kept ? 0 : class_weight ? class_weight.load<double>(label.value) : 1;
  }

  FLASHLOSS_INLINE void finish(double kept_weight, const UpstreamHistory* histories) const {
    *plan = {divisor.value(kept_weight), 0, 0};
    if (history_slot == kNoHistory) return;
    plan->guess = histories[history_slot].guess();
    plan->guessing = !histories[history_slot].changing;
  }
};

}  // namespace flashloss::core
