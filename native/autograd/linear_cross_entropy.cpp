// Linear + cross entropy under autograd. A reduced loss has one upstream value, so its forward sums
// the gradients and its backward only scales them. Anything else computes the logits again.
#include "ops/linear_cross_entropy.h"

#include <ATen/ATen.h>
#include <ATen/autocast_mode.h>

#include "autograd/cross_entropy.h"
#include "autograd/formula_parts.h"

namespace flashloss::autograd {
namespace {

struct LinearCrossEntropy : LossOf<LinearCrossEntropy> {
  LinearProblem problem;
  bool stats = false;

  void visit(Members& members) override {
    LinearProblem::for_each_member(problem, members);
    members("stats", stats);
  }

  Inputs inputs() override {
    return {&problem.input, &problem.linear_weight, &problem.linear_bias};
  }

  bool reads(const Tensor&) const override { return early.tensors.empty(); }

  Tensors forward(const Step& step) override {
    problem.target = problem.target.contiguous();
    const bool sums_early = step.may_work_early && !stats && problem.options.reduction != "none";
    ops::CrossEntropyResult result;
    Tensors sums(4);
    std::tie(result.loss, result.logprob, result.lse, result.entropy, result.argmax, sums[0],
             sums[1], sums[2], sums[3]) =
        dispatch::_linear_cross_entropy_forward(stats, needed_in(sums_early ? step : Step()),
                                                problem);
    if (sums_early) early.tensors = sums;
    return outputs_of(result, stats);
  }

  Tensors backward(const Step& step, const Tensors& upstream) override {
    Tensors sums = early.tensors;
    const bool may_overwrite = sums.empty() || (!step.is_retained() && step.claim_early_work());
    if (sums.empty()) {
      sums.resize(4);
      std::tie(sums[0], sums[1], sums[2], sums[3]) =
          dispatch::_linear_cross_entropy_backward(upstream_of(upstream), needed_in(step), problem);
    } else {
      sums[3] = sums[3] * upstream[0];
    }
    Tensors gradients(3);
    for (size_t i = 0; i < gradients.size(); ++i) {
      if (!step.needed[i]) continue;
      const at::ScalarType dtype = inputs()[i]->scalar_type();
      // The factor has a dimension, so the product is taken in its precision and rounded once.
      gradients[i] = step.eager ? ops::finish_gradient(sums[i], sums[3], dtype, may_overwrite)
                                : (sums[i] * sums[3]).to(dtype);
    }
    return gradients;
  }

  Tensors formula() const override {
    const Targets targets(problem.target, ops::check_linear(problem).samples,
                          problem.options.ignore_index, {}, at::kFloat);
    const at::ScalarType dtype = problem.input.scalar_type();
    const Tensor& bias = problem.linear_bias;
    const Tensor logits =
        at::linear(at::where(targets.kept.unsqueeze(-1), problem.input, 0),
                   problem.linear_weight.to(dtype), bias.defined() ? bias.to(dtype) : bias);
    return cross_entropy_formula({logits, problem.target, problem.weight, problem.options, -1},
                                 stats);
  }

 private:
  static std::array<bool, 3> needed_in(const Step& step) {
    return {step.needed[0], step.needed[1], step.needed[2]};
  }
};

Tensors run(LinearProblem problem, bool stats) {
  at::Tensor& input = problem.input;
  const c10::DeviceType device = input.device().type();
  const bool autocasts = at::autocast::is_autocast_available(device) &&
                         at::autocast::is_autocast_enabled(device) &&
                         at::autocast::is_eligible(input, device);
  // The weight and bias are cast beneath autograd, so that their gradients are not rounded twice.
  if (autocasts) input = input.to(at::autocast::get_autocast_dtype(device));
  const auto check_dtype = [&](const char* name, const at::Tensor& tensor) {
    TORCH_CHECK(!tensor.defined() || tensor.scalar_type() == input.scalar_type() ||
                    (autocasts && tensor.scalar_type() != at::kDouble),
                "flashloss: ", name, " must have the input's dtype, ", input.scalar_type(),
                ", but got ", tensor.scalar_type());
  };
  ops::check_float("input", input);
  check_dtype("linear_weight", problem.linear_weight);
  check_dtype("linear_bias", problem.linear_bias);
  LinearCrossEntropy loss;
  loss.problem = std::move(problem);
  loss.stats = stats;
  return differentiate(std::move(loss));
}

}  // namespace

at::Tensor linear_cross_entropy(const LinearProblem& problem) { return run(problem, false)[0]; }

StatsTuple linear_cross_entropy_with_stats(const LinearProblem& problem) {
  return as_tuple(run(problem, true));
}

}  // namespace flashloss::autograd
