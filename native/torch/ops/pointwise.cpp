#include "ops/pointwise.h"

#include <ATen/ATen.h>
#include <ATen/TensorIterator.h>
#include <ATen/native/TypeProperties.h>

#include "core/pointwise/pointwise_call.h"
#include "core/rows/plan.h"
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

core::PointwiseCall checked_call(const PointwiseProblem& problem, const core::Guess& guess) {
  return {.functor = check_pointwise(problem).functor,
          .options = {problem.first_option, problem.second_option},
          .guess = guess};
}

void run(core::PointwiseCall& call, const PointwiseProblem& problem, const at::Tensor& upstream,
         Operands outputs, const core::PlanCall& plan = {}) {
  const c10::Device device = problem.input.device();
  const Operands inputs = {{problem.input, call.input},
                           {on_device(problem.target, device), call.target},
                           {on_device(problem.weight, device), call.weight},
                           {on_device(problem.pos_weight, device), call.pos_weight},
                           {on_device(upstream, device), call.upstream}};
  bind_operands(call, outputs, inputs);
  call.in_double =
      call.input.dtype == core::Dtype::kDouble || call.target.dtype == core::Dtype::kDouble;
  Binding binding(device);
  if (problem.reduction == "mean") {
    call.divisor = {.stored = binding.values(problem.divisor, {}), .number = double(call.count)};
  }
  if (call.guess.role == core::Guess::Role::kMake) {
    kernels::plan_gradient(device, plan);
    call.upstream = {&call.guess.guessed->value, core::Dtype::kDouble};
  }
  call.shares_upstream =
      call.count > 0 && std::ranges::all_of(call.upstream.stride, std::logical_not());
  kernels::pointwise(device, call);
}

// What an aten operator would allocate for these operands, of which any may be undefined.
at::Tensor new_result_of(std::initializer_list<at::Tensor> operands, const at::Tensor& input,
                         at::ScalarType dtype) {
  const auto is_contiguous = [](const at::Tensor& x) { return !x.defined() || x.is_contiguous(); };
  if (std::ranges::all_of(operands, is_contiguous)) {
    return at::empty(input.sizes(), input.options().dtype(dtype));
  }
  const at::AutoDispatchBelowADInplaceOrView no_graph;
  at::TensorIteratorConfig config;
  config.check_all_same_dtype(false)
      .check_all_same_device(false)
      .declare_static_dtype_and_device(dtype, input.device())
      .add_owned_output({});
  for (const at::Tensor& operand : operands) {
    if (operand.defined() && operand.dim() > 0) {
      config.add_owned_const_input(operand.expand(input.sizes()));
    }
  }
  return config.build().output();
}

at::Tensor new_losses(const PointwiseProblem& problem, PointwiseFormat format) {
  const at::Tensor &input = problem.input, &target = problem.target;
  if (format.loss == Layout::kInput) return new_result_of({input, target}, input, format.dtype);
  if (format.loss == Layout::kTarget) return new_result_of({target, input}, input, format.dtype);
  const bool like_target =
      target.sym_sizes() == input.sym_sizes() && input.dim() > 1 && target.is_contiguous_or_false();
  return at::empty_like(like_target ? target : input, format.dtype);
}

}  // namespace

PointwiseRules pointwise_rules(std::string_view name, double first_option, double second_option) {
  const auto* const found = std::ranges::find(core::kPointwiseNames, name);
  TORCH_CHECK_VALUE(found != std::end(core::kPointwiseNames), "flashloss has no pointwise loss '",
                    name, "'");
  PointwiseRules rules{.functor = int(found - core::kPointwiseNames)};
  visit_pointwise_loss(rules.functor, {first_option, second_option}, [&](const auto& loss) {
    rules.pairing = loss.kPairing;
    rules.mean_divides_by_weight = loss.kMeanDividesByWeight;
    rules.has_batch_mean = loss.kHasBatchMean;
    rules.stock_saves = loss.stock_saves();
    rules.unmet_need = loss.unmet_need();
  });
  return rules;
}

PointwiseRules pointwise_rules(const PointwiseProblem& problem) {
  return pointwise_rules(problem.loss, problem.first_option, problem.second_option);
}

PointwiseRules check_pointwise(const PointwiseProblem& problem) {
  const PointwiseRules rules = pointwise_rules(problem);
  TORCH_CHECK_VALUE(!rules.unmet_need, "flashloss: ", problem.loss, " needs ", rules.unmet_need);
  const at::Tensor& input = problem.input;
  check_float("input", input);
  if (rules.pairing == core::Pairing::kSameShape) {
    check_shape("target", problem.target, input.sym_sizes());
  }
  check_factor("target", problem.target, input.sym_sizes(), input);
  check_factor("weight", problem.weight, input.sym_sizes(), input);
  check_factor("pos_weight", problem.pos_weight, input.sym_sizes(), input);
  check_factor("divisor", problem.divisor, {}, input);
  parse_reduction(problem.reduction, rules.has_batch_mean ? "'batchmean', " : "");
  return rules;
}

