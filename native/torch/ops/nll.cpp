#include "ops/nll.h"

#include <ATen/ATen.h>

#include "core/losses/nll.h"
#include "generated/DeviceKernels.h"
#include "ops/targets.h"

namespace flashloss::ops {
namespace {

core::NllCall bind_problem(Binding& binding, const NllProblem& problem, const at::Tensor& rows,
                           bool written) {
  const int64_t class_dim = nll_class_dim(rows), classes = rows.size(class_dim);
  // A GPU backward is spared a second wait in checked mode.
  if (!written || rows.is_cpu()) check_target_range(problem.target, problem.ignore_index, classes);
  core::NllCall call;
  call.samples = bind_rows(class_dim, {{rows, call.rows, written}});
  call.targets = bind_targets(binding, problem.target, problem.ignore_index, classes);
  call.class_weight = binding.values(problem.weight, {classes});
  call.reduction = parse_reduction(problem.reduction);
  // Stock reports a lone sample's weight even when it does not reduce.
  if (rows.dim() == 1 && call.reduction == core::Reduction::kNone) {
    call.reduction = core::Reduction::kSum;
  }
  call.divisor.is_kept_weight = call.reduction == core::Reduction::kMean;
  return call;
}

}  // namespace

Shape check_nll(const NllProblem& problem) {
  const at::Tensor& input = problem.input;
  check_float("input", input);
  TORCH_CHECK_VALUE(input.dim() > 0, "flashloss: input needs a class dimension, but is a scalar");
  const Shape samples = sample_shape(input, nll_class_dim(input));
  check_index_target(problem.target, samples, input);
  check_class_weight(problem.weight, input.sym_size(nll_class_dim(input)), input);
  parse_reduction(problem.reduction);
  return samples;
}

std::tuple<at::Tensor, at::Tensor> nll_forward(const NllProblem& problem, at::ScalarType dtype) {
  const Shape samples = check_nll(problem);
  const at::Tensor& input = problem.input;
  const at::TensorOptions options = input.options().dtype(dtype);
  const at::Tensor loss =
      at::empty_symint(problem.reduction == "none" ? samples : Shape(), options);
  const at::Tensor total_weight = at::empty({}, options);
  if (input.is_meta()) return {loss, total_weight};

  Binding binding(input.device());
  const at::Tensor rows = fits_any_layout(input) ? input : input.contiguous();
  core::NllCall call = bind_problem(binding, problem, rows, false);
  call.loss = output_values(loss);
  call.total_weight = output_values(total_weight);
  kernels::nll_forward(binding.device(), call);
  return {loss, total_weight};
}

std::tuple<at::Tensor, at::Tensor> traced_nll_forward(const NllProblem& problem) {
  return nll_forward(problem, real_type(problem.input));
}

at::Tensor nll_backward(const at::Tensor& grad_output, const at::Tensor& total_weight,
                        const NllProblem& problem) {
  const Shape samples = check_nll(problem);
  const at::Tensor& input = problem.input;
  const at::Tensor gradient =
      at::empty_symint(input.sym_sizes(), input.options(), input.suggest_memory_format());
  if (input.is_meta()) return gradient;

  Binding binding(input.device());
  core::NllCall call = bind_problem(binding, problem, gradient, true);
  call.loss = binding.values(grad_output, samples);
  if (call.divisor.is_kept_weight && total_weight.element_size() > 2) {
    call.divisor.stored = binding.values(total_weight, {});
  } else if (call.divisor.is_kept_weight) {
    // A 16-bit total has been rounded, and may have overflowed.
    call.total_weight = binding.values(total_weight, {});
    call.divisor.stored =
        binding.values(weigh_kept_targets(problem.target, problem.weight, problem.ignore_index,
                                          call.targets.classes),
                       {});
  }
  kernels::nll_backward(binding.device(), call);
  return gradient;
}

}  // namespace flashloss::ops
