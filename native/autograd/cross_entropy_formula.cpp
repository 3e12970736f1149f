#include "autograd/cross_entropy.h"
#include "autograd/formula_parts.h"
#include "autograd/head.h"
#include "ops/cross_entropy.h"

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
      return learned.defined()
                 ? times_learned(x / options.temperature, learned.to(x.scalar_type()).reciprocal())
                 : x / options.temperature;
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

Tensor picks_formula(const CrossEntropyProblem& problem, const Tensor& index) {
  ops::check_cross_entropy(problem);
  const Tensor has_picks = (problem.target >= 0).unsqueeze(-1);
  const LogSoftmax softmax(at::where(has_picks, problem.input.to(ops::real_type(problem.input)), 0),
                           problem.options);
  return at::where(index >= 0, softmax.log_probabilities.gather(-1, index.clamp_min(0)), 0);
}

}  // namespace flashloss::autograd
