#include "head/finish.h"

#include <ATen/ATen.h>

#include "head/products.h"

namespace flashloss::ops {
namespace {

using at::Tensor;

// An undefined factor is 1.
Tensor times(const Tensor& a, const Tensor& b) {
  return !a.defined() ? b : !b.defined() ? a : a * b;
}

}  // namespace

std::array<Tensor, 4> finish_sums(const Head& head, const HeadSums& sums, const HeadNeeds& needed,
                                  const Tensor& upstream, bool may_overwrite) {
  const LinearProblem& problem = head.problem;
  const auto finish = [&](const Tensor& sum, const Tensor& factor, at::ScalarType dtype) {
    if (!sum.defined()) return sum;
    if (!factor.defined()) return sum.to(dtype, false, !may_overwrite);
    const bool in_place = may_overwrite && sum.scalar_type() == dtype;
    return scale_into(in_place ? sum : at::empty(sum.sizes(), sum.options().dtype(dtype)), sum,
                      factor);
  };
  const Tensor factor = times(sums.factor, upstream);
  std::array<Tensor, 4> gradients;
  if (needed[kOfInput]) {
    gradients[kOfInput] =
        finish(sums.input, times(sums.token_factors, factor), problem.input.scalar_type())
            .view(problem.input.sizes());
  }
  if (needed[kOfWeight])
    gradients[kOfWeight] = finish(sums.weight, factor, weight_gradient_dtype(head));
  if (needed[kOfBias])
    gradients[kOfBias] = finish(sums.bias, factor, problem.linear_bias.scalar_type());
  if (needed[kOfScaling]) gradients[kOfScaling] = finish(sums.scaling, factor, at::kDouble);
  return gradients;
}

Tensor finish_sum_over_softmax(const Head& head, const HeadSums& sums, const PickResult& picks) {
  const Tensor &input = head.problem.input, &weight = head.problem.linear_weight;
  const Tensor factors = times(times(picks.coefficients, sums.token_factors), sums.factor);
  Tensor gradient = at::empty(sums.input.sizes(), input.options());
  if (weight.numel() == 0 || picks.entries.numel() == 0)
    return gradient.zero_().view(input.sizes());
  // The entries are scaled to at most 1, since the bag rounds them to the weight's dtype.
  const Tensor sizes = picks.entries.abs().amax(1, true);
  const Tensor shares = at::where(sizes == 0, 0, picks.entries / sizes).to(weight.scalar_type());
  const Tensor columns = (head.index.defined() ? head.index : head.problem.target).to(at::kLong) -
                         head.ranks.first_class;
  const Tensor starts = at::arange(0, shares.numel(), shares.size(1), columns.options());
  const Tensor picked = std::get<0>(
      at::_embedding_bag_forward_only(weight, columns.flatten().clamp(0, weight.size(0) - 1),
                                      starts, false, 0, false, shares.flatten()));
  const Tensor unpicked =
      scale_into(at::empty_like(sums.input, real_type(input)), sums.input, factors);
  return at::addcmul_out(gradient, unpicked, picked, sizes).view(input.sizes());
}

}  // namespace flashloss::ops
