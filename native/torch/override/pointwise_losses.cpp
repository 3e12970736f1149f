#include "override/pointwise_losses.h"

#include <ATen/ExpandUtils.h>
#include <ATen/SavedTensorHooks.h>

#include "autograd/pointwise.h"
#include "autograd/tensor_kinds.h"
#include "core/pointwise/pointwise_call.h"

namespace flashloss::override {
namespace {

bool fits(const Tensor& tensor, const Tensor& self) {
  return ops::broadcasts_to(tensor.sym_sizes(), self.sym_sizes());
}

const char* refuse_shapes(const AtenPointwiseCall& call, core::Pairing pairing) {
  const Tensor &self = call.self, &target = call.target;
  if (std::max(self.dim(), target.dim()) > core::kMaxPointwiseDims) return kShape;
  const bool pairs = pairing == core::Pairing::kSameShape ? target.sizes() == self.sizes()
                     : pairing == core::Pairing::kTargetBroadcasts
                         ? fits(target, self)
                         : at::are_expandable(self.sizes(), target.sizes());
  return pairs ? nullptr : kShape;
}

const char* refuse_as_target(const Tensor& tensor, const AtenPointwiseCall& call) {
  if (call.targets == StockTargets::like_input) return refuse_unlike(tensor, call.self);
  const at::ScalarType dtype = tensor.scalar_type();
  const bool is_taken =
      call.targets == StockTargets::floating
          ? ops::is_float(dtype)
          : ops::is_real(dtype) && (dtype != at::kBool || call.targets != StockTargets::numbers);
  if (!is_taken) return kDtype;
  return tensor.device() == call.self.device() ? nullptr : kMixedDevices;
}

// Stock's backward operators take the same dtypes for the upstream gradient as for the target.
const char* refuse_upstream(const AtenPointwiseCall& call) {
  if (!call.grad_output.defined()) return nullptr;
  if (!fits(call.grad_output, call.self) || !fits(call.target, call.self)) return kShape;
  return refuse_as_target(call.grad_output, call);
}

// Stock multiplies a weight in, and so broadcasts and promotes it.
const char* refuse_weight(const Tensor& weight, const Tensor& self) {
  if (!weight.defined()) return nullptr;
  if (autograd::needs_gradient(weight)) return kWeightRequiresGrad;
  if (!ops::is_real(weight.scalar_type())) return kDtype;
  if (!fits(weight, self)) return kShape;
  return weight.device() == self.device() || ops::is_cpu_scalar(weight) ? nullptr : kMixedDevices;
}

// A checkpoint stops stock's recomputation before it makes the losses. Ours would make them, beside
// its copies of both arguments.
const char* refuse_recomputation(const AtenPointwiseCall& call, core::StockSaves saves) {
  const bool holds_three = saves == core::StockSaves::kNeither &&
                           call.reduction == at::Reduction::None &&
                           autograd::needs_gradient(call.target);
  return holds_three && at::SavedTensorDefaultHooks::get_hooks() ? "stock holds less" : nullptr;
}

at::ScalarType stock_dtype(const AtenPointwiseCall& call) {
  if (call.dtype == StockDtype::promoted) return ops::promoted_type(call.self, call.target);
  return (call.dtype == StockDtype::input ? call.self : call.target).scalar_type();
}

// With these two arguments stock takes another formula, whose first operand is another.
ops::Layout stock_gradient_layout(const AtenPointwiseCall& call) {
  if (ops::kIsBeforeTorch216 && or_undefined(call.pos_weight).defined())
    return ops::Layout::kTarget;
  const bool negates_upstream = std::string_view(call.loss) == "kl_div" && !call.options[0];
  return negates_upstream ? ops::Layout::kUpstreamAlone : call.gradient_layout;
}

}  // namespace

const char* refuse_pointwise(const AtenPointwiseCall& call) {
  const ops::PointwiseRules rules =
      ops::pointwise_rules(call.loss, call.options[0], call.options[1]);
  const Tensor pos_weight = or_undefined(call.pos_weight);
  return first_of(
      {refuse_input(call.self, call.reduction), refuse_as_target(call.target, call),
       refuse_shapes(call, rules.pairing), refuse_upstream(call),
       refuse_weight(or_undefined(call.weight), call.self), refuse_weight(pos_weight, call.self),
       pos_weight.defined() && pos_weight.dtype() == at::kBool ? kDtype : nullptr,
       rules.unmet_need ? kInvalidOption : nullptr, refuse_recomputation(call, rules.stock_saves)});
}

Tensor serve_pointwise(const AtenPointwiseCall& call) {
  const PointwiseProblem problem{.loss = call.loss,
                                 .input = call.self,
                                 .target = call.target,
                                 .weight = or_undefined(call.weight),
                                 .pos_weight = or_undefined(call.pos_weight),
                                 .reduction = reduction_name(call.reduction),
                                 .first_option = call.options[0],
                                 .second_option = call.options[1]};
  const ops::PointwiseFormat format{stock_dtype(call), call.layout, stock_gradient_layout(call)};
  if (!call.grad_output.defined()) return autograd::pointwise_loss(problem, format);
  return std::get<0>(ops::pointwise_backward(call.grad_output, {true, false}, problem, format));
}

}  // namespace flashloss::override
