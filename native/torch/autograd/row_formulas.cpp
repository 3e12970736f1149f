// The formulas of the losses over a softmax.
#include "autograd/cross_entropy.h"
#include "autograd/formula_parts.h"
#include "autograd/head.h"
#include "ops/distillation.h"

namespace flashloss::autograd {
namespace {

// x * factor, without the NaN that an infinite x would give the factor's gradient.
Tensor times_learned(const Tensor& x, const Tensor& factor) {
  const Tensor infinite = x.isinf();
  return at::where(infinite, x * factor.detach(), at::where(infinite, 0, x) * factor);
}

// Autograd's 1 - tanh^2 has no relative accuracy far out, where the slope of a sigmoid has.
Tensor exact_tanh(const Tensor& x) {
  const Tensor sign = x.detach().sign();
  return at::where(x.abs() < 1, x.tanh(), sign * (1 - 2 * (-2 * sign * x).sigmoid()));
}

struct LogSoftmax {
  Tensor argmax, lse, log_probabilities;

  // The greatest class is left out of every sum, so that autograd keeps a confident row's small
  // terms as the kernels do.
  LogSoftmax(const Tensor& logits, const LossOptions& options) {
    Tensor z = logits * options.logit_scale;
    if (options.learned_scale.defined())
      z = times_learned(z, options.learned_scale.to(z.scalar_type()));
    argmax = z.argmax(-1);
    const auto cooled = [&](const Tensor& x) {
      const Tensor& learned = options.learned_temperature;
      if (!learned.defined()) return x / options.temperature;
      // As in the kernels, since no check can wait for a value on the device.
      const Tensor positive = at::where(learned > 0, learned.to(x.scalar_type()), NAN);
      return times_learned(x / options.temperature, positive.reciprocal());
    };
    if (options.softcap) z = exact_tanh(z / *options.softcap) * *options.softcap;
    const Tensor top = argmax.unsqueeze(-1), max = z.gather(-1, top);
    const Tensor is_top = at::arange(z.sym_size(-1), top.options()) == top;
    const Tensor gap = cooled(at::where(is_top, 0, z - max));
    const Tensor log_sum = at::where(is_top, 0, gap.exp()).sum(-1, true).log1p();
    lse = (cooled(max) + log_sum).squeeze(-1);
    log_probabilities = gap - log_sum;
  }
};

// KL(a || b) from log-probabilities, in the terms of core/losses/divergence.h, which are never
// negative.
Tensor relative_entropy(const Tensor& log_a, const Tensor& log_b) {
  const Tensor a = log_a.exp(), b = log_b.exp(), has_mass = a != 0;
  const Tensor apart = at::where(has_mass, log_b - log_a, 0);
  const Tensor is_near = has_mass.logical_and(apart.abs() < 1), near = at::where(is_near, apart, 0);
  return at::where(is_near, a * (near.expm1() - near), b - a - a * apart).sum(-1);
}

Tensor divergence_of(const Tensor& log_p, const Tensor& log_q, double beta) {
  if (beta == 0) return relative_entropy(log_p, log_q);
  if (beta == 1) return relative_entropy(log_q, log_p);
  // Unlike logaddexp, this has derivatives where a class is masked.
  const Tensor top = at::maximum(log_p, log_q).detach(), is_masked = top.isinf();
  const auto share = [&](const Tensor& log_a) {
    return at::where(is_masked, 0, log_a - top).exp();
  };
  const Tensor log_m = top + (share(log_p) * beta + share(log_q) * (1 - beta)).log();
  return relative_entropy(log_p, log_m) * beta + relative_entropy(log_q, log_m) * (1 - beta);
}

}  // namespace

std::vector<Tensor> cross_entropy_formula(const CrossEntropyProblem& problem, bool stats) {
  const ops::CrossEntropyShape shape = ops::check_cross_entropy(problem, {}, stats);
  const LossOptions& options = problem.options;
  const at::ScalarType real = ops::real_type(problem.input);
  Tensor logits = problem.input.movedim(shape.class_dim, -1).to(real);
  std::optional<Targets> targets;
  if (!shape.has_probabilities) {
    targets.emplace(problem.target, shape.samples, options.ignore_index, problem.weight, real);
    logits = at::where(targets->kept.unsqueeze(-1), logits, 0);
  }
  const LogSoftmax softmax(logits, options);
  const Tensor surprise = -softmax.log_probabilities;

  const double smoothing = options.label_smoothing;
  Tensor losses;
  if (targets) {
    losses = weighted(targets->weight * (1 - smoothing), targets->picked(surprise));
  } else {
    const Tensor q = problem.target.movedim(shape.class_dim, -1).to(real) * (1 - smoothing);
    losses = weighted(problem.weight, weighted(q, surprise)).sum(-1);
  }
  if (smoothing != 0) losses = losses + weighted(problem.weight, surprise).mean(-1) * smoothing;
  if (options.z_loss != 0) losses = losses + softmax.lse.square() * options.z_loss;
  losses = weighted(options.sample_weight, losses);
  Tensor divisor = options.normalizer;
  if (targets) {
    losses = targets->masked(losses);
    if (!divisor.defined()) divisor = targets->weight.sum();
  }
  const Tensor loss = reduce(losses, options.reduction, divisor);
  if (!stats) return {loss};
  const Tensor entropy = weighted(softmax.log_probabilities.exp(), surprise).sum(-1);
  return {loss, targets->masked(targets->picked(softmax.log_probabilities)),
          targets->masked(softmax.lse), targets->masked(entropy),
          at::where(targets->kept, softmax.argmax, -1)};
}

Tensors distillation_formula(const DistillationProblem& problem, bool stats) {
  const ops::CrossEntropyShape shape = ops::check_distillation(problem);
  const LossOptions& options = problem.student.options;
  const DivergenceOptions& divergence = problem.divergence;
  const at::ScalarType real = ops::real_type(problem.student.input, problem.teacher);
  const Targets targets(problem.student.target, shape.samples, options.ignore_index, {}, real);
  const auto log_softmax = [&](const Tensor& logits, const LossOptions& scaling) {
    const Tensor rows = logits.movedim(shape.class_dim, -1).to(real);
    return LogSoftmax(at::where(targets.kept.unsqueeze(-1), rows, 0), scaling).log_probabilities;
  };
  const Tensor log_q = log_softmax(problem.student.input, options);
  const Tensor log_p =
      log_softmax(problem.teacher, {.logit_scale = divergence.teacher_logit_scale,
                                    .softcap = divergence.teacher_softcap,
                                    .temperature = options.temperature,
                                    .learned_temperature = options.learned_temperature});
  const Tensor divergences = targets.masked(divergence_of(log_p, log_q, divergence.beta));
  Tensor losses = divergences;
  if (divergence.target_weight != 0) {
    const Tensor hard =
        log_softmax(problem.student.input, {.logit_scale = options.logit_scale,
                                            .softcap = options.softcap,
                                            .learned_scale = options.learned_scale});
    losses = losses - targets.picked(hard) * divergence.target_weight;
  }
  const Tensor loss =
      reduce(targets.masked(weighted(options.sample_weight, losses)), options.reduction,
             options.normalizer.defined() ? options.normalizer : targets.weight.sum());
  if (!stats) return {loss};
  return {loss, divergences, targets.masked(weighted(log_q.exp(), -log_q).sum(-1))};
}

Tensor picks_formula(const CrossEntropyProblem& problem, const Tensor& index) {
  ops::check_cross_entropy(problem);
  const Tensor has_picks = (problem.target >= 0).unsqueeze(-1);
  const LogSoftmax softmax(at::where(has_picks, problem.input.to(ops::real_type(problem.input)), 0),
                           problem.options);
  return at::where(index >= 0, softmax.log_probabilities.gather(-1, index.clamp_min(0)), 0);
}

}  // namespace flashloss::autograd
