// Cross entropy under autograd, with the one-pass gradient: the forward writes the gradient for a
// guessed upstream value, and the backward's kernel exits at once if the guess was right.
#include "autograd/cross_entropy.h"

#include <ATen/ATen.h>
#include <ATen/SavedTensorHooks.h>

#include "autograd/formulas.h"
#include "autograd/node.h"
#include "ops/binding.h"
#include "ops/cross_entropy.h"
#include "ops/device_kernel.h"
#include "ops/settings.h"

namespace flashloss::autograd {
namespace {

struct CrossEntropy {
  CrossEntropyProblem problem;
  Shard shard;
  bool stats = false;
  bool inplace_backward = false;
  std::optional<at::ScalarType> dtype;

  at::Tensor plan;
  at::Tensor guessed_gradient;
  int64_t capture = 0;  // in which the guess was made

  template <class Self, class Visit>
  static void for_each_member(Self& self, Visit&& visit) {
    // First, so that checkpointing notices if the switch flips before it recomputes: it matches
    // saved tensors by their order and shape alone.
    visit(self.plan);
    CrossEntropyProblem::for_each_member(self.problem, visit);
    Shard::for_each_member(self.shard, visit);
    visit(self.stats);
    visit(self.inplace_backward);
    visit(self.dtype);
    visit(self.guessed_gradient);
    visit(self.capture);
  }

  Inputs inputs() { return {&problem.input, &problem.target}; }

  variable_list forward(const Step& step) {
    ops::CrossEntropyResult result;
    if (step.eager) {
      const bool guesses = is_worth_a_guess(step);
      if (guesses) capture = capture_id(problem.input.device());
      result = ops::run_cross_entropy(problem,
                                      {.loss = true,
                                       .loss_dtype = dtype,
                                       .stats = stats,
                                       .for_backward = step.needs_any(),
                                       .gradient = guesses,
                                       .guess = guesses ? core::Guess::kMake : core::Guess::kNone},
                                      shard);
    } else {
      std::tie(result.loss, result.logprob, result.lse, result.entropy, result.argmax,
               result.summaries, result.plan) =
          dispatch::_cross_entropy_forward(problem, shard, stats);
      if (result.summaries.dim() == 1) result.summaries = at::Tensor();
    }
    shard.summaries = result.summaries;
    plan = result.plan;
    guessed_gradient = result.gradient;
    return outputs_of(result, stats);
  }

  variable_list backward(const Step& step, const variable_list& gradients) {
    const CrossEntropyUpstream upstream = upstream_of(gradients);
    if (!step.eager) {
      const auto [input, target] = dispatch::_cross_entropy_backward(
          upstream, plan, {step.needed[0], step.needed[1]}, problem, shard);
      return {input, target};
    }
    ops::CrossEntropyRequest request{.gradient = step.needed[0],
                                     .target_gradient = step.needed[1],
                                     .gradient_buffer = take_guessed_gradient(),
                                     .upstream = upstream,
                                     .known_plan = plan};
    // A backward in a CUDA graph of its own can be replayed without the forward that made the
    // guess.
    if (request.gradient_buffer.defined() && capture == capture_id(plan.device())) {
      request.guess = core::Guess::kCheck;
    }
    if (inplace_backward && is_spare(problem.input) && ops::fits_any_layout(problem.input)) {
      request.gradient_buffer = problem.input.detach();
    }
    const ops::CrossEntropyResult result = ops::run_cross_entropy(problem, request, shard);
    return {result.gradient, result.target_gradient};
  }

  variable_list formula() const {
    TORCH_CHECK(
        !shard.total_classes,
        "flashloss.distributed.cross_entropy has first-order gradients for its input and "
        "target only: no double backward, forward mode, torch.func or gradients of weights");
    variable_list outputs = cross_entropy_formula(problem, stats);
    if (dtype) outputs[0] = outputs[0].to(*dtype);
    return outputs;
  }

 private:
  bool is_worth_a_guess(const Step& step) const {
    // Hooks mean that memory is short: checkpointing would write the guess twice, and offloading
    // would move it.
    return step.needed[0] && !step.needed[1] && settings::one_pass_gradient &&
           int64_t(problem.input.nbytes()) >= settings::one_pass_min_bytes &&
           problem.options.reduction != "none" && !stats && !inplace_backward &&
           !problem.partial_lse.defined() && !shard.total_classes &&
           !at::SavedTensorDefaultHooks::get_hooks();
  }

  // Empties the saved tensor, so that a retained graph cannot hand out its memory twice.
  at::Tensor take_guessed_gradient() {
    if (!guessed_gradient.defined() || guessed_gradient.numel() == 0) return {};
    const at::AutoDispatchBelowADInplaceOrView no_version_bump;
    const at::Tensor taken = guessed_gradient.alias();
    guessed_gradient.set_();
    return taken;
  }
};

variable_list run(CrossEntropyProblem problem, const Shard& shard, bool stats,
                  bool inplace_backward) {
  // The gradient for the logits is the whole one, so none may flow through their log-sum-exps too.
  if (problem.partial_lse.defined()) problem.partial_lse = problem.partial_lse.detach();
  at::Tensor& input = problem.input;
  inplace_backward &= needs_gradient(input) && is_plain(input) && thread_is_plain();
  if (inplace_backward) {
    // An alias that does not keep the caller's tensor alive: the storage's count then tells whether
    // anyone else holds the logits. It shares their version, so that a mutation is still noticed.
    const at::Tensor alias = at::_unsafe_view(input, input.sizes());
    torch::autograd::impl::set_version_counter(alias,
                                               torch::autograd::impl::version_counter(input));
    input = alias;
  }
  return differentiate(CrossEntropy{std::move(problem), shard, stats, inplace_backward});
}

}  // namespace

at::Tensor cross_entropy(const CrossEntropyProblem& problem, bool inplace_backward) {
  return run(problem, {}, false, inplace_backward)[0];
}

StatsTuple cross_entropy_with_stats(const CrossEntropyProblem& problem, bool inplace_backward) {
  return as_tuple(run(problem, {}, true, inplace_backward));
}

variable_list sharded_cross_entropy(const CrossEntropyProblem& problem, const Shard& shard,
                                    bool stats, bool inplace_backward) {
  return run(problem, shard, stats, inplace_backward);
}

at::Tensor cross_entropy_as(const CrossEntropyProblem& problem, at::ScalarType dtype) {
  return differentiate(CrossEntropy{.problem = problem, .dtype = dtype})[0];
}

}  // namespace flashloss::autograd
