// The log-probabilities of chosen classes. One pick a sample is minus a cross entropy.
#include "autograd/cross_entropy.h"
#include "autograd/formula_parts.h"
#include "autograd/head.h"
#include "ops/picks.h"

namespace flashloss::autograd {
namespace {

// Several picks a sample, from logits whose classes come last.
struct SeveralPicks : LossOf<SeveralPicks> {
  CrossEntropyProblem problem;
  Tensor index, summaries;

  explicit SeveralPicks(CrossEntropyProblem problem = {}, Tensor index = {})
      : problem(std::move(problem)), index(std::move(index)) {}

  void visit(Members& members) override {
    CrossEntropyProblem::for_each_member(problem, members);
    members("index", index);
    members("summaries", summaries);
  }

  Inputs inputs() override { return {&problem.input}; }

  Tensors forward(const Step&) override {
    Tensor logprobs;
    std::tie(logprobs, summaries) = dispatch::_picks_forward(index, problem);
    return {logprobs};
  }

  Tensors backward(const Step&, const Tensors& upstream) override {
    return {dispatch::_picks_backward(upstream[0], index, summaries, problem)};
  }

  Tensors formula() const override { return {picks_formula(problem, index)}; }

  int64_t count_parts() const override {
    return parts_for(problem.input.numel(), problem.target.sizes());
  }

  void keep_part(const Part& part, Tensors& upstream) override {
    const int64_t dim = longest_dim(problem.target.sizes());
    part.keep(problem.target, dim);
    for (Tensor* tensor : {&problem.input, &index, &upstream[0]}) part.keep(*tensor, dim - 1);
  }
};

Tensors picks_of_head(const Head& head, const CrossEntropyProblem& rows, LogitsOf) {
  return {picks_formula(rows, head.index)};
}

// Calls one(target, options) or several(target, options, index).
template <class One, class Several>
Tensor log_probs_of(const Tensor& input, int64_t class_dim, const Tensor& given_index,
                    const ScalingArguments& scaling, One one, Several several) {
  const ops::Shape samples = ops::sample_shape(input, class_dim);
  ops::check_index(given_index, samples, input);
  LossOptions options = loss_options_with(scaling);
  options.ignore_index = ops::kNoPick;
  options.reduction = "none";
  const Tensor index = given_index.to(at::kLong);
  const bool has_picks_dim = index.dim() > std::ssize(samples);
  try {
    if (has_picks_dim && !TORCH_STATICALLY_KNOWN_TRUE(index.sym_size(-1).sym_eq(1))) {
      return several(ops::target_for_picks(index), options, index.contiguous());
    }
    const Tensor loss =
        one((has_picks_dim ? index.squeeze(-1) : index).clamp_min(ops::kNoPick), options);
    return at::rsub(has_picks_dim ? loss.unsqueeze(-1) : loss, 0);  // which makes 0 of 0, not -0
  } catch (const c10::IndexError& error) {
    TORCH_CHECK_INDEX(false, "flashloss: index holds a class that is out of range. ", error.msg());
  }
}

}  // namespace

Tensor log_probs(const Tensor& input, const Tensor& index, int64_t dim,
                 const ScalingArguments& scaling) {
  const int64_t class_dim = ops::class_dim_of({.input = input, .dim = dim});
  return log_probs_of(
      input, class_dim, index, scaling,
      [&](const Tensor& target, const LossOptions& options) {
        return cross_entropy({input, target, {}, options, dim}, false);
      },
      [&](const Tensor& target, const LossOptions& options, const Tensor& picks) {
        return differentiate(
            SeveralPicks({input.movedim(class_dim, -1), target, {}, options, -1}, picks))[0];
      });
}

Tensor linear_log_probs(const Tensor& input, const Tensor& linear_weight, const Tensor& index,
                        const std::optional<Tensor>& linear_bias, const ChunkOptions& chunks,
                        const ScalingArguments& scaling) {
  TORCH_CHECK_VALUE(input.dim() > 0, "flashloss: input needs a hidden dimension, but is a scalar");
  const auto run = [&](const Tensor& target, const LossOptions& options, const Tensor& picks = {}) {
    const Tensor bias = linear_bias.value_or(Tensor());
    return run_head({{input, linear_weight, target, bias, chunks, {}, options}, picks},
                    picks.defined() ? picks_of_head : cross_entropy_of_head)[0];
  };
  return log_probs_of(input, input.dim() - 1, index, scaling, run, run);
}

}  // namespace flashloss::autograd
