#include "head/gradient_scale.h"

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

  // Of each token's log-sum-exp, which lies within log(classes) of its greatest z. A shard's own
  // logits bound the product of its softmax and the whole row's log-sum-exp.
  Tensor lse() const {
    return z(problem_.input, problem_.linear_weight,
             signed_value(problem_.linear_bias, 0) * scale(), scale(), options_.softcap) +
           std::log(double(total_classes(head_))) + 1;
  }

  // Of a divergence's gradient for z. Reverse KL's grows with the teacher's surprise at the classes
  // to which the student gives mass.
  Tensor divergence_slope() const {
    const auto& [hidden, weight, bias, divergence] = head_.teacher;
    if (divergence.beta != 1) return of({}, 1);
    const Tensor teacher_scale = signed_value({}, divergence.teacher_logit_scale);
    Tensor bias_surprise = below_greatest(bias, teacher_scale);
    if (problem_.linear_bias.defined() && !options_.softcap) {
      // A bias can mask a class with a finite value too.
      constexpr double kUnderflowNats = 104;
      const Tensor reach =
          2 * z(problem_.input, problem_.linear_weight, of({}, 0), scale(), {}).max() +
          kUnderflowNats;
      const Tensor has_mass = below_greatest(problem_.linear_bias, scale()) / temperature() < reach;
      bias_surprise = at::where(has_mass, bias_surprise, 0);
    }
    return z(hidden, weight, bias_surprise, teacher_scale, divergence.teacher_softcap) + 1;
  }

 private:
  Tensor below_greatest(const Tensor& bias, const Tensor& scale) const {
    const Tensor scaled = signed_value(bias, 0) * scale;
    return scaled.max() - scaled;
  }

  // A token's greatest z lies within the product of the vectors' lengths from the greatest bias.
  Tensor z(const Tensor& hidden, const Tensor& weight, const Tensor& scaled_bias,
           const Tensor& scale, std::optional<double> softcap) const {
    if (weight.size(0) == 0) return of({}, 0);
    const auto lengths = [](const Tensor& rows) {
      return at::linalg_vector_norm(rows, 2, {-1}, false, real_type(rows));
    };
    Tensor logit = lengths(hidden).to(at::kDouble) * lengths(weight).max() * scale.abs() +
                   scaled_bias.max().abs();
    if (softcap) logit = logit.clamp_max(*softcap);
    return logit.nan_to_num({}, 0, 0) / temperature();
  }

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

Tensor gradient_scale(const Head& head, const RowUpstream& upstream) {
  // p * |log p + entropy| stays under the logarithm of any vocabulary.
  constexpr double kHalfAim = 4096, kLargeSurprise = 16;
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
  Tensor through_divergence = bound.of(upstream.grad_divergence, 0);
  if (distills(head)) {
    const Tensor slope = bound.divergence_slope();
    through_divergence = through_divergence * slope;
    of_loss = slope + head.teacher.divergence.target_weight * bound.temperature();
  }
  const Tensor per_token =
      through_divergence +
      bound.of(upstream.grad_loss, 0) * bound.of(options.sample_weight, 1) * of_loss +
      bound.of(upstream.grad_logprob, 0) + bound.of(upstream.grad_lse, 0) +
      kLargeSurprise * bound.of(upstream.grad_entropy, 0);
  const Tensor largest = at::where(target != options.ignore_index, per_token, 0).max() *
                         bound.scale().abs() / bound.temperature();
  // A wider dtype is lowered only to leave room for the sums, or other tokens would underflow.
  const Tensor aim =
      problem.input.scalar_type() == at::kHalf ? bound.of({}, kHalfAim) : largest.clamp(1, 0x1p108);
  return (aim / largest).log2().floor().nan_to_num(0, 0, 0).clamp(-126, 126).exp2();
}

}  // namespace flashloss::ops
