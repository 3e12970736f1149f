// Cross entropy under autograd.
#include "autograd/cross_entropy.h"

#include <ATen/ATen.h>
#include <c10/util/hash.h>
#include <torch/csrc/autograd/variable.h>

#include "autograd/guess.h"
#include "ops/binding.h"
#include "ops/cross_entropy.h"
#include "ops/thresholds.h"

namespace flashloss::autograd {
namespace {

struct CrossEntropy : LossOf<CrossEntropy> {
  enum Input { kInput, kTarget, kScale, kTemperature };

  CrossEntropyProblem problem;
  Shard shard;
  bool stats = false;
  bool inplace_backward = false;
  std::optional<at::ScalarType> dtype;
  at::Tensor divisor;       // of a mean
  bool holds_copy = false;  // of the logits, and like stock nothing beside it; for the forward

  void visit(Members& members) override {
    CrossEntropyProblem::for_each_member(problem, members);
    Shard::for_each_member(shard, members);
    members("stats", stats);
    members("inplace_backward", inplace_backward);
    members("dtype", dtype);
    members("divisor", divisor);
  }

  Inputs inputs() override {
    return {&problem.input, &problem.target, &problem.options.learned_scale,
            &problem.options.learned_temperature};
  }

  Tensors forward(const Step& step) override {
    const bool for_backward = step.needed.any();
    if (for_backward) keep_the_kernels_copies(problem);
    ops::CrossEntropyResult result;
    if (step.eager) {
      GradientGuess guess;
      if (can_guess(step)) guess = GradientGuess::make(step, problem.input, kind_of(problem));
      result = ops::run_cross_entropy(problem,
                                      {.loss = true,
                                       .loss_dtype = dtype,
                                       .stats = stats,
                                       .summaries = for_backward && saves_summaries(),
                                       .divisor = for_backward,
                                       .gradient = bool(guess.for_kernel),
                                       .guess = guess.for_kernel},
                                      shard);
      guess.gradient = result.gradient;
      early = guess.as_early_work();
    } else {
      const bool summaries = for_backward && saves_summaries();
      std::tie(result.loss, result.logprob, result.lse, result.entropy, result.argmax,
               result.summaries, result.divisor) =
          dispatch::_cross_entropy_forward(summaries, problem, shard, stats);
      if (!stats) result.argmax = at::Tensor();
      if (!summaries) result.summaries = at::Tensor();
      if (problem.options.reduction != "mean") result.divisor = at::Tensor();
    }
    shard.summaries = result.summaries;
    divisor = result.divisor;
    return result.outputs();
  }

  Tensors backward(const Step& step, const Tensors& gradients) override {
    const RowUpstream upstream = upstream_of(gradients);
    const bool for_scaling = step.needed[kScale] || step.needed[kTemperature];
    ops::CrossEntropyResult result;
    if (step.eager) {
      const GradientGuess guess = GradientGuess::take(step, early, kind_of(problem));
      const bool overwrites = inplace_backward && step.needed[kInput] &&
                              ops::fits_any_layout(problem.input) &&
                              step.claim_to_overwrite(problem.input);
      result = ops::run_cross_entropy(
          problem,
          {.gradient = step.needed[kInput],
           .target_gradient = step.needed[kTarget],
           .scaling_gradients = for_scaling,
           .gradient_buffer = overwrites ? problem.input.detach() : guess.gradient,
           .upstream = upstream,
           .guess = guess.for_kernel,
           .known_divisor = divisor,
           .targets_checked = true},
          shard);
    } else {
      std::tie(result.gradient, result.target_gradient, result.scaling_gradients) =
          dispatch::_cross_entropy_backward(
              upstream, divisor.defined() ? std::optional(divisor) : std::nullopt,
              {step.needed[kInput], step.needed[kTarget], for_scaling}, problem, shard);
    }
    if (!for_scaling) return {result.gradient, result.target_gradient};
    return {result.gradient, result.target_gradient, result.scaling_gradients[0],
            result.scaling_gradients[1]};
  }

  Tensors formula() const override {
    TORCH_CHECK(
        !shard.total_classes,
        "flashloss.distributed.cross_entropy has first-order gradients for its input, target, "
        "scale and "
        "temperature only: no double backward, forward mode, torch.func or gradients of weights");
    Tensors outputs = cross_entropy_formula(problem, stats);
    if (dtype) outputs[0] = outputs[0].to(*dtype);
    return outputs;
  }

  int64_t count_parts() const override {
    return shard.total_classes ? 0 : parts_for(problem.input.numel(), samples_of(problem));
  }

