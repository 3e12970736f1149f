// Bounds on a head's values, as float64 tensors, which need no GEMM and no wait for the device.
#pragma once

#include "head/library_gemm.h"

namespace flashloss::head {

// p * |log p + entropy| stays under the entropy, and that under the logarithm of any vocabulary.
inline constexpr double kLargeSurprise = 16;

struct Bounds {
  const Head& head;
  const LinearProblem& problem = head.problem;
  const LossOptions& options = problem.options;

  // The values, or `absent` for an undefined tensor.
  Tensor wide(const Tensor& tensor, double absent) const {
    return tensor.defined() ? on_device(tensor, problem.input.device()).to(at::kDouble)
                            : at::full({}, absent, problem.input.options().dtype(at::kDouble));
  }
  Tensor of(const Tensor& tensor, double absent) const { return wide(tensor, absent).abs(); }

  Tensor scale() const { return wide(options.learned_scale, 1) * options.logit_scale; }
  Tensor temperature() const { return of(options.learned_temperature, 1) * options.temperature; }

  // A token's greatest z lies within the product of the vectors' lengths from the greatest bias.
  Tensor z(const Tensor& hidden, const Tensor& weight, const Tensor& scaled_bias,
           const Tensor& scale, std::optional<double> softcap) const {
    if (weight.size(0) == 0) return of({}, 0);
    const auto lengths = [](const Tensor& rows) {
      return at::linalg_vector_norm(rows, 2, {-1}, false, real_type(rows));
    };
    // The CPU would widen all of the weight first.
    Tensors longest;
    for (const Tensor& piece :
         weight.split(weight.is_cpu() ? classes_in_a_wide_piece(weight.size(1)) : weight.size(0))) {
      longest.push_back(lengths(piece).max());
    }
    Tensor logit = lengths(hidden).to(at::kDouble) * at::stack(longest).max() * scale.abs() +
                   scaled_bias.max().abs();
    if (softcap) logit = logit.clamp_max(*softcap);
    return logit.nan_to_num({}, 0, 0) / temperature();
  }

  // Of each token's log-sum-exp, which lies within log(classes) of its greatest z. A shard's own
  // logits bound the product of its softmax and the whole row's log-sum-exp.
  Tensor lse() const {
    return z(problem.input, problem.linear_weight, wide(problem.linear_bias, 0) * scale(), scale(),
             options.softcap) +
           std::log(double(total_classes(head))) + 1;
  }

  // Of each token's gradient for z through its loss, for which `of_loss` is the bound, and through
  // cross entropy's statistics.
  Tensor through(const RowUpstream& upstream, const Tensor& of_loss) const {
    return of(upstream.grad_loss, 0) * of(options.sample_weight, 1) * of_loss +
           of(upstream.grad_logprob, 0) + of(upstream.grad_lse, 0) +
           kLargeSurprise * of(upstream.grad_entropy, 0);
  }
};

}  // namespace flashloss::head
