#include "ops/head/half_scale.h"

#include <ATen/ATen.h>

#include "ops/binding.h"

namespace flashloss::ops {
namespace {

using at::Tensor;

class Bounds {
 public:
  explicit Bounds(const Head& head)
      : head_(head), problem_(head.problem), options_(head.problem.options) {}

  // The magnitudes in float64, or `absent` for an undefined tensor.
  Tensor of(const Tensor& tensor, double absent) const {
    return signed_value(tensor, absent).abs();
  }

  Tensor scale() const { return signed_value(options_.learned_scale, 1) * options_.logit_scale; }
  Tensor temperature() const { return of(options_.learned_temperature, 1) * options_.temperature; }

  // Of each token's log-sum-exp, which lies within log(classes) of its greatest z. That in turn
  // lies within the product of the lengths of the vectors from the greatest bias.
  Tensor lse() const {
    Tensor logit = of({}, 0);
    if (problem_.linear_weight.size(0) > 0) {
      const auto lengths = [](const Tensor& rows) {
        return at::linalg_vector_norm(rows, 2, {-1}, false, at::kFloat);
      };
      logit = lengths(problem_.input).to(at::kDouble) * lengths(problem_.linear_weight).max() *
              scale().abs();
      if (problem_.linear_bias.defined())
        logit = logit + (signed_value(problem_.linear_bias, 0) * scale()).max().abs();
    }
    if (options_.softcap) logit = logit.clamp_max(*options_.softcap);
    // A shard's own logits bound the product of its softmax and the whole row's log-sum-exp.
    return logit.nan_to_num({}, 0, 0) / temperature() + std::log(double(total_classes(head_))) + 1;
  }

 private:
  Tensor signed_value(const Tensor& tensor, double absent) const {
    const at::TensorOptions wide = problem_.input.options().dtype(at::kDouble);
    return tensor.defined() ? on_device(tensor, wide.device()).to(at::kDouble)
                            : at::full({}, absent, wide);
  }

  const Head& head_;
  const LinearProblem& problem_;
  const LossOptions& options_;
};

}  // namespace

Tensor half_gradient_scale(const Head& head, const CrossEntropyUpstream& upstream) {
  // p * |log p + entropy| stays under the logarithm of any vocabulary.
  constexpr double kAim = 4096, kLargeSurprise = 16;
  const LinearProblem& problem = head.problem;
  const LossOptions& options = problem.options;
  const Bounds bound(head);
  if (problem.target.numel() == 0) return bound.of({}, 1);
  // Token by token, since a huge weight on an ignored token or an unused class must not count.
  const Tensor target = problem.target.to(at::kLong);
  Tensor of_loss = bound.of(problem.weight, 1);
  if (problem.weight.defined()) {
    of_loss = of_loss.take(target.clamp(0, of_loss.size(0) - 1)) +
              of_loss.mean() * options.label_smoothing;
  }
  if (options.z_loss != 0) of_loss = of_loss + 2 * options.z_loss * bound.lse();
  const Tensor per_token =
      bound.of(upstream.grad_loss, 0) * bound.of(options.sample_weight, 1) * of_loss +
      bound.of(upstream.grad_logprob, 0) + bound.of(upstream.grad_lse, 0) +
      kLargeSurprise * bound.of(upstream.grad_entropy, 0);
  const Tensor largest = at::where(target != options.ignore_index, per_token, 0).max() *
                         bound.scale().abs() / bound.temperature();
  return (kAim / largest).log2().floor().nan_to_num(0, 0, 0).clamp(-100, 100).exp2();
}

}  // namespace flashloss::ops