at::ScalarType promoted_type(const at::Tensor& input, const at::Tensor& target) {
  using at::native::update_result_type_state;
  return at::native::result_type(
      update_result_type_state(target, update_result_type_state(input, {})));
}

at::ScalarType direct_loss_type(const PointwiseProblem& problem) {
  const bool is_promoted = problem.target.scalar_type() == at::kDouble &&
                           pointwise_rules(problem).pairing == core::Pairing::kSymmetric &&
                           promoted_type(problem.input, problem.target) == at::kDouble;
  return is_promoted ? at::kDouble : real_type(problem.input);
}

at::Tensor new_pointwise_gradient(const PointwiseProblem& problem, PointwiseFormat format,
                                  at::ScalarType dtype, const at::Tensor& upstream) {
  const at::Tensor &input = problem.input, &target = problem.target;
  switch (format.gradient) {
    case Layout::kDirect:
      return at::empty_like(input, dtype);
    case Layout::kInput:
      return new_result_of({input, target}, input, dtype);
    case Layout::kTarget:
      return new_result_of({problem.pos_weight, target, input}, input, dtype);
    case Layout::kUpstreamAlone:
      return new_result_of({upstream}, input, dtype);
    case Layout::kUpstream:
      // The older mean divides the expanded upstream into a new tensor.
      if (kIsBeforeTorch216 && problem.reduction == "mean") break;
      return format.loss == Layout::kInput ? new_result_of({upstream, input, target}, input, dtype)
                                           : new_result_of({upstream, target}, input, dtype);
    case Layout::kContiguous:
      break;
  }
  return new_result_of({}, input, dtype);
}

at::Tensor pointwise_forward(const PointwiseProblem& problem, PointwiseFormat format,
                             const GuessedGradient& guessed) {
  core::PointwiseCall call = checked_call(problem, guessed.guess);
  const at::Tensor& input = problem.input;
  const bool reduces = problem.reduction != "none";
  const at::Tensor loss =
      reduces ? at::empty({}, input.options().dtype(format.dtype)) : new_losses(problem, format);
  if (input.is_meta()) return loss;
  if (reduces) call.reduced_loss = output_values(loss);
  core::PlanCall plan{.guess = guessed.guess};
  if (guessed.keeps_signs) {
    const double divisor = problem.reduction == "mean" ? std::max<int64_t>(input.numel(), 1) : 1;
    plan.smallest_guess = divisor * (input.scalar_type() == at::kHalf ? 0x1p-24 : 0x1p-100);
    plan.largest_guess = divisor * 0x1p15;
  }
  run(call, problem, {},
      {{reduces ? at::Tensor() : loss, call.losses}, {guessed.buffer, call.grad_input}}, plan);
  return loss;
}

std::tuple<at::Tensor, at::Tensor> pointwise_backward(const at::Tensor& grad_output,
                                                      std::array<bool, 2> needed,
                                                      const PointwiseProblem& problem,
                                                      PointwiseFormat format,
                                                      const GuessedGradient& guessed) {
  core::PointwiseCall call = checked_call(problem, guessed.guess);
  const at::Tensor &input = problem.input, &target = problem.target;
  at::Tensor grad_input, grad_target;
  const auto new_gradient = [&](at::ScalarType dtype) {
    return new_pointwise_gradient(problem, format, dtype, grad_output);
  };
  if (needed[0]) grad_input = guessed.guess ? guessed.buffer : new_gradient(input.scalar_type());
  if (needed[1]) {
    // A broadcast target's gradient is summed before it is rounded.
    const bool summed = target.sym_sizes() != input.sym_sizes();
    grad_target = new_gradient(summed ? real_type(target) : target.scalar_type());
  }
  if (!input.is_meta()) {
    run(call, problem, grad_output,
        {{grad_input, call.grad_input}, {grad_target, call.grad_target}});
  }
  if (needed[1]) grad_target = at::sum_to(grad_target, target.sym_sizes()).to(target.scalar_type());
  return {grad_input, grad_target};
}

at::Tensor traced_pointwise_forward(const PointwiseProblem& problem) {
  return pointwise_forward(problem, {direct_loss_type(problem)});
}

std::tuple<at::Tensor, at::Tensor> traced_pointwise_backward(const at::Tensor& grad_output,
                                                             std::array<bool, 2> needed,
                                                             const PointwiseProblem& problem) {
  const auto [grad_input, grad_target] = pointwise_backward(grad_output, needed, problem, {});
  return all_defined(problem.input, grad_input, grad_target);
}

}  // namespace flashloss::ops
