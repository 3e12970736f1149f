// The process-wide switches behind flashloss.configure().
#pragma once

#include <atomic>
#include <cstdint>

namespace flashloss::settings {

using Setting = std::atomic<int64_t>;

extern Setting one_pass_gradient;
extern Setting check_targets;
extern Setting skip_ignored_tokens;
// Smaller logits are still in cache at the backward, so a guess would only add a launch.
extern Setting one_pass_min_bytes;

}  // namespace flashloss::settings
