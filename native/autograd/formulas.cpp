#include "autograd/formulas.h"

#include <ATen/ATen.h>

#include "generated/PointwiseLosses.h"
#include "ops/linear_cross_entropy.h"
#include "ops/nll.h"
#include "ops/pointwise.h"

namespace flashloss::autograd {
namespace {

using at::Tensor;

struct TensorMath {
  using Value = Tensor;
  // float32, which a float64 operand promotes, and not the other way round.
  static Tensor of(double x) { return at::scalar_tensor(x, at::kFloat); }
  static Tensor select(const Tensor& condition, const Tensor& a, const Tensor& b) {
    // `where` would copy a constant to the device, and wait for the stream.
    const auto near = [&](const Tensor& x) {
      const c10::Device device = condition.device();
      return x.device() == device ? x : x + at::zeros({}, x.options().device(device));
    };
    return at::where(condition, near(a), near(b));
  }
  static Tensor abs(const Tensor& x) { return x.abs(); }
  static Tensor fma(const Tensor& a, const Tensor& b, const Tensor& c) { return a * b + c; }
  static Tensor divide(const Tensor& a, const Tensor& b) { return a / b; }
  static Tensor exp(const Tensor& x) { return x.exp(); }
  static Tensor log(const Tensor& x) { return x.log(); }
  static Tensor log1p(const Tensor& x) { return x.log1p(); }
  static Tensor tanh(const Tensor& x) { return x.tanh(); }
};

// An absent weight is 1.
Tensor weighted(const Tensor& weight, const Tensor& loss) {
  return weight.defined() ? core::weighted<TensorMath>(weight.to(loss.scalar_type()), loss) : loss;
}

struct Targets {
  Tensor kept;
  Tensor index;   // 0 where ignored
  Tensor weight;  // likewise

  Targets(const Tensor& target, const ops::Shape& samples, int64_t ignore_index,
          const Tensor& class_weight, at::ScalarType real) {
    const Tensor wide = target.to(at::kLong).reshape_symint(samples);
    kept = wide != ignore_index;
    index = masked(wide);
    weight = class_weight.defined()
                 ? masked(class_weight.to(real).gather(0, index.flatten()).view_as(index))
                 : kept.to(real);
  }

  Tensor masked(const Tensor& values) const { return at::where(kept, values, 0); }

  // From rows whose classes come last.
  Tensor picked(const Tensor& rows) const {
    return rows.gather(-1, index.unsqueeze(-1)).squeeze(-1);
  }
};

// An absent divisor is the number of losses.
Tensor reduce(const Tensor& losses, const std::string& reduction, const Tensor& divisor = {}) {
  if (reduction == "none") return losses;
  if (reduction == "sum") return losses.sum();
  return divisor.defined() ? losses.sum() / divisor.to(losses.scalar_type()) : losses.mean();
}

struct LogSoftmax {
  Tensor argmax, lse, log_probabilities;

  // The greatest class is left out of every sum, so that autograd keeps a confident row's small
  // terms as the kernels do.
  LogSoftmax(const Tensor& logits, const LossOptions& options) {
    Tensor z = logits * options.logit_scale;
    argmax = z.argmax(-1);
    if (options.softcap) z = (z / *options.softcap).tanh() * *options.softcap;
    const Tensor top = argmax.unsqueeze(-1), max = z.gather(-1, top);
    const Tensor is_top = at::arange(z.sym_size(-1), top.options()) == top;
    const Tensor gap = at::where(is_top, 0, z - max) / options.temperature;
    const Tensor log_sum = at::where(is_top, 0, gap.exp()).sum(-1, true).log1p();
    lse = (max / options.temperature + log_sum).squeeze(-1);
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

std::vector<Tensor> linear_formula(const LinearProblem& problem, bool stats) {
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

Tensor nll_formula(const NllProblem& problem) {
  const Tensor& input = problem.input;
  const at::ScalarType real = ops::real_type(input);
  const Targets targets(problem.target, ops::check_nll(problem), problem.ignore_index,
                        problem.weight, real);
  const Tensor picked = targets.picked(input.movedim(ops::nll_class_dim(input), -1)).to(real);
  return reduce(targets.masked(weighted(targets.weight, -targets.masked(picked))),
                problem.reduction, targets.weight.sum());
}

Tensor pointwise_formula(const PointwiseProblem& problem) {
  const int functor = ops::check_pointwise(problem);
  const at::ScalarType real =
      problem.target.scalar_type() == at::kDouble ? at::kDouble : ops::real_type(problem.input);
  const Tensor x = problem.input.to(real), y = problem.target.to(real);
  Tensor losses;
  visit_pointwise_loss(functor, [&]<class Loss>(Loss) {
    if constexpr (std::is_same_v<Loss, core::BinaryCrossEntropy>) {
      // Its gradient has a floor of its own, which is not the derivative of the loss's.
      losses = at::binary_cross_entropy(x, y, {}, at::Reduction::None);
    } else {
      const Tensor& pos_weight = problem.pos_weight;
      losses = Loss::template loss<TensorMath>(
          x, y, pos_weight.defined() ? pos_weight.to(real) : TensorMath::of(1));
    }
  });
  return reduce(weighted(problem.weight, losses), problem.reduction);
}

}  // namespace flashloss::autograd
