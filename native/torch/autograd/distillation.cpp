// Distillation under autograd, from logits and from two heads.
#include <ATen/ATen.h>
#include <c10/util/hash.h>

#include "autograd/cross_entropy.h"
#include "autograd/guess.h"
#include "autograd/head.h"
#include "core/base/tuning.h"
#include "ops/distillation.h"

namespace flashloss::autograd {
namespace {

using at::Tensor;
using Triple = std::tuple<Tensor, Tensor, Tensor>;

std::optional<Tensor> if_defined(const Tensor& tensor) {
  return tensor.defined() ? std::optional(tensor) : std::nullopt;
}

// The gradient of a learned scale or temperature comes from the formula.
struct Distillation : LossOf<Distillation> {
  DistillationProblem problem;
  bool stats;
  Tensor summaries, divisor;

  explicit Distillation(DistillationProblem problem = {}, bool stats = false)
      : problem(std::move(problem)), stats(stats) {}

  void visit(Members& members) override {
    DistillationProblem::for_each_member(problem, members);
    members("stats", stats);
    members("summaries", summaries);
    members("divisor", divisor);
  }

  Inputs inputs() override { return {&problem.student.input}; }

  Tensors forward(const Step& step) override {
    const bool for_backward = step.needed.any(), saves = for_backward && saves_summaries();
    ops::DistillationResult result;
    if (step.eager) {
      GradientGuess guess;
      if (for_backward && is_reduced()) guess = GradientGuess::make(step, input(), kind());
      result = ops::run_distillation(problem, {.loss = true,
                                               .stats = stats,
                                               .summaries = saves,
                                               .divisor = for_backward,
                                               .gradient = bool(guess.for_kernel),
                                               .guess = guess.for_kernel});
      guess.gradient = result.gradient;
      early = guess.as_early_work();
    } else {
      std::tie(result.loss, result.divergence, result.entropy, result.summaries, result.divisor) =
          dispatch::_distillation_forward(saves, stats, problem);
      if (!stats) result.entropy = Tensor();
    }
    if (saves) summaries = result.summaries;
    if (problem.student.options.reduction == "mean") divisor = result.divisor;
    return result.outputs();
  }

  Tensors backward(const Step& step, const Tensors& gradients) override {
    const RowUpstream upstream = upstream_of(gradients);
    if (!step.eager) {
      return {dispatch::_distillation_backward(upstream, if_defined(summaries), if_defined(divisor),
                                               problem)};
    }
    GradientGuess guess = GradientGuess::take(step, early, kind());
    // The guess was that the statistics would only be looked at. Its memory still serves.
    if (upstream.grad_divergence.defined() || upstream.grad_entropy.defined())
      guess.for_kernel = {};
    return {ops::run_distillation(problem, {.gradient = true,
                                            .gradient_buffer = guess.gradient,
                                            .upstream = upstream,
                                            .guess = guess.for_kernel,
                                            .known_summaries = summaries,
                                            .known_divisor = divisor,
                                            .targets_checked = true})
                .gradient};
  }

  Tensors formula() const override { return distillation_formula(problem, stats); }

  int64_t count_parts() const override { return parts_for(input().numel(), samples()); }

  void keep_part(const Part& part, Tensors& upstream) override {
    const int64_t dim = longest_dim(samples());
    const int64_t with_classes = dim + input().dim() - 1 < class_dim() ? dim - 1 : dim;
    part.keep(problem.student.input, with_classes);
    part.keep(problem.teacher, with_classes);
    part.keep(problem.student.target, dim);
    keep_part_of_samples(part, dim, problem.student.options, divisor, upstream);
  }

 private:
  const Tensor& input() const { return problem.student.input; }
  int64_t class_dim() const { return ops::class_dim_of(problem.student); }
  bool is_reduced() const { return problem.student.options.reduction != "none"; }
  at::DimVector samples() const { return samples_of(problem.student); }