  void keep_part(const Part& part, Tensors& upstream) override {
    keep_part_of_rows(part, problem, divisor, upstream);
  }

 private:
  // Either answer is right, so a symbolic size needs no guard.
  bool saves_summaries() const {
    if (holds_copy) return false;
    const c10::SymInt row_bytes =
        problem.input.sym_size(ops::class_dim_of(problem)) * int64_t(problem.input.element_size());
    return shard.total_classes ||
           !TORCH_STATICALLY_KNOWN_TRUE(row_bytes.sym_lt(kSummarizedRowBytes));
  }

  bool can_guess(const Step& step) const {
    const LossOptions& options = problem.options;
    return step.needed == 1 << kInput && options.reduction != "none" && !stats &&
           !inplace_backward && !problem.partial_lse.defined() && !shard.total_classes &&
           !options.learned_scale.defined() && !options.learned_temperature.defined();
  }
};

Tensors run(CrossEntropyProblem problem, const Shard& shard, bool stats, bool inplace_backward) {
  // The gradient for the logits is the whole one, so none may flow through their log-sum-exps too.
  if (problem.partial_lse.defined()) problem.partial_lse = problem.partial_lse.detach();
  at::Tensor& input = problem.input;
  inplace_backward &= needs_gradient(input) && is_ordinary(input) && thread_is_unwatched();
  if (inplace_backward) {
    // An alias that does not keep the caller's tensor alive: the storage's count then tells whether
    // anyone else holds the logits. It shares their version, so that a mutation is still noticed.
    const at::Tensor alias = at::_unsafe_view(input, input.sizes());
    torch::autograd::impl::set_version_counter(alias,
                                               torch::autograd::impl::version_counter(input));
    input = alias;
  }
  CrossEntropy loss;
  loss.problem = std::move(problem);
  loss.shard = shard;
  loss.stats = stats;
  loss.inplace_backward = inplace_backward;
  return differentiate(std::move(loss));
}

}  // namespace

at::DimVector samples_of(const CrossEntropyProblem& problem) {
  at::DimVector sizes(problem.input.sizes());
  sizes.erase(sizes.begin() + ops::class_dim_of(problem));
  return sizes;
}

size_t kind_of(const CrossEntropyProblem& problem) {
  return c10::get_hash(problem.input.size(ops::class_dim_of(problem)),
                       int(problem.input.scalar_type()), problem.options.reduction == "mean");
}

void keep_the_kernels_copies(CrossEntropyProblem& problem) {
  if (!problem.target.is_floating_point()) problem.target = problem.target.contiguous();
  at::Tensor& weight = problem.weight;
  if (weight.defined() && ops::is_float(weight.scalar_type()) &&
      ops::is_float(problem.input.scalar_type())) {
    weight = weight.to(ops::real_type(problem.input));
  }
}

void keep_part_of_rows(const Part& part, CrossEntropyProblem& problem, const at::Tensor& divisor,
                       Tensors& upstream) {
  const int64_t dim = longest_dim(samples_of(problem));
  const bool precedes_classes = dim + problem.input.dim() - 1 < ops::class_dim_of(problem);
  const int64_t with_classes = precedes_classes ? dim - 1 : dim;
  part.keep(problem.input, with_classes);
  part.keep(problem.target, problem.target.is_floating_point() ? with_classes : dim);
  problem.partial_lse = at::Tensor();  // which the formula does without
  keep_part_of_samples(part, dim, problem.options, divisor, upstream);
}

at::Tensor cross_entropy(const CrossEntropyProblem& problem, bool inplace_backward) {
  return run(problem, {}, false, inplace_backward)[0];
}

StatsTuple cross_entropy_with_stats(const CrossEntropyProblem& problem, bool inplace_backward) {
  return as_tuple(run(problem, {}, true, inplace_backward));
}

Tensors sharded_cross_entropy(const CrossEntropyProblem& problem, const Shard& shard, bool stats,
                              bool inplace_backward) {
  return run(problem, shard, stats, inplace_backward);
}

at::Tensor cross_entropy_as(const CrossEntropyProblem& problem, std::optional<at::ScalarType> dtype,
                            bool of_copy) {
  CrossEntropy loss;
  loss.problem = problem;
  loss.dtype = dtype;
  loss.inplace_backward = loss.holds_copy = of_copy;
  if (of_copy) {
    loss.problem.input = problem.input.clone(at::MemoryFormat::Contiguous);
    // Its gradient then has stock's strides too.
    if (needs_gradient(problem.target)) loss.problem.target = problem.target.contiguous();
  }
  return differentiate(std::move(loss))[0];
}

}  // namespace flashloss::autograd
