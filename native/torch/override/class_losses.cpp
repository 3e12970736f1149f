// Cross entropy and NLL with stock's conventions.
#include <ATen/ATen.h>
#include <ATen/autocast_mode.h>

#include "autograd/cross_entropy.h"
#include "autograd/tensor_kinds.h"
#include "generated/Overrides.h"
#include "ops/nll.h"
#include "override/refusals.h"

namespace flashloss::override {
namespace {

// CPU autocast has cast the arguments before they reach us; CUDA's acts within stock's composite.
at::ScalarType after_autocast(const Tensor& tensor) {
  const bool cast = tensor.is_cuda() && at::autocast::is_autocast_enabled(at::kCUDA) &&
                    at::autocast::is_eligible(tensor, at::kCUDA);
  return cast ? at::kFloat : tensor.scalar_type();
}

const char* refuse_class_weight(const Tensor& self, const Tensor& weight) {
  if (self.dim() == 0 || self.size(ops::nll_class_dim(self)) == 0) return kShape;
  if (!weight.defined()) return nullptr;
  if (weight.dim() != 1 || weight.size(0) != self.size(ops::nll_class_dim(self))) return kShape;
  if (!ops::is_real(weight.scalar_type())) return kDtype;
  return weight.device() != self.device() ? kMixedDevices : nullptr;
}

const char* refuse_index_target(const Tensor& self, const Tensor& target) {
  if (self.dim() == 0) return kShape;
  if (target.scalar_type() != at::kLong && (target.scalar_type() != at::kByte || self.dim() > 2)) {
    return kDtype;
  }
  const bool batch_of_one = self.dim() == 1 && target.dim() == 1 && target.size(0) == 1;
  const ops::Shape samples = ops::sample_shape(self, ops::nll_class_dim(self));
  if (!batch_of_one && target.sym_sizes() != c10::SymIntArrayRef(samples)) return kShape;
  return target.device() != self.device() ? kMixedDevices : nullptr;
}

const char* refuse_nll(bool has_right_rank, const Tensor& self, const Tensor& target,
                       const Tensor& weight, int64_t reduction) {
  return first_of({has_right_rank ? nullptr : kShape, refuse_input(self, reduction),
                   refuse_index_target(self, target), refuse_class_weight(self, weight),
                   weight.defined() ? refuse_unlike(weight, self) : nullptr});
}

const char* refuse_nll_upstream(const Tensor& grad_output, const Tensor& self, const Tensor& target,
                                int64_t reduction, const Tensor& total_weight) {
  const bool fits = reduction == at::Reduction::None && self.dim() > 1
                        ? grad_output.sizes() == target.sizes()
                        : grad_output.dim() <= 1 && grad_output.numel() == 1;
  return first_of({fits && total_weight.numel() == 1 ? nullptr : kShape,
                   refuse_unlike(grad_output, self), refuse_unlike(total_weight, self)});
}

NllProblem nll_problem(const Tensor& self, const Tensor& target, const OptionalTensor& weight,
                       int64_t reduction, const c10::SymInt& ignore_index) {
  return {self, target, or_undefined(weight), ignore_index.expect_int(), reduction_name(reduction)};
}

}  // namespace

const char* refuse_cross_entropy(const Tensor& self, const Tensor& target,
                                 const OptionalTensor& optional_weight, int64_t reduction,
                                 c10::SymInt ignore_index, double label_smoothing) {
  const Tensor weight = or_undefined(optional_weight);
  if (const char* reason =
          first_of({refuse_input(self, reduction), refuse_class_weight(self, weight),
                    label_smoothing >= 0 && label_smoothing <= 1 ? nullptr : kInvalidOption})) {
    return reason;
  }
  if (autograd::needs_gradient(weight)) return kWeightRequiresGrad;
  if (self.sizes() == target.sizes()) {
    if (!ops::is_float(target.scalar_type())) return kDtype;
    if (ignore_index >= 0) return kInvalidOption;
    return target.device() != self.device() ? kMixedDevices : nullptr;
  }
  if (weight.defined() && after_autocast(weight) != after_autocast(self)) return kDtype;
  if (label_smoothing > 0 && target.dim() == self.dim()) return kShape;
  return refuse_index_target(self, target);
}

Tensor cross_entropy(const Tensor& self, const Tensor& target,
                     const OptionalTensor& optional_weight, int64_t reduction,
                     c10::SymInt ignore_index, double label_smoothing) {
  const Tensor weight = or_undefined(optional_weight);
  at::ScalarType dtype = after_autocast(self);
  if (target.is_floating_point()) {
    dtype = at::promote_types(dtype, target.scalar_type());
    if (weight.defined()) dtype = at::promote_types(dtype, weight.scalar_type());
  }
  const LossOptions options{ignore_index.expect_int(), reduction_name(reduction), label_smoothing};
  // Stock saves smoothed probabilities, not the caller's, who may therefore reuse those at once.
  const bool copies_target = target.is_floating_point() && label_smoothing > 0 &&
                             (autograd::needs_gradient(self) || autograd::needs_gradient(target));
  return autograd::cross_entropy_like_stock(
      {self, copies_target ? target.clone() : target, weight, options}, dtype);
}

const char* refuse_nll_forward(const Tensor& self, const Tensor& target,
                               const OptionalTensor& weight, int64_t reduction, c10::SymInt) {
  return refuse_nll(self.dim() <= 2, self, target, or_undefined(weight), reduction);
}

const char* refuse_nll2d_forward(const Tensor& self, const Tensor& target,
                                 const OptionalTensor& weight, int64_t reduction, c10::SymInt) {
  return refuse_nll(self.dim() == 4, self, target, or_undefined(weight), reduction);
}

const char* refuse_nll_backward(const Tensor& grad_output, const Tensor& self, const Tensor& target,
                                const OptionalTensor& weight, int64_t reduction,
                                c10::SymInt ignore_index, const Tensor& total_weight) {
  return first_of({refuse_nll_forward(self, target, weight, reduction, ignore_index),
                   refuse_nll_upstream(grad_output, self, target, reduction, total_weight)});
}

const char* refuse_nll2d_backward(const Tensor& grad_output, const Tensor& self,
                                  const Tensor& target, const OptionalTensor& weight,
                                  int64_t reduction, c10::SymInt ignore_index,
                                  const Tensor& total_weight) {
  return first_of({refuse_nll2d_forward(self, target, weight, reduction, ignore_index),
                   refuse_nll_upstream(grad_output, self, target, reduction, total_weight)});
}

std::tuple<Tensor, Tensor> nll_forward(const Tensor& self, const Tensor& target,
                                       const OptionalTensor& weight, int64_t reduction,
                                       c10::SymInt ignore_index) {
  return ops::nll_forward(nll_problem(self, target, weight, reduction, ignore_index),
                          self.scalar_type());
}

Tensor nll_backward(const Tensor& grad_output, const Tensor& self, const Tensor& target,
                    const OptionalTensor& weight, int64_t reduction, c10::SymInt ignore_index,
                    const Tensor& total_weight) {
  return ops::nll_backward(grad_output, total_weight,
                           nll_problem(self, target, weight, reduction, ignore_index));
}

}  // namespace flashloss::override
