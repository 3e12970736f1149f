// The operators of cross entropy that lie beneath autograd.
#include <ATen/ATen.h>
#include <ATen/MemoryOverlap.h>

#include "ops/binding.h"
#include "ops/cross_entropy.h"

namespace flashloss::ops {
namespace {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;

RowUpstream checked_upstream(const CrossEntropyProblem& problem,
                             const OptionalTensor& grad_output) {
  const Tensor upstream = grad_output.value_or(Tensor());
  const CrossEntropyShape shape = check_cross_entropy(problem);
  check_factor("grad_output", upstream,
               shape.reduction == core::Reduction::kNone ? shape.samples : Shape(), problem.input);
  return {upstream};
}

}  // namespace

std::tuple<Tensor, Tensor> cross_entropy_forward(const CrossEntropyProblem& problem) {
  const CrossEntropyResult result = run_cross_entropy(problem, {.loss = true, .lse = true});
  return {result.loss, result.lse};
}

Tensor cross_entropy_backward(const Tensor& grad_output, const Tensor& input, const Tensor& target,
                              const Tensor& lse, const OptionalTensor& weight,
                              const LossOptions& options, std::optional<int64_t> dim) {
  const CrossEntropyProblem problem{input, target, weight.value_or(Tensor()), options, dim};
  check_shape("lse", lse, check_cross_entropy(problem).samples);
  check_float("lse", lse);
  check_device("lse", lse, input);
  return run_cross_entropy(problem, {.gradient = true,
                                     .upstream = checked_upstream(problem, grad_output),
                                     .known_lse = lse})
      .gradient;
}

std::tuple<Tensor, Tensor> cross_entropy_with_gradient(const CrossEntropyProblem& problem,
                                                       const OptionalTensor& grad_output) {
  const CrossEntropyResult result = run_cross_entropy(
      problem,
      {.loss = true, .gradient = true, .upstream = checked_upstream(problem, grad_output)});
  return {result.loss, result.gradient};
}

Tensor cross_entropy_with_gradient_(Tensor& input, const Tensor& target,
                                    const OptionalTensor& weight, const LossOptions& options,
                                    std::optional<int64_t> dim, const OptionalTensor& partial_lse,
                                    const OptionalTensor& grad_output) {
  CrossEntropyProblem problem{input,   target, weight.value_or(Tensor()),
                              options, dim,    partial_lse.value_or(Tensor())};
  RowUpstream upstream = checked_upstream(problem, grad_output);
  if (!input.is_meta()) {
    check_no_internal_overlap("input", input);
    const auto set_apart = [&]<class Member>(const char*, Member& member) {
      if constexpr (std::is_same_v<Member, Tensor>) {
        if (&member == &problem.input || !member.defined() || !member.is_alias_of(input)) return;
        at::assert_no_overlap(input, member);
        // That check passes whatever has gaps, without looking.
        if (at::get_overlap_status(input, member) == at::MemOverlapStatus::TooHard)
          member = member.clone();
      }
    };
    CrossEntropyProblem::for_each_member(problem, set_apart);
    RowUpstream::for_each_member(upstream, set_apart);
    input.unsafeGetTensorImpl()->bump_version();
  }
  const bool in_place = fits_any_layout(input) || input.is_contiguous();
  const CrossEntropyResult result =
      run_cross_entropy(problem, {.loss = true,
                                  .gradient = true,
                                  .gradient_buffer = in_place ? input : Tensor(),
                                  .upstream = upstream});
  if (!in_place) input.detach().copy_(result.gradient);
  return result.loss;
}

Tensor summarize_shard(const CrossEntropyProblem& problem, const Shard& shard, bool stats) {
  return run_cross_entropy(problem, {.stats = stats, .summaries = true}, shard).summaries;
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor> traced_cross_entropy_forward(
    bool summaries, const CrossEntropyProblem& problem, const Shard& shard, bool stats) {
  const CrossEntropyResult result = run_cross_entropy(
      problem, {.loss = true, .stats = stats, .summaries = summaries, .divisor = true}, shard);
  return all_defined(problem.input, result.loss, result.logprob, result.lse, result.entropy,
                     result.argmax, result.summaries, result.divisor);
}

std::tuple<Tensor, Tensor, Tensor> traced_cross_entropy_backward(const RowUpstream& upstream,
                                                                 const OptionalTensor& divisor,
                                                                 std::array<bool, 3> needed,
                                                                 const CrossEntropyProblem& problem,
                                                                 const Shard& shard) {
  const CrossEntropyResult result = run_cross_entropy(problem,
                                                      {.gradient = needed[0],
                                                       .target_gradient = needed[1],
                                                       .scaling_gradients = needed[2],
                                                       .upstream = upstream,
                                                       .known_divisor = divisor.value_or(Tensor()),
                                                       .targets_checked = true},
                                                      shard);
  return all_defined(problem.input, result.gradient, result.target_gradient,
                     result.scaling_gradients);
}

}  // namespace flashloss::ops
