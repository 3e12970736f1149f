// What every overridden aten operator does: ask the switch and the guard, count, and then run our
// kernel or the one that was there before.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/native/Resize.h>
#include <torch/library.h>

#include "autograd/tensor_kinds.h"
#include "ops/device_kernel.h"
#include "override/counters.h"

namespace flashloss::override {

// Spelt as in codegen.yaml.
enum class Key { Autograd, Backend, BackendSelect };
enum class Fallback { previous_kernel, redispatch };

// Registers every site for one device. Generated.
void install(torch::Library& aten, c10::DeviceType device);

bool is_on(c10::DispatchKeySet keys);

// One overload at one dispatch key.
class Site {
 public:
  Site(const char* name, const char* overload, Key key, Fallback fallback)
      : name_(name, overload), key_(key), fallback_(fallback), counter_(counter_for(name)) {}

  template <class Function>
  void install(torch::Library& aten, c10::DeviceType device, Function function) {
    if (const std::optional<c10::DispatchKey> key = prepare(device)) {
      aten.impl(c10::toString(name_).c_str(), torch::dispatch(*key, function));
    }
  }

  Counter& counter() const { return counter_; }

  // Whatever stock calls meanwhile is stock's too, and is not counted again.
  static bool is_inside_stock();
  void call_stock(c10::DispatchKeySet keys, torch::jit::Stack& stack) const;

 private:
  // Remembers the kernel that is about to be replaced. Returns nothing if the key has ours already.
  std::optional<c10::DispatchKey> prepare(c10::DeviceType device);

  c10::OperatorName name_;
  Key key_;
  Fallback fallback_;
  Counter& counter_;
  std::optional<c10::OperatorHandle> handle_;
  std::optional<c10::SafeKernelFunction> previous_[2];  // on the CPU, and on CUDA
};

// Why an argument is not ours to read, or null.
template <class Argument>
const char* refuse_kind(const Argument& argument) {
  if constexpr (std::is_same_v<Argument, at::Tensor>) {
    if (argument.key_set().has(c10::DispatchKey::Python)) return "tensor subclass";
    if (!autograd::is_ordinary(argument)) return "wrapped or special tensor";
    if (autograd::has_tangent(argument)) return "forward-mode gradient";
    if (argument.defined() && argument.is_cuda() && why_unusable(argument.device())) {
      return "not built for this GPU";
    }
  } else if constexpr (std::is_same_v<Argument, std::optional<at::Tensor>>) {
    if (argument) return refuse_kind(*argument);
  }
  return nullptr;
}

// Copies results into out= tensors, unless stock would object to those.
template <class... Outs, class... Results>
bool deliver(std::tuple<Outs&...> outs, const std::tuple<Results...>& results) {
  return [&]<size_t... I>(std::index_sequence<I...>) {
    const auto suits = [](const at::Tensor& out, const at::Tensor& result) {
      return !refuse_kind(out) && out.dtype() == result.dtype() && out.device() == result.device();
    };
    if (!(suits(std::get<I>(outs), std::get<I>(results)) && ...)) return false;
    (at::native::resize_output(std::get<I>(outs), std::get<I>(results).sizes()), ...);
    (std::get<I>(outs).copy_(std::get<I>(results)), ...);
    return true;
  }(std::index_sequence_for<Outs...>());
}

template <class... Tensors>
std::tuple<Tensors...> as_tuple(std::tuple<Tensors...> tensors) {
  return tensors;
}

inline std::tuple<at::Tensor> as_tuple(at::Tensor tensor) { return {std::move(tensor)}; }

template <class Result, class... Outs>
Result as_result(std::tuple<Outs&...> outs) {
  if constexpr (sizeof...(Outs) == 1) {
    return std::get<0>(outs);
  } else {
    return outs;
  }
}

template <class Result, class Guard, class Fused, class... Outs, class... Inputs>
Result route(const Site& site, c10::DispatchKeySet keys, Guard guard, Fused fused,
             std::tuple<Outs&...> outs, const Inputs&... inputs) {
  if (is_on(keys) && !Site::is_inside_stock()) {
    const char* reason = nullptr;
    ((reason = reason ? reason : refuse_kind(inputs)), ...);
    if (!reason && !autograd::thread_is_unwatched()) reason = "dispatch mode or transform";
    if (!reason) reason = guard(inputs...);
    if (!reason) {
      if constexpr (sizeof...(Outs) == 0) {
        site.counter().count_fused();
        return fused(inputs...);
      } else if (deliver(outs, as_tuple(fused(inputs...)))) {
        site.counter().count_fused();
        return as_result<Result>(outs);
      }
    }
    site.counter().count_fallback(reason ? reason : "out= dtype or device");
  }

  torch::jit::Stack stack;
  stack.reserve(sizeof...(Inputs) + sizeof...(Outs));
  std::apply([&](auto&... out) { torch::jit::push(stack, inputs..., out...); }, outs);
  site.call_stock(keys, stack);
  if constexpr (sizeof...(Outs) == 0) {
    return c10::impl::PopResult<Result>::call(stack);
  } else {
    return as_result<Result>(outs);
  }
}

}  // namespace flashloss::override
