#include "autograd/pointwise.h"

#include "autograd/formula_parts.h"
#include "autograd/loss.h"
#include "generated/PointwiseLosses.h"
#include "ops/pointwise.h"

namespace flashloss::autograd {
namespace {

using at::Tensor;

Tensor pointwise_formula(const PointwiseProblem& problem) {
  const int functor = ops::check_pointwise(problem);
  const at::ScalarType real =
      problem.target.scalar_type() == at::kDouble ? at::kDouble : ops::real_type(problem.input);
  const Tensor x = problem.input.to(real), y = problem.target.to(real);
  Tensor losses;
  visit_pointwise_loss(functor, [&]<class Functor>(Functor) {
    if constexpr (std::is_same_v<Functor, core::BinaryCrossEntropy>) {
      // Its gradient has a floor of its own, which is not the derivative of the loss's.
      losses = at::binary_cross_entropy(x, y, {}, at::Reduction::None);
    } else {
      const Tensor& pos_weight = problem.pos_weight;
      losses = Functor::template loss<TensorMath>(
          x, y, pos_weight.defined() ? pos_weight.to(real) : TensorMath::of(1));
    }
  });
  return reduce(weighted(problem.weight, losses), problem.reduction);
}

struct Pointwise : LossOf<Pointwise> {
  PointwiseProblem problem;
  at::ScalarType dtype;
  double share_of_mean = 1;  // that a part has

  explicit Pointwise(PointwiseProblem problem = {}, at::ScalarType dtype = at::kFloat)
      : problem(std::move(problem)), dtype(dtype) {}

  // The tensors are in stock's order.
  void visit(Members& members) override {
    members("pos_weight", problem.pos_weight);
    members("input", problem.input);
    members("target", problem.target);
    members("weight", problem.weight);
    members("loss", problem.loss);
    members("reduction", problem.reduction);
    members("dtype", dtype);
  }

  bool saves_as_stock() const override { return true; }

  Inputs inputs() override { return {&problem.input, &problem.target}; }

  Tensors forward(const Step& step) override {
    return {step.eager ? ops::pointwise_forward(problem, dtype)
                       : dispatch::_pointwise_forward(problem)};
  }

  Tensors backward(const Step& step, const Tensors& upstream) override {
    const auto run = step.eager ? ops::pointwise_backward : dispatch::_pointwise_backward;
    const auto [input, target] = run(upstream[0], {step.needed[0], step.needed[1]}, problem);
    return {input, target};
  }

  Tensors formula() const override {
    const Tensor loss = pointwise_formula(problem);
    return {(share_of_mean == 1 ? loss : loss * share_of_mean).to(dtype)};
  }

  int64_t count_parts() const override {
    return parts_for(problem.input.numel(), problem.input.sizes());
  }

  void keep_part(const Part& part, Tensors& upstream) override {
    const int64_t dim = longest_dim(problem.input.sizes()), whole = problem.input.numel();
    for (const auto& member : members().tensors) part.keep(*member.tensor, dim);
    part.keep(upstream[0], dim);
    if (problem.reduction == "mean" && part.count > 1) {
      share_of_mean = double(problem.input.numel()) / double(whole);
    }
  }
};

}  // namespace

Tensor pointwise_loss(const PointwiseProblem& problem, std::optional<at::ScalarType> dtype) {
  ops::check_float("input", problem.input);
  return differentiate(Pointwise(problem, dtype.value_or(ops::real_type(problem.input))))[0];
}

}  // namespace flashloss::autograd
