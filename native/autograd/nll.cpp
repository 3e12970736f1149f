#include "autograd/formulas.h"
#include "autograd/node.h"

namespace flashloss::autograd {
namespace {

struct Nll {
  NllProblem problem;
  at::Tensor total_weight;

  template <class Self, class Visit>
  static void for_each_member(Self& self, Visit&& visit) {
    NllProblem::for_each_member(self.problem, visit);
    visit(self.total_weight);
  }

  Inputs inputs() { return {&problem.input}; }

  variable_list forward(const Step&) {
    at::Tensor loss;
    std::tie(loss, total_weight) = dispatch::_nll_loss_forward(problem);
    return {loss};
  }

  variable_list backward(const Step&, const variable_list& upstream) {
    return {dispatch::_nll_loss_backward(upstream[0], total_weight, problem)};
  }

  variable_list formula() const { return {nll_formula(problem)}; }
};

}  // namespace

at::Tensor nll_loss(const NllProblem& problem) { return differentiate(Nll{problem})[0]; }

}  // namespace flashloss::autograd
