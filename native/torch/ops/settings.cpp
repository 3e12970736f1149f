#include "ops/settings.h"

#include "core/base/tuning.h"
#include "generated/Operators.h"

namespace flashloss {

settings::Setting settings::one_pass_gradient = 1;
settings::Setting settings::check_targets = 0;
settings::Setting settings::skip_ignored_tokens = 1;
settings::Setting settings::one_pass_min_bytes = kOnePassMinBytes;
settings::Setting settings::max_saved_bytes = -1;
settings::Setting settings::every_log_softmax = 0;

static settings::Setting& setting_named(std::string_view name) {
  if (name == "one_pass_gradient") return settings::one_pass_gradient;
  if (name == "check_targets") return settings::check_targets;
  if (name == "skip_ignored_tokens") return settings::skip_ignored_tokens;
  if (name == "max_saved_bytes") return settings::max_saved_bytes;
  if (name == "every_log_softmax") return settings::every_log_softmax;
  TORCH_CHECK_VALUE(name == "one_pass_min_bytes", "flashloss has no setting '", name, "'");
  return settings::one_pass_min_bytes;
}

void ops::set_setting(std::string_view name, int64_t value) { setting_named(name) = value; }

int64_t ops::get_setting(std::string_view name) { return setting_named(name); }

}  // namespace flashloss
