// The one-pass gradient, as a kernel sees it. A forward writes its gradient for a guessed upstream
// value, and the backward's kernel exits at once if the guess was right. Any reduced loss can use
// this; autograd/guess.h is the host's half.
#pragma once

#include <cmath>

#include "core/base/dtype.h"

namespace flashloss::core {

// What a forward guessed. It travels to the backward in a float64 tensor.
struct GuessedUpstream {
  double value;
  double is_made;  // 1 if the forward wrote the gradient for `value`, else 0
};

// The upstream values that one loss of a training step has met. It starts as zeros. A race on it
// can cost a wrong guess, but never a wrong gradient: a backward trusts only its GuessedUpstream.
struct UpstreamHistory {
  double last;
  bool seen;
  bool changing;

  FLASHLOSS_INLINE double expected() const { return seen ? last : 1; }
};

inline constexpr int kHistorySlots = 1021;

struct Guess {
  enum class Role : int8_t {
    kNone,
    kMake,   // a forward: write the gradient for the guess, if one is made
    kCheck,  // a backward: write the gradient only if the guess was wrong
  };

  Role role = Role::kNone;
  int history_slot = 0;
  GuessedUpstream* guessed = nullptr;

  FLASHLOSS_INLINE explicit operator bool() const { return role != Role::kNone; }

  // Called by one thread before a forward. A wrong guess costs a trip over the gradient, so none
  // is made while the upstream value keeps changing.
  FLASHLOSS_INLINE void make(const UpstreamHistory* histories) const {
    if (role != Role::kMake) return;
    *guessed = {histories[history_slot].expected(), double(!histories[history_slot].changing)};
  }

  // Called by one thread of a backward.
  FLASHLOSS_INLINE void learn(const Values& upstream, UpstreamHistory* histories) const {
    if (role != Role::kCheck) return;
    const double value = upstream.load<double>(0);
    histories[history_slot] = {value, true, value != histories[history_slot].expected()};
  }

  FLASHLOSS_INLINE bool needs_gradient_written(const Values& upstream) const {
    if (role == Role::kNone) return true;
    const bool is_made = guessed->is_made != 0;
    if (role == Role::kMake) return is_made;
    const double value = upstream.load<double>(0);
    return !is_made || value != guessed->value ||
           std::signbit(value) != std::signbit(guessed->value);
  }
};

}  // namespace flashloss::core
