// The head's forward and backward, for each kind of early work.
#include <ATen/ATen.h>

#include "head/chunks.h"
#include "head/finish.h"
#include "head/products.h"
#include "ops/cross_entropy_call.h"
#include "ops/distillation.h"
#include "ops/settings.h"
#include "ops/targets.h"

namespace flashloss::ops {
namespace {

using at::Tensor;
using Work = EarlyHeadWork;

struct BeneathAutograd {
  const at::AutoDispatchBelowADInplaceOrView no_graph;
  const c10::impl::ExcludeDispatchKeyGuard no_autocast{c10::autocast_dispatch_keyset};
};

bool is_sum(Work work) { return work != Work::kNothing && work != Work::kKeepMatrix; }

// The loss's upstream gradient as each token sees it.
RowUpstream unreduced(const Head& head, RowUpstream upstream) {
  if (upstream.grad_loss.defined() && head.problem.options.reduction == "mean") {
    upstream.grad_loss = upstream.grad_loss / mean_divisor(head);
  }
  return upstream;
}

GradientJob job_for_sum(const Head& head, const HeadNeeds& needed, Work work) {
  const Tensor one = at::ones({}, head.problem.input.options().dtype(at::kDouble));
  if (work == Work::kSumOverSoftmax) return {needed, {.grad_lse = one}, {}, true};
  if (work == Work::kSumForLogprob) return {needed, {.grad_logprob = one}};
  return {needed, unreduced(head, {one})};
}

// Summaries and picked logits for every token. Those that no chunk writes are zeros.
HeadMemory new_memory(const Head& head, const Tensor& selection) {
  const Tensor& input = head.problem.input;
  const c10::SymInt tokens = head.problem.target.sym_numel();
  const Tensor& teacher = head.teacher.teacher_input;
  HeadMemory memory{selection, distills(head)
                                   ? new_distillation_summaries(
                                         tokens, input.options().dtype(real_type(input, teacher)))
                                   : new_summaries(tokens, input)};
  if (head.index.defined()) {
    memory.picked_logits = at::empty_symint({tokens, head.index.sym_size(-1)},
                                            input.options().dtype(real_type(input)));
  }
  if (selection.defined() && selection.scalar_type() != at::kBool) {
    memory.summaries.zero_();
    if (head.index.defined()) memory.picked_logits.zero_();
  }
  return memory;
}

// All tokens, selected or not, as cross entropy over rows that are known by their summaries.
struct SummarizedRows {
  TokenRange tokens;
  CrossEntropyProblem problem;
  Shard shard;
  Picks picks;

