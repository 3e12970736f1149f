// The CPU's histories of upstream values. They take no lock, which a fork could leave held.
#pragma once

#include <atomic>

#include "core/base/guess.h"

namespace flashloss::cpu {

struct SharedHistory {
  std::atomic<double> last;
  std::atomic<bool> seen, changing;
};

inline SharedHistory shared_histories[core::kHistorySlots];

// Calls use(guess, histories) on this thread's own copy of the guess's history.
template <class Use>
void with_history(core::Guess guess, Use use) {
  if (!guess) return use(guess, nullptr);
  SharedHistory& shared = shared_histories[guess.history_slot];
  core::UpstreamHistory own{shared.last, shared.seen, shared.changing};
  guess.history_slot = 0;
  use(guess, &own);
  if (guess.role != core::Guess::Role::kCheck) return;
  shared.last = own.last;
  shared.seen = own.seen;
  shared.changing = own.changing;
}

}  // namespace flashloss::cpu
