// Linear + cross entropy under autograd. A reduced loss has one upstream value, so its forward sums
// the gradients and its backward only scales them. Anything else computes the logits again.
#include "ops/linear_cross_entropy.h"

#include <ATen/ATen.h>
#include <ATen/autocast_mode.h>

#include "autograd/cross_entropy.h"
#include "autograd/formulas.h"
#include "autograd/node.h"

namespace flashloss::autograd {
namespace {

struct LinearCrossEntropy {
  LinearProblem problem;
  bool stats = false;

  std::array<at::Tensor, 3> sums;
  at::Tensor factor;

  template <class Self, class Visit>
  static void for_each_member(Self& self, Visit&& visit) {
    LinearProblem::for_each_member(self.problem, visit);
    visit(self.stats);
    for (auto& sum : self.sums) visit(sum);
    visit(self.factor);
  }

  Inputs inputs() {
    Inputs tensors{&problem.input, &problem.linear_weight};
    if (problem.linear_bias.defined()) tensors.push_back(&problem.linear_bias);
    return tensors;
  }

  variable_list forward(const Step& step) {
    ops::CrossEntropyResult result;
    std::tie(result.loss, result.logprob, result.lse, result.entropy, result.argmax, sums[0],
             sums[1], sums[2], factor) =
        dispatch::_linear_cross_entropy_forward(
            stats, sums_in_forward() ? step.needed : Step().needed, problem);
    return outputs_of(result, stats);
  }

  variable_list backward(const Step& step, const variable_list& upstream) {
    if (sums_in_forward()) {
      factor = factor * upstream[0];
    } else {
      std::tie(sums[0], sums[1], sums[2], factor) =
          dispatch::_linear_cross_entropy_backward(upstream_of(upstream), step.needed, problem);
    }
    const Inputs tensors = inputs();
    variable_list gradients(tensors.size());
    for (size_t i = 0; i < tensors.size(); ++i) {
      if (step.needed[i]) gradients[i] = finish(sums[i], tensors[i]->scalar_type(), step.eager);
    }
    return gradients;
  }

  variable_list formula() const { return linear_formula(problem, stats); }

 private:
  bool sums_in_forward() const { return !stats && problem.options.reduction != "none"; }

  // The factor has a dimension, so the product is taken in its precision and rounded once.
  at::Tensor finish(const at::Tensor& sum, at::ScalarType dtype, bool eager) const {
    return eager ? ops::finish_gradient(sum, factor, dtype, is_spare(sum))
                 : (sum * factor).to(dtype);
  }
};

variable_list run(LinearProblem problem, bool stats) {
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
  return differentiate(LinearCrossEntropy{std::move(problem), stats});
}

}  // namespace

at::Tensor linear_cross_entropy(const LinearProblem& problem) { return run(problem, false)[0]; }

StatsTuple linear_cross_entropy_with_stats(const LinearProblem& problem) {
  return as_tuple(run(problem, true));
}

}  // namespace flashloss::autograd
