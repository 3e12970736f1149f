// Which tensors our kernels may read directly, and which belong to another of torch's mechanisms.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/grad_mode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

namespace flashloss::autograd {

// No tracer, dispatch mode or transform is watching this thread.
inline bool thread_is_unwatched() {
  return c10::default_included_set.isSupersetOf(c10::impl::tls_local_dispatch_key_set().included_);
}

inline bool under_functorch() {
  return c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::FuncTorchDynamicLayerFrontMode);
}

// Strided memory on the CPU or a GPU, with no subclass, wrapper or lazy negation.
inline bool is_ordinary(const at::Tensor& tensor) {
  using Key = c10::DispatchKey;
  constexpr c10::DispatchKeySet plain({Key::CPU, Key::CUDA, Key::AutogradCPU, Key::AutogradCUDA,
                                       Key::AutocastCPU, Key::AutocastCUDA, Key::ADInplaceOrView});
  return !tensor.defined() || (tensor.key_set().raw_repr() & ~plain.raw_repr()) == 0;
}

inline bool has_tangent(const at::Tensor& tensor) {
  return tensor.defined() && tensor._fw_grad(0).defined();
}

inline bool records_graph() {
  return at::GradMode::is_enabled() &&
         !c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::AutogradFunctionality);
}

inline bool needs_gradient(const at::Tensor& tensor) {
  return tensor.defined() && tensor.requires_grad() && records_graph();
}

}  // namespace flashloss::autograd
