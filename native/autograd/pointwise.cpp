#include "autograd/pointwise.h"

#include "autograd/formulas.h"
#include "autograd/node.h"
#include "ops/pointwise.h"

namespace flashloss::autograd {
namespace {

struct Pointwise {
  PointwiseProblem problem;
  at::ScalarType dtype;

  template <class Self, class Visit>
  static void for_each_member(Self& self, Visit&& visit) {
    // In the order in which stock saves them, since the switch may flip before checkpointing
    // recomputes, and that matches saved tensors by their order.
    auto& [loss, input, target, weight, pos_weight, reduction] = self.problem;
    for (auto* tensor : {&pos_weight, &input, &target, &weight}) visit(*tensor);
    visit(loss);
    visit(reduction);
    visit(self.dtype);
  }

  Inputs inputs() { return {&problem.input, &problem.target}; }

  variable_list forward(const Step& step) {
    return {step.eager ? ops::pointwise_forward(problem, dtype)
                       : dispatch::_pointwise_forward(problem)};
  }

  variable_list backward(const Step& step, const variable_list& upstream) {
    const auto run = step.eager ? ops::pointwise_backward : dispatch::_pointwise_backward;
    const auto [input, target] = run(upstream[0], {step.needed[0], step.needed[1]}, problem);
    return {input, target};
  }

  variable_list formula() const { return {pointwise_formula(problem).to(dtype)}; }
};

}  // namespace

at::Tensor pointwise_loss(const PointwiseProblem& problem, std::optional<at::ScalarType> dtype) {
  ops::check_float("input", problem.input);
  return differentiate(Pointwise{problem, dtype.value_or(ops::real_type(problem.input))})[0];
}

}  // namespace flashloss::autograd
