#include "ops/pointwise.h"

#include <ATen/ATen.h>
#include <ATen/TensorIterator.h>

#include "core/pointwise_call.h"
#include "generated/DeviceKernels.h"
#include "generated/PointwiseLosses.h"
#include "ops/binding.h"

namespace flashloss::ops {
namespace {

struct OperandBinding {
  at::Tensor tensor;  // may be undefined
  core::Operand& operand;
};

using Operands = std::initializer_list<OperandBinding>;

// TensorIterator broadcasts the operands, and orders and merges their dimensions.
void bind_operands(core::PointwiseCall& call, Operands outputs, Operands inputs) {
  at::TensorIteratorConfig config;
  config.check_all_same_dtype(false).resize_outputs(false).set_check_mem_overlap(false);
  c10::SmallVector<core::Operand*, 8> operands;
  for (const auto& [tensor, operand] : outputs) {
    if (!tensor.defined()) continue;
    config.add_output(tensor);
    operand = {write_address(tensor), dtype_of(tensor)};
    operands.push_back(&operand);
  }
  for (const auto& [tensor, operand] : inputs) {
    if (!tensor.defined()) continue;
    config.add_const_input(tensor);
    operand = {read_address(tensor), dtype_of(tensor)};
    operands.push_back(&operand);
  }
  const at::TensorIterator iterator = config.build();
  TORCH_CHECK(iterator.ndim() <= core::kMaxPointwiseDims, "flashloss: more than ",
              core::kMaxPointwiseDims, " dimensions that cannot be merged");
  call.count = iterator.numel();
  call.dims = std::max(iterator.ndim(), 1);
  call.size[0] = 1;
  for (int dim = 0; dim < iterator.ndim(); ++dim) {
    call.size[dim] = iterator.shape()[dim];
    for (int i = 0; i < std::ssize(operands); ++i) {
      operands[i]->stride[dim] = iterator.strides(i)[dim] / iterator.element_size(i);
    }
  }
}

void run(core::PointwiseCall& call, const PointwiseProblem& problem, const at::Tensor& upstream,
         Operands outputs) {
  const c10::Device device = problem.input.device();
  const Operands inputs = {{problem.input, call.input},
                           {on_device(problem.target, device), call.target},
                           {on_device(problem.weight, device), call.weight},
                           {on_device(problem.pos_weight, device), call.pos_weight},
                           {on_device(upstream, device), call.upstream}};
  bind_operands(call, outputs, inputs);
  call.in_double =
      call.input.dtype == core::Dtype::kDouble || call.target.dtype == core::Dtype::kDouble;
  if (problem.reduction == "mean") call.divisor = double(call.count);
  kernels::pointwise(device, call);
}

}  // namespace

int check_pointwise(const PointwiseProblem& problem) {
  const auto* const found = std::ranges::find(core::kPointwiseNames, problem.loss);
  TORCH_CHECK_VALUE(found != std::end(core::kPointwiseNames), "flashloss has no pointwise loss '",
                    problem.loss, "'");
  const int functor = int(found - core::kPointwiseNames);
  const at::Tensor& input = problem.input;
  check_float("input", input);
  visit_pointwise_loss(functor, [&]<class Loss>(Loss) {
    if (!Loss::kBroadcastsTarget) check_shape("target", problem.target, input.sym_sizes());
  });
  check_factor("target", problem.target, input.sym_sizes(), input);
  check_factor("weight", problem.weight, input.sym_sizes(), input);
  check_factor("pos_weight", problem.pos_weight, input.sym_sizes(), input);
  parse_reduction(problem.reduction);
  return functor;
}

at::Tensor pointwise_forward(const PointwiseProblem& problem, at::ScalarType dtype) {
  core::PointwiseCall call{.functor = check_pointwise(problem)};
  const at::Tensor& input = problem.input;
  const bool reduces = problem.reduction != "none";
  // A contiguous input or target gives a contiguous loss, which a caller may view as in stock.
  const bool like_target = problem.target.sym_sizes() == input.sym_sizes() && input.dim() > 1 &&
                           problem.target.is_contiguous_or_false();
  const at::Tensor loss = reduces ? at::empty({}, input.options().dtype(dtype))
                                  : at::empty_like(like_target ? problem.target : input, dtype);
  if (input.is_meta()) return loss;
  if (reduces) call.reduced_loss = output_values(loss);
  run(call, problem, {}, {{reduces ? at::Tensor() : loss, call.losses}});
  return loss;
}

std::tuple<at::Tensor, at::Tensor> pointwise_backward(const at::Tensor& grad_output,
                                                      std::array<bool, 2> needed,
                                                      const PointwiseProblem& problem) {
  core::PointwiseCall call{.functor = check_pointwise(problem)};
  const at::Tensor &input = problem.input, &target = problem.target;
  at::Tensor grad_input, grad_target;
  if (needed[0]) grad_input = at::empty_like(input);
  if (needed[1]) {
    // A broadcast target's gradient is summed before it is rounded.
    const bool summed = target.sym_sizes() != input.sym_sizes();
    grad_target = at::empty_like(input, summed ? real_type(target) : target.scalar_type());
  }
  if (!input.is_meta()) {
    run(call, problem, grad_output,
        {{grad_input, call.grad_input}, {grad_target, call.grad_target}});
  }
  if (needed[1]) grad_target = at::sum_to(grad_target, target.sym_sizes()).to(target.scalar_type());
  return {grad_input, grad_target};
}

at::Tensor traced_pointwise_forward(const PointwiseProblem& problem) {
  return pointwise_forward(problem, real_type(problem.input));
}

std::tuple<at::Tensor, at::Tensor> traced_pointwise_backward(const at::Tensor& grad_output,
                                                             std::array<bool, 2> needed,
                                                             const PointwiseProblem& problem) {
  const auto [grad_input, grad_target] = pointwise_backward(grad_output, needed, problem);
  return all_defined(problem.input, grad_input, grad_target);
}

}  // namespace flashloss::ops
