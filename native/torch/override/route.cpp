#include "override/route.h"

#include "autograd/inside_stock.h"

namespace flashloss::override {

bool Site::is_inside_stock() { return autograd::InsideStock::is_set(); }

std::optional<c10::DispatchKey> Site::prepare(c10::DeviceType device) {
  using c10::DispatchKey;
  const bool is_first = !handle_, on_cuda = device == c10::kCUDA;
  if (is_first) {
    name_.name = "aten::" + name_.name;
    handle_ = c10::Dispatcher::singleton().findSchemaOrThrow(name_.name.c_str(),
                                                             name_.overload_name.c_str());
  }
  if (key_ == Key::BackendSelect) {
    return is_first ? std::optional(DispatchKey::BackendSelect) : std::nullopt;
  }
  const DispatchKey key = key_ == Key::Autograd
                              ? (on_cuda ? DispatchKey::AutogradCUDA : DispatchKey::AutogradCPU)
                              : (on_cuda ? DispatchKey::CUDA : DispatchKey::CPU);
  previous_[on_cuda].emplace(handle_->getComputedKernelForDispatchKey(key));
  return key;
}

void Site::call_stock(c10::DispatchKeySet keys, torch::jit::Stack& stack) const {
  const autograd::InsideStock inside_stock;
  if (fallback_ == Fallback::redispatch) {
    const c10::DispatchKeySet below(c10::DispatchKeySet::FULL_AFTER,
                                    keys.highestFunctionalityKey());
    handle_->redispatchBoxed(keys & below, &stack);
  } else {
    const bool on_cuda = keys.highestBackendKey() == c10::BackendComponent::CUDABit;
    previous_[on_cuda]->callBoxed(*handle_, keys, &stack);
  }
}

}  // namespace flashloss::override
