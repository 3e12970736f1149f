// The pointwise losses with stock's conventions.
#include "autograd/pointwise.h"
#include "autograd/tensor_kinds.h"
#include "core/pointwise_call.h"
#include "generated/Overrides.h"
#include "ops/pointwise.h"
#include "override/refusals.h"

namespace flashloss::override {
namespace {

// For an operand that stock multiplies in, and so broadcasts and promotes.
const char* refuse_factor(const Tensor& factor, const Tensor& self) {
  if (!factor.defined()) return nullptr;
  if (!ops::is_real(factor.scalar_type())) return kDtype;
  if (self.dim() > core::kMaxPointwiseDims ||
      !ops::broadcasts_to(factor.sym_sizes(), self.sym_sizes())) {
    return kShape;
  }
  return factor.device() == self.device() || ops::is_cpu_scalar(factor) ? nullptr : kMixedDevices;
}

const char* refuse_bce_operands(const Tensor& self, const Tensor& target, const Tensor& weight,
                                int64_t reduction) {
  return first_of({refuse_input(self, reduction), target.sizes() == self.sizes() ? nullptr : kShape,
                   refuse_factor(target, self), refuse_factor(weight, self)});
}

PointwiseProblem bce_problem(const Tensor& self, const Tensor& target, const OptionalTensor& weight,
                             int64_t reduction) {
  return {"binary_cross_entropy", self, target,
          or_undefined(weight),   {},   reduction_name(reduction)};
}

PointwiseProblem soft_margin_problem(const Tensor& self, const Tensor& target, int64_t reduction) {
  return {"soft_margin_loss", self, target, {}, {}, reduction_name(reduction)};
}

Tensor input_gradient(const Tensor& grad_output, const PointwiseProblem& problem) {
  return std::get<0>(ops::pointwise_backward(grad_output, {true, false}, problem));
}

}  // namespace

const char* refuse_bce(const Tensor& self, const Tensor& target, const OptionalTensor& weight,
                       int64_t reduction) {
  return first_of({refuse_bce_operands(self, target, or_undefined(weight), reduction),
                   refuse_unlike(target, self)});
}

Tensor bce(const Tensor& self, const Tensor& target, const OptionalTensor& weight,
           int64_t reduction) {
  return ops::pointwise_forward(bce_problem(self, target, weight, reduction), self.scalar_type());
}

const char* refuse_bce_backward(const Tensor& grad_output, const Tensor& self, const Tensor& target,
                                const OptionalTensor& weight, int64_t reduction) {
  return first_of({refuse_bce(self, target, weight, reduction), refuse_unlike(grad_output, self),
                   refuse_factor(grad_output, self)});
}

Tensor bce_backward(const Tensor& grad_output, const Tensor& self, const Tensor& target,
                    const OptionalTensor& weight, int64_t reduction) {
  return input_gradient(grad_output, bce_problem(self, target, weight, reduction));
}

const char* refuse_bce_with_logits(const Tensor& self, const Tensor& target,
                                   const OptionalTensor& optional_weight,
                                   const OptionalTensor& optional_pos_weight, int64_t reduction) {
  const Tensor weight = or_undefined(optional_weight),
               pos_weight = or_undefined(optional_pos_weight);
  if (autograd::needs_gradient(weight) || autograd::needs_gradient(pos_weight)) {
    return kWeightRequiresGrad;
  }
  if (!target.is_floating_point() || (pos_weight.defined() && pos_weight.dtype() == at::kBool)) {
    return kDtype;
  }
  return first_of({refuse_bce_operands(self, target, weight, reduction),
                   refuse_factor(pos_weight, self),
                   target.device() == self.device() ? nullptr : kMixedDevices});
}

Tensor bce_with_logits(const Tensor& self, const Tensor& target, const OptionalTensor& weight,
                       const OptionalTensor& pos_weight, int64_t reduction) {
  // Stock works in place on 1 - target, so its loss has the target's dtype.
  return autograd::pointwise_loss(
      {"binary_cross_entropy_with_logits", self, target, or_undefined(weight),
       or_undefined(pos_weight), reduction_name(reduction)},
      target.scalar_type());
}

const char* refuse_soft_margin(const Tensor& self, const Tensor& target, int64_t reduction) {
  return first_of({refuse_input(self, reduction), refuse_factor(target, self)});
}

Tensor soft_margin(const Tensor& self, const Tensor& target, int64_t reduction) {
  return ops::pointwise_forward(soft_margin_problem(self, target, reduction), self.scalar_type());
}

const char* refuse_soft_margin_backward(const Tensor& grad_output, const Tensor& self,
                                        const Tensor& target, int64_t reduction) {
  return first_of({refuse_soft_margin(self, target, reduction), refuse_factor(grad_output, self)});
}

Tensor soft_margin_backward(const Tensor& grad_output, const Tensor& self, const Tensor& target,
                            int64_t reduction) {
  return input_gradient(grad_output, soft_margin_problem(self, target, reduction));
}

}  // namespace flashloss::override
