#include "ops/nll.h"

#include "autograd/formula_parts.h"
#include "autograd/loss.h"

namespace flashloss::autograd {
namespace {

struct Nll : LossOf<Nll> {
  NllProblem problem;
  at::Tensor total_weight;

  explicit Nll(NllProblem problem = {}) : problem(std::move(problem)) {}

  void visit(Members& members) override {
    NllProblem::for_each_member(problem, members);
    members("total weight", total_weight);
  }

  Inputs inputs() override { return {&problem.input}; }

  bool reads(const at::Tensor& member) const override { return &member != &problem.input; }

  Tensors forward(const Step&) override {
    problem.target = problem.target.contiguous();  // the kernel needs this copy, and stock saves it
    at::Tensor loss;
    std::tie(loss, total_weight) = dispatch::_nll_loss_forward(problem);
    return {loss};
  }

  Tensors backward(const Step&, const Tensors& upstream) override {
    return {dispatch::_nll_loss_backward(upstream[0], total_weight, problem)};
  }

  Tensors formula() const override {
    const at::Tensor& input = problem.input;
    const at::ScalarType real = ops::real_type(input);
    const Targets targets(problem.target, ops::check_nll(problem), problem.ignore_index,
                          problem.weight, real);
    const at::Tensor picked = targets.picked(input.movedim(ops::nll_class_dim(input), -1)).to(real);
    return {reduce(targets.masked(weighted(targets.weight, -targets.masked(picked))),
                   problem.reduction, targets.weight.sum())};
  }
};

}  // namespace

at::Tensor nll_loss(const NllProblem& problem) { return differentiate(Nll(problem))[0]; }

}  // namespace flashloss::autograd
