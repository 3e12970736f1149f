// The process-wide switches behind flashloss.configure().
#pragma once

#include <atomic>
#include <map>
#include <string_view>

#include "ops/thresholds.h"

namespace flashloss::settings {

struct Setting : std::atomic<int64_t> {
  static inline std::map<std::string_view, Setting*> by_name;

  Setting(std::string_view name, int64_t first_value) : atomic(first_value) {
    by_name[name] = this;
  }
};

inline Setting one_pass_gradient{"one_pass_gradient", 1};
inline Setting check_targets{"check_targets", 0};
inline Setting skip_ignored_tokens{"skip_ignored_tokens", 1};
inline Setting max_saved_bytes{"max_saved_bytes", -1};  // negative if the head is to choose
inline Setting low_memory{"low_memory", 0};
// For the tests, which need guesses on small tensors.
inline Setting one_pass_min_bytes{"one_pass_min_bytes", kOnePassMinBytes};
// For the tests, which run the narrow kernels on small heads, and the others on large ones.
inline Setting narrow_min_classes{"narrow_min_classes", kNarrowMinClasses};
// For the tests and the sweep: the override serves log_softmax even where stock is as fast.
inline Setting every_log_softmax{"every_log_softmax", 0};

}  // namespace flashloss::settings