  // Either answer is right, so a symbolic size needs no guard.
  bool saves_summaries() const {
    const c10::SymInt row_bytes = input().sym_size(class_dim()) *
                                  int64_t(input().element_size() + problem.teacher.element_size());
    return !TORCH_STATICALLY_KNOWN_TRUE(row_bytes.sym_lt(kSummarizedRowBytes));
  }

  size_t kind() const {
    return c10::get_hash(input().size(class_dim()), int(input().scalar_type()),
                         problem.student.options.reduction == "mean", problem.divergence.beta);
  }
};

// Dropping a gradient that the caller expects would be silent, so it is refused. It is not
// detached, since torch.func's wrappers can hide that it needs one; the formula then gives the true
// gradient.
const Tensor& constant(const char* name, const Tensor& tensor) {
  TORCH_CHECK_VALUE(!needs_gradient(tensor) && !has_tangent(tensor), "flashloss: ", name,
                    " requires grad, but the teacher gets no gradient. Pass ", name,
                    ".detach(), or freeze the teacher and run it under torch.no_grad()");
  return tensor;
}

LossOptions loss_options(const DistillationOptions& given) {
  LossOptions options = loss_options_with(given.scaling);
  options.reduction = given.reduction;
  options.sample_weight = given.sample_weight;
  options.normalizer = given.normalizer;
  return options;
}

Tensors from_logits(const Tensor& input, const Tensor& teacher, int64_t dim,
                    const DistillationOptions& given, bool stats) {
  DistillationProblem problem{{.input = input, .options = loss_options(given), .dim = dim},
                              constant("teacher", teacher),
                              given.divergence};
  CrossEntropyProblem& student = problem.student;
  student.target = ops::target_of(given, ops::sample_shape(input, ops::class_dim_of(student)),
                                  input, student.options);
  ops::check_distillation(problem);
  return differentiate(Distillation(std::move(problem), stats));
}

Tensors distillation_of_head(const Head& head, const CrossEntropyProblem& rows,
                             LogitsOf logits_of) {
  const auto& [hidden, weight, bias, divergence] = head.teacher;
  return distillation_formula({rows, logits_of(hidden, weight, bias), divergence}, head.stats);
}

Tensors from_heads(const TwoHeads& heads, const DistillationOptions& given, bool stats) {
  const Tensor& input = heads.input;
  TORCH_CHECK_VALUE(input.dim() > 0, "flashloss: input needs a hidden dimension, but is a scalar");
  LossOptions options = loss_options(given);
  const Tensor target =
      ops::target_of(given, ops::sample_shape(input, input.dim() - 1), input, options);
  return run_head({.problem = {.input = input,
                               .linear_weight = heads.linear_weight,
                               .target = target,
                               .linear_bias = heads.linear_bias,
                               .chunks = {heads.chunk_size, heads.logits_dtype},
                               .options = options},
                   .teacher = {constant("teacher_input", heads.teacher_input),
                               constant("teacher_weight", heads.teacher_weight),
                               constant("teacher_bias", heads.teacher_bias), given.divergence},
                   .stats = stats},
                  distillation_of_head);
}

Triple as_triple(const Tensors& outputs) { return {outputs[0], outputs[1], outputs[2]}; }

}  // namespace

Tensor distillation_loss(const Tensor& input, const Tensor& teacher, int64_t dim,
                         const DistillationOptions& options) {
  return from_logits(input, teacher, dim, options, false)[0];
}

Triple distillation_loss_with_stats(const Tensor& input, const Tensor& teacher, int64_t dim,
                                    const DistillationOptions& options) {
  return as_triple(from_logits(input, teacher, dim, options, true));
}

Tensor linear_distillation_loss(const TwoHeads& heads, const DistillationOptions& options) {
  return from_heads(heads, options, false)[0];
}

Triple linear_distillation_loss_with_stats(const TwoHeads& heads,
                                           const DistillationOptions& options) {
  return as_triple(from_heads(heads, options, true));
}

}  // namespace flashloss::autograd
