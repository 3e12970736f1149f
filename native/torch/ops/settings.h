// The process-wide switches behind flashloss.configure().
#pragma once

#include <atomic>
#include <cstdint>

namespace flashloss::settings {

using Setting = std::atomic<int64_t>;

extern Setting one_pass_gradient;
extern Setting check_targets;
extern Setting skip_ignored_tokens;
extern Setting max_saved_bytes;  // negative if the head is to choose
// For the tests, which need guesses on small tensors.
extern Setting one_pass_min_bytes;
// For the tests and the sweep: the override serves log_softmax even where stock is as fast.
extern Setting every_log_softmax;

}  // namespace flashloss::settings
