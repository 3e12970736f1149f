// The process-wide switch. Kernels are registered once, when it is first turned on, and stay.
#include "generated/Operators.h"
#include "override/route.h"

namespace flashloss::override {
namespace {

struct DeviceSwitch {
  c10::DeviceType device;
  std::atomic<bool> on = false;
  std::once_flag installed;
};

DeviceSwitch cpu{c10::kCPU}, cuda{c10::kCUDA};

DeviceSwitch& switch_for(std::string_view device) {
  TORCH_CHECK_VALUE(device == "cuda" || device == "cpu",
                    "flashloss: device must be 'cuda' or 'cpu', but got '", device, "'");
  return device == "cuda" ? cuda : cpu;
}

// Drops the dispatcher's warning that a kernel is being replaced, and passes on any other.
class QuietReplacement : public c10::WarningHandler {
 public:
  void process(const c10::Warning& warning) override {
    if (warning.msg().find("Overriding a previously registered kernel") == std::string::npos) {
      outer_->process(warning);
    }
  }

 private:
  c10::WarningHandler* outer_ = c10::WarningUtils::get_warning_handler();
};

void install_quietly(c10::DeviceType device) {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  // Never destroyed: other threads may be inside its kernels at exit.
  static auto& aten = *new torch::Library(torch::Library::IMPL, "aten", {}, __FILE__, __LINE__);
  QuietReplacement handler;
  const c10::WarningUtils::WarningHandlerGuard quiet(&handler);
  // That warning comes once a process, and the once should be left for another library.
  const c10::WarningUtils::WarnAlways always;
  install(aten, device);
}

}  // namespace

bool is_on(c10::DispatchKeySet keys) {
  const c10::BackendComponent backend = keys.highestBackendKey();
  return (backend == c10::BackendComponent::CUDABit && cuda.on) ||
         (backend == c10::BackendComponent::CPUBit && cpu.on);
}

void set_enabled(std::string_view device, bool enabled) {
  DeviceSwitch& own = switch_for(device);
  if (enabled) std::call_once(own.installed, install_quietly, own.device);
  own.on = enabled;
}

bool is_enabled(std::string_view device) { return switch_for(device).on; }

}  // namespace flashloss::override
