#include "ops/row_call.h"

#include <ATen/ATen.h>

#include "generated/DeviceKernels.h"

namespace flashloss::ops {

core::ScalingOptions bind_scaling(Binding& binding, const LossOptions& options) {
  return {options.logit_scale, options.softcap.value_or(0), options.temperature,
          binding.values(options.learned_scale, {}),
          binding.values(options.learned_temperature, {})};
}

at::Tensor readable_rows(Binding& binding, const at::Tensor& tensor) {
  return binding.hold(fits_any_layout(tensor) ? tensor : tensor.contiguous());
}

at::Tensor new_rows_like(const at::Tensor& tensor, at::ScalarType dtype) {
  return at::empty_like(
      tensor, dtype,
      fits_any_layout(tensor) ? at::MemoryFormat::Preserve : at::MemoryFormat::Contiguous);
}

void bind_reduction(Binding& binding, core::RowCall& call, const LossOptions& options,
                    const Shape& samples, at::ScalarType real, const at::Tensor& known_divisor) {
  call.sample_weight = binding.array(options.sample_weight, samples, real);
  call.reduction = parse_reduction(options.reduction);
  if (call.reduction != core::Reduction::kMean) return;
  call.divisor.stored =
      binding.values(known_divisor.defined() ? known_divisor : options.normalizer, {});
  call.divisor.is_kept_weight = !call.divisor.stored && call.targets;
  call.divisor.number = double(call.samples.count);
}

void plan_gradient(Binding& binding, core::RowCall& call, bool has_gradient,
                   const core::Values& class_weight, const core::Holding& holding) {
  const bool weighs = has_gradient && call.divisor.is_kept_weight;
  const bool guesses = call.guess.role == core::Guess::Role::kMake;
  if (!weighs && !guesses) return;
  core::PlanCall plan{.samples = call.samples.count,
                      .targets = call.targets,
                      .class_weight = class_weight,
                      .guess = call.guess,
                      .holding = holding,
                      .divisor = call.divisor};
  if (weighs) {
    plan.kept_weight =
        holding ? &holding.held_for->divisor
                : binding.hold(at::empty({}, at::device(binding.device()).dtype(at::kDouble)))
                      .mutable_data_ptr<double>();
    call.divisor = {.stored = {plan.kept_weight, core::Dtype::kDouble}};
  }
  kernels::plan_gradient(binding.device(), plan);
  if (guesses) call.grad_loss = {&call.guess.guessed->value, core::Dtype::kDouble, 0};
}

}  // namespace flashloss::ops