  SummarizedRows(const Head& head, const StepKind& kind, const HeadMemory& memory)
      : tokens(head, {}),
        problem(problem_of(head, tokens)),
        shard(shard_of(head, memory.summaries)) {
    problem.input = absent_logits(tokens.count(), head.problem.linear_weight.size(0),
                                  head.problem.input.options().dtype(kind.summary_dtype));
    if (head.index.defined())
      picks = {head.index.reshape(memory.picked_logits.sizes()), memory.picked_logits};
  }
};

std::vector<Tensor> distillation_outputs(const Head& head, Shape shape, const StepKind& kind,
                                         const HeadMemory& memory) {
  const LinearProblem& problem = head.problem;
  shape.push_back(problem.linear_weight.sym_size(0));
  const auto absent = [&](at::ScalarType dtype) {
    return at::empty_strided_symint(shape, Shape(shape.size(), 0),
                                    problem.input.options().dtype(dtype));
  };
  return run_distillation({{absent(kind.summary_dtype), problem.target, {}, problem.options, -1},
                           absent(*kind.teacher_dtype),
                           head.teacher.divergence},
                          {.loss = true,
                           .stats = head.stats,
                           .known_summaries = memory.summaries,
                           .targets_checked = true})
      .outputs();
}

std::vector<Tensor> outputs_from(const Head& head, const CrossEntropyShape& shape,
                                 const StepKind& kind, const HeadMemory& memory) {
  const Tensor& input = head.problem.input;
  if (distills(head)) return distillation_outputs(head, shape.samples, kind, memory);
  const CrossEntropyRequest request{.loss = true, .stats = head.stats, .targets_checked = true};
  if (input.is_meta() && head.index.defined())
    return {at::empty_symint(head.index.sym_sizes(), memory.picked_logits.options())};
  if (input.is_meta())
    return new_loss_outputs(input, shape.samples, shape.reduction, request).outputs();

  SummarizedRows rows(head, kind, memory);
  if (head.index.defined())
    return {pick_logprobs(rows.problem, rows.shard, rows.picks).view(head.index.sizes())};
  rows.problem.options.reduction = head.problem.options.reduction;
  rows.problem.options.normalizer = head.problem.options.normalizer;
  std::vector<Tensor> outputs = run_cross_entropy(rows.problem, request, rows.shard).outputs();
  for (Tensor& output : outputs) {
    if (output.dim() == 1) output = output.view_symint(shape.samples);
  }
  return outputs;
}

// The upstream value by which the serving sums are to be multiplied.
Tensor upstream_for_sum(const Head& head, const HeadBackward& backward) {
  const RowUpstream& upstream = backward.upstream;
  const Tensor& values =
      backward.serving_sum == Work::kSumForLoss ? upstream.grad_loss : upstream.grad_logprob;
  if (values.numel() == 1) return values.reshape({});
  if (!backward.upstream_is_uniform) {
    // An ignored token's gradient is 0, even if its upstream value is not finite.
    const Tensor kept = head.problem.target.to(at::kLong) != head.problem.options.ignore_index;
    return at::where(kept, values, 0).flatten().unsqueeze(1);
  }
  const TokenRange tokens(head, backward.memory.selection);
  return tokens.count() ? tokens.part(0, 1).values(values).reshape({}) : values.new_ones({});
}

}  // namespace

HeadMemory HeadMemory::from(at::TensorList list) {
  if (list.empty()) return {};
  return {list[0], list[1], list[2],
          list[3], list[4], {list[5], list[6], list[7], list[8], list[9], list[10]}};
}

std::vector<Tensor> HeadMemory::to_list() const {
  return {selection,    summaries,   picked_logits,     matrix,
          shifts,       sums.input,  sums.weight,       sums.bias,
          sums.scaling, sums.factor, sums.token_factors};
}

Tensor mean_divisor(const Head& head) {
  const LinearProblem& problem = head.problem;
  const LossOptions& options = problem.options;
  if (options.reduction != "mean") return {};
  if (options.normalizer.defined())
    return on_device(options.normalizer, problem.input.device()).to(at::kDouble);
  return weigh_kept_targets(problem.target, problem.weight, options.ignore_index,
                            total_classes(head));
}

bool may_keep_matrix(const Head& head, const HeadNeeds& needed, const c10::SymInt& tokens) {
  const std::optional<int64_t> classes = head.problem.linear_weight.sym_size(0).maybe_as_int();
  if (distills(head) || !classes || !head.problem.linear_weight.sym_size(1).maybe_as_int())
    return false;
  const StepKind kind = StepKind::of(head, needed);
  const int64_t limit = head.problem.chunks.max_saved_bytes.value_or(settings::max_saved_bytes);
  if (limit < 0) return TORCH_STATICALLY_KNOWN_TRUE(tokens.sym_le(largest_chunk(head, kind)));
  const int64_t row_bytes = std::max<int64_t>(*classes, 1) * c10::elementSize(kind.matrix_dtype);
  return TORCH_STATICALLY_KNOWN_TRUE(tokens.sym_le(limit / row_bytes));
}

HeadForward head_forward(const Head& head, const HeadNeeds& needed, Work work,
                         const Tensor& selection) {
  const BeneathAutograd guards;
  const CrossEntropyShape shape = check_head(head);
  const Tensor& input = head.problem.input;
  const StepKind kind = StepKind::of(head, needed);
  HeadMemory memory = new_memory(head, selection);
  if (work == Work::kKeepMatrix) {
    const c10::SymInt tokens =
        selection.defined() ? selection.sym_numel() : head.problem.target.sym_numel();
    memory.matrix = new_matrix(tokens, head.problem.linear_weight.sym_size(0),
                               input.options().dtype(kind.matrix_dtype));
    if (kind.exponentials)
      memory.shifts = at::empty_symint({tokens}, input.options().dtype(at::kDouble));
  }
  if (!is_sum(work)) {
    if (!input.is_meta()) ChunkLoop(head, kind, selection, memory).summarize();
  } else if (input.is_meta()) {
    memory.sums = new_sums(head, needed);
  } else {
    memory.sums = ChunkLoop(head, kind, selection, memory)
                      .differentiate(job_for_sum(head, needed, work))
                      .sums;
  }
  return {outputs_from(head, shape, kind, memory), memory};
}

Work sum_that_serves(const Head& head, const RowUpstream& upstream, const Tensor& selection) {
  const BeneathAutograd guards;
  const bool through_loss = upstream.grad_loss.defined();
  if (through_loss == upstream.grad_logprob.defined() || upstream.grad_lse.defined() ||
      upstream.grad_entropy.defined() || upstream.grad_divergence.defined()) {
    return Work::kNothing;
  }
  const Tensor& values = through_loss ? upstream.grad_loss : upstream.grad_logprob;
  const TokenRange tokens(head, selection);
  bool is_uniform =
      tokens.count() == 0 || std::ranges::all_of(values.strides(), std::logical_not());
  if (!is_uniform && may_wait_for(values.device())) {
    const Tensor own = tokens.values(values);
    is_uniform = (own == own[0]).all().item<bool>();
  }
  return !is_uniform ? Work::kNothing : through_loss ? Work::kSumForLoss : Work::kSumForLogprob;
}

std::array<Tensor, 4> head_backward(const Head& head, HeadBackward backward) {
  const BeneathAutograd guards;
  const HeadNeeds& needed = backward.needed;
  const Work serving = backward.serving_sum;
  HeadMemory& memory = backward.memory;
  const bool through_entropy = backward.upstream.grad_entropy.defined();
  const bool uses_matrix =
      backward.done == Work::kKeepMatrix && !(through_entropy && memory.shifts.defined());
  const StepKind kind =
      StepKind::of(head, needed, uses_matrix ? !memory.shifts.defined() : through_entropy);
  const Tensor grad_picks = head.index.defined() ? backward.upstream.grad_loss : Tensor();
  bool may_overwrite = backward.may_overwrite;

  // After a wrong guess this does just what a right one would have done, so the bits are the same.
  if (!is_sum(serving) || backward.done != serving) {
    if (!uses_matrix) {
      const Tensor known = memory.summaries,
                   selection = backward.has_selection ? memory.selection : select_tokens(head);
      memory = new_memory(head, selection);
      if (head.ranks.total_classes) memory.summaries = known;
    }
    ChunkLoop loop(head, kind, memory.selection, memory);
    if (uses_matrix) loop.use_kept_matrix(may_overwrite);
    if (head.ranks.total_classes) loop.use_known_summaries();
    may_overwrite = true;
    if (!is_sum(serving)) {
      const auto [sums, final_weight] =
          loop.differentiate({needed, unreduced(head, backward.upstream), grad_picks, false, true});
      std::array<Tensor, 4> gradients = finish_sums(head, sums, needed, {}, true);
      if (final_weight.defined()) gradients[kOfWeight] = final_weight;
      return gradients;
    }
    memory.sums = loop.differentiate(job_for_sum(head, needed, serving)).sums;
  }
  if (serving != Work::kSumOverSoftmax) {
    return finish_sums(head, memory.sums, needed, upstream_for_sum(head, backward), may_overwrite);
  }
  SummarizedRows rows(head, kind, memory);
  if (grad_picks.defined()) rows.picks.upstream = grad_picks.reshape(rows.picks.index.sizes());
  const RowUpstream upstream = grad_picks.defined()
                                   ? upstream_of_picks(rows.picks)
                                   : rows.tokens.values(unreduced(head, backward.upstream));
  return {finish_sum_over_softmax(
      head, memory.sums, pick_gradients(rows.problem, rows.shard, rows.picks, {upstream}))};
}

}  // namespace flashloss::ops
