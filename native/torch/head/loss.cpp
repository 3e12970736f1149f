#include "head/distillation_loss.h"
#include "head/picks_loss.h"
#include "head/sharded_loss.h"

namespace flashloss::head {

// An operator's arguments cannot be a variant, so a Head has those of every loss.
std::unique_ptr<Loss> loss_of(const Head& head) {
  if (head.teacher.teacher_input.defined()) return std::make_unique<DistillationLoss>(head);
  if (head.index.defined()) return std::make_unique<PicksLoss>(head);
  if (head.ranks.total_classes) return std::make_unique<ShardedLoss>(head);
  return std::make_unique<CrossEntropyLoss>(head);
}

void Loss::check() const {
  const LinearProblem& problem = head_.problem;
  const Tensor &input = problem.input, &weight = problem.linear_weight;
  check_float("input", input);
  TORCH_CHECK_VALUE(input.dim() > 0, "flashloss: input needs a hidden dimension, but is a scalar");
  TORCH_CHECK_VALUE(weight.dim() == 2 && sym_total_classes(head_) > 0,
                    "flashloss: linear_weight must have shape (classes, hidden), with one or more "
                    "classes, but got ",
                    weight.sym_sizes());
  check_shape("linear_weight", weight, {weight.sym_size(0), input.sym_size(-1)});
  check_float("linear_weight", weight);
  check_device("linear_weight", weight, input);
  check_shape("linear_bias", problem.linear_bias, {weight.sym_size(0)});
  check_float("linear_bias", problem.linear_bias);
  check_device("linear_bias", problem.linear_bias, input);

  const ChunkOptions& chunks = problem.chunks;
  TORCH_CHECK_VALUE(chunks.chunk_size.value_or(1) > 0,
                    "flashloss: chunk_size must be positive, but got ", *chunks.chunk_size);
  TORCH_CHECK_VALUE(chunks.max_saved_bytes.value_or(0) >= 0,
                    "flashloss: max_saved_bytes must not be negative, but got ",
                    *chunks.max_saved_bytes);
  const at::ScalarType logits = chunks.logits_dtype.value_or(at::kFloat);
  TORCH_CHECK_VALUE(logits == at::kFloat || logits == input.scalar_type(),
                    "flashloss: logits_dtype must be None, float32 or the input's dtype, but got ",
                    logits);

  TORCH_CHECK_VALUE(!problem.target.is_floating_point(),
                    "flashloss: linear_cross_entropy's target must hold class indices, since "
                    "probabilities would be as large as the logits");
  const Shape samples = token_shape(head_);
  check_index_target(problem.target, samples, input);
  check_class_weight(problem.weight, sym_total_classes(head_), input);
  check_options(problem.options, samples, input);
}

Upstream Loss::by_token(RowUpstream upstream) const {
  if (upstream.grad_loss.defined() && head_.problem.options.reduction == "mean")
    upstream.grad_loss = upstream.grad_loss / mean_divisor(head_);
  return {upstream};
}

Chunk Loss::chunk_of(const Plan& plan, const TokenRange& tokens) const {
  const LinearProblem& whole = head_.problem;
  CrossEntropyProblem problem{{}, tokens.values(whole.target), whole.weight, whole.options};
  problem.options.reduction = "none";
  problem.options.sample_weight = tokens.values(whole.options.sample_weight);
  problem.options.normalizer = Tensor();
  const Shard shard{head_.ranks.first_class, head_.ranks.total_classes};
  return {plan, tokens, std::move(problem), shard, {}, 0, whole.linear_weight.size(0)};
}

Tensor merge_summaries(Chunk chunk, const Tensor& parts) {
  chunk.problem.input =
      absent_logits(chunk.plan.head, {chunk.tokens.count()}, chunk.plan.summary_dtype);
  chunk.shard.summaries = parts;
  return CrossEntropyLoss::summaries_of(chunk);
}

Chunk Loss::all_tokens(const Plan& plan, const Memory& memory) const {
  Chunk all = chunk_of(plan, TokenRange(head_, {}));
  all.problem.input = absent_logits(head_, {all.tokens.count()}, plan.summary_dtype);
  all.shard.summaries = memory.summaries;
  all.picks.logits = memory.picked_logits;
  return all;
}

}  // namespace flashloss::head
