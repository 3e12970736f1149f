#pragma once

#include "autograd/loss.h"
#include "generated/Operators.h"

namespace flashloss::autograd {

// In these two, `dtype` is the loss's, and by default the input's real_type.
at::Tensor cross_entropy_as(const CrossEntropyProblem& problem, std::optional<at::ScalarType> dtype,
                            bool of_copy);
// As in stock, nothing that happens to the logits afterwards can reach the backward.
at::Tensor cross_entropy_like_stock(const CrossEntropyProblem& problem,
                                    std::optional<at::ScalarType> dtype);

// The loss and, with `stats`, logprob, lse, entropy and argmax.
Tensors cross_entropy_formula(const CrossEntropyProblem& problem, bool stats);

// The loss and, with `stats`, divergence and entropy.
Tensors distillation_formula(const DistillationProblem& problem, bool stats);

inline LossOptions loss_options_with(const ScalingArguments& scaling) {
  return {.logit_scale = scaling.logit_scale,
          .softcap = scaling.softcap,
          .temperature = scaling.temperature,
          .learned_scale = scaling.learned_scale,
          .learned_temperature = scaling.learned_temperature};
}

at::DimVector samples_of(const CrossEntropyProblem& problem);

// Which calls share their histories of upstream values.
size_t kind_of(const CrossEntropyProblem& problem);

// Stock saves these copies too, so a program may reuse the originals before the backward.
void keep_the_kernels_copies(CrossEntropyProblem& problem);

// Loss::keep_part() for a cross entropy.
void keep_part_of_rows(const Part& part, CrossEntropyProblem& problem, const at::Tensor& divisor,
                       Tensors& upstream);

// For Loss::keep_part(): narrows what has a value for each sample along `dim` of the samples. The
// part keeps the whole batch's `divisor`, which is undefined unless the loss is a mean.
inline void keep_part_of_samples(const Part& part, int64_t dim, LossOptions& options,
                                 const at::Tensor& divisor, Tensors& upstream) {
  part.keep(options.sample_weight, dim);
  for (at::Tensor& gradient : upstream) part.keep(gradient, dim);
  options.normalizer = divisor;
}

// The upstream gradients of a loss and of any statistics: distillation's two, or cross entropy's.
inline RowUpstream upstream_of(const std::vector<at::Tensor>& gradients) {
  if (gradients.size() == 1) return {gradients[0]};
  if (gradients.size() == 3)
    return {
        .grad_loss = gradients[0], .grad_entropy = gradients[2], .grad_divergence = gradients[1]};
  return {gradients[0], gradients[1], gradients[2], gradients[3]};
}

using StatsTuple = std::tuple<at::Tensor, at::Tensor, at::Tensor, at::Tensor, at::Tensor>;

inline StatsTuple as_tuple(const std::vector<at::Tensor>& outputs) {
  return {outputs[0], outputs[1], outputs[2], outputs[3], outputs[4]};
}

}  // namespace flashloss::autograd
