#include "ops/settings.h"

#include "generated/Operators.h"

namespace flashloss::ops {

static settings::Setting& setting_named(std::string_view name) {
  const auto found = settings::Setting::by_name.find(name);
  TORCH_CHECK_VALUE(found != settings::Setting::by_name.end(), "flashloss has no setting '", name,
                    "'");
  return *found->second;
}

void set_setting(std::string_view name, int64_t value) { setting_named(name).store(value); }

int64_t get_setting(std::string_view name) { return setting_named(name); }

}  // namespace flashloss::ops
