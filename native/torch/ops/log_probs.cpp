// The log-probabilities of several picks a sample, from logits whose classes come last.
#include <ATen/ATen.h>

#include "ops/picks.h"

namespace flashloss::ops {

using at::Tensor;

std::tuple<Tensor, Tensor> picks_forward(const Tensor& index, const CrossEntropyProblem& problem) {
  const at::AutoDispatchBelowADInplaceOrView no_graph;
  const Tensor& input = problem.input;
  // The statistics name each row's most likely class, whose pick must keep its small value.
  const Tensor summaries = run_cross_entropy(problem, {.stats = true, .summaries = true}).summaries;
  if (input.is_meta())
    return {at::empty_symint(index.sym_sizes(), input.options().dtype(real_type(input))),
            summaries};
  return {pick_logprobs(problem, {.summaries = summaries}, {index, gather_picks(input, index)}),
          summaries};
}

Tensor picks_backward(const Tensor& grad_output, const Tensor& index, const Tensor& summaries,
                      const CrossEntropyProblem& problem) {
  const at::AutoDispatchBelowADInplaceOrView no_graph;
  if (problem.input.is_meta()) return run_cross_entropy(problem, {.gradient = true}).gradient;
  const Picks picks{index, gather_picks(problem.input, index), grad_output};
  const RowUpstream upstream = upstream_of_picks(picks);
  const Shard known{.summaries = summaries};
  const Tensor gradient =
      run_cross_entropy(problem, {.gradient = true, .upstream = upstream, .targets_checked = true},
                        known)
          .gradient;
  run_picks(problem, known, picks, {upstream, gradient});
  return gradient;
}

}  // namespace flashloss::ops
