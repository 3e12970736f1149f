// Cross entropy that holds what stock holds: one tensor of the logits' size, which is its own. That
// tensor is the gradient for a guessed upstream value, and the backward only has to rescale it.
#include <cfloat>

#include "autograd/cross_entropy.h"
#include "autograd/formula_parts.h"
#include "autograd/guess.h"
#include "ops/cross_entropy.h"
#include "ops/held_gradient.h"

namespace flashloss::autograd {
namespace {

struct HeldCrossEntropy : LossOf<HeldCrossEntropy> {
  CrossEntropyProblem problem;  // whose input stands in for the logits, and holds the gradient
  Tensor held_for;              // a core::HeldFor
  std::optional<at::ScalarType> dtype;
  Tensor logits;  // for the forward alone

  void visit(Members& members) override {
    CrossEntropyProblem::for_each_member(problem, members);
    members("guess", held_for);
    members("dtype", dtype);
  }

  Inputs inputs() override { return {&problem.input}; }

  Tensors forward(const Step& step) override {
    keep_the_kernels_copies(problem);
    // The last bit depends on the guess, and a resumed run has no history to guess from.
    if (problem.options.reduction != "none" && is_worth_guessing(step, logits) &&
        !at::globalContext().deterministicAlgorithms()) {
      early.history_slot = next_history_slot(kind_of(problem));
    }
    CrossEntropyProblem of_logits = problem;
    of_logits.input = logits;
    held_for = ops::new_held_for(logits);
    return {ops::write_held_gradient(of_logits, dtype, problem.input, held_for, early.history_slot,
                                     !step.may_work_early)};
  }

  Tensors backward(const Step& step, const Tensors& upstream) override {
    if (!step.eager) return {dispatch::_rescale_held_gradient(upstream[0], held_for, problem)};
    note_backward_of(kind_of(problem));
    return {ops::rescale_held_gradient(upstream[0], held_for, problem,
                                       step.claim_to_overwrite(problem.input), early.history_slot)};
  }

  // The loss ignores a row's offset, so log-probabilities have the logits' derivatives.
  Tensors formula() const override {
    const Tensor held = problem.input.to(ops::real_type(problem.input));
    const Tensor mass = probabilities_from(held.detach());
    const double tiny = held.scalar_type() == at::kDouble ? DBL_MIN : FLT_MIN;
    CrossEntropyProblem of_logarithms = problem;
    of_logarithms.input = (held - held.detach()) + mass.abs().clamp_min(tiny).log();
    const Tensor loss = cross_entropy_formula(of_logarithms, false)[0];
    return {dtype ? loss.to(*dtype) : loss};
  }

  int64_t count_parts() const override {
    return parts_for(problem.input.numel(), samples_of(problem));
  }

  void keep_part(const Part& part, Tensors& upstream) override {
    keep_part_of_rows(part, problem, problem.options.reduction == "mean" ? divisor() : Tensor(),
                      upstream);
  }

 private:
  Tensor guess() const { return held_for.contiguous().view(at::kDouble)[0]; }
  Tensor divisor() const { return held_for.contiguous().view(at::kDouble)[-1]; }

  // Each row's softmax, times the sum of its targets: the gradient is a multiple of that, less the
  // targets.
  Tensor probabilities_from(const Tensor& held) const {
    const ops::CrossEntropyShape shape = ops::check_cross_entropy(problem);
    const at::ScalarType real = held.scalar_type();
    const Tensor rows = held.movedim(shape.class_dim, -1);
    Tensor factor = guess() / divisor(), targets, is_target;
    if (shape.has_probabilities) {
      targets = problem.target.movedim(shape.class_dim, -1).to(real);
    } else {
      const Targets indices(problem.target, shape.samples, problem.options.ignore_index,
                            problem.weight, real);
      const Tensor index = indices.index.unsqueeze(-1);
      is_target = at::arange(rows.sym_size(-1), index.options()) == index;
      targets = is_target.to(real);
      factor = factor * indices.weight.unsqueeze(-1);
    }
    if (const double smoothing = problem.options.label_smoothing; smoothing != 0) {
      targets = targets * (1 - smoothing) + at::full_like(factor, smoothing) / rows.sym_size(-1);
    }
    const Tensor has_gradient = (factor != 0) & factor.isfinite();
    Tensor mass = rows / at::where(has_gradient, factor, 1) + targets;
    if (is_target.defined()) {  // whose entry is near -1, and so has lost the most
      mass = at::where(is_target, 1 - mass.masked_fill(is_target, 0).sum(-1, true), mass);
    }
    return mass.movedim(-1, shape.class_dim);
  }
};

}  // namespace

Tensor cross_entropy_like_stock(const CrossEntropyProblem& problem,
                                std::optional<at::ScalarType> dtype) {
  bool is_eager = thread_is_unwatched(), learns_more = false;
  CrossEntropyProblem::for_each_member(
      problem, [&]<class Member>(const char*, const Member& member) {
        if constexpr (std::is_same_v<Member, Tensor>) {
          is_eager &= is_ordinary(member) && !has_tangent(member);
          learns_more |= &member != &problem.input && needs_gradient(member);
        }
      });
  if (!is_eager || !(needs_gradient(problem.input) || learns_more)) {
    return cross_entropy_as(problem, dtype, false);
  }
  ops::check_float("input", problem.input);
  if (learns_more || !ops::gradient_suffices(problem))
    return cross_entropy_as(problem, dtype, true);
  HeldCrossEntropy loss;
  loss.problem = problem;
  loss.problem.input = stand_in(problem.input, ops::new_held_gradient(problem));
  loss.dtype = dtype;
  loss.logits = problem.input;
  return differentiate(std::move(loss))[0];
}

Tensor cross_entropy_holding_gradient(const CrossEntropyProblem& problem) {
  return cross_entropy_like_stock(problem, {});
}

}  // namespace flashloss::autograd
