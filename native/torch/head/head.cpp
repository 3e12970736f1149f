// The head's forward and backward, for each kind of early work.
#include "head/head.h"

#include "head/narrow.h"

namespace flashloss::head {
namespace {

struct BeneathAutograd {
  const at::AutoDispatchBelowADInplaceOrView no_graph;
  const c10::impl::ExcludeDispatchKeyGuard no_autocast{c10::autocast_dispatch_keyset};
};

bool is_sum(Work work) { return work != Work::kNothing && work != Work::kKeepMatrix; }

// What the sums of early work take for the upstream gradients, which are not known yet.
Upstream stand_in_for(const Plan& plan, Work work) {
  const Tensor one = at::ones({}, plan.head.problem.input.options().dtype(at::kDouble));
  if (work == Work::kSumOverSoftmax) return {.rows = {.grad_lse = one}, .zeroes_picks = true};
  if (work == Work::kSumForLogprob) return {.rows = {.grad_logprob = one}};
  return plan.loss->by_token({one});
}

// float16 has one scale for all tokens. A confident token may have a huge upstream gradient, as
// under log(1 - p), and yet a small one for its logits. It must not make the others underflow.
Upstream real_upstream(const Plan& plan, const Backward& backward) {
  const Loss& loss = *plan.loss;
  Upstream upstream = loss.by_token(backward.upstream);
  if (plan.head.problem.input.scalar_type() == at::kHalf && backward.memory.summaries.defined())
    upstream.bound =
        loss.bound_gradient({plan.head}, loss.tightened(plan, backward.memory, upstream));
  return upstream;
}

// The upstream value by which the serving sums are to be multiplied.
Tensor upstream_for_sum(const Head& head, const Backward& backward) {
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

// The summaries and picked logits of tokens that no pass visits are zeros.
Memory new_memory(const Plan& plan, const Tensor& selection) {
  Memory memory = plan.loss->new_memory(plan.head.problem.target.sym_numel());
  memory.selection = selection;
  if (selection.defined() && selection.scalar_type() != at::kBool)
    clear({memory.summaries, memory.picked_logits});
  return memory;
}

// Whether kept exponentials give the entropy's gradient. It takes the host to find out.
bool exponentials_serve_entropy(const Head& head, const Backward& backward) {
  if (!may_correct_exponentials(head) || !may_wait_for(head.problem.input.device())) return false;
  const Plan plan = plan_call(head, backward.needed, {.work = Work::kKeepMatrix});
  Chunk all = plan.loss->all_tokens(plan, backward.memory);
  all.receive(plan.loss->by_token(backward.upstream));
  const Tensor needs_logits = all.problem.target.new_empty({all.tokens.count()}, at::kBool);
  run_picks(all.problem, all.shard, {}, {.upstream = all.upstream, .needs_logits = needs_logits});
  return !needs_logits.any().item<bool>();
}

Tensors backward_of_narrow_head(const Head& head, Backward& backward) {
  const Plan plan = plan_call(head, backward.needed, {.work = Work::kNarrowSum});
  Memory& memory = backward.memory;
  if (!backward.has_selection) memory.selection = select_tokens(head);
  if (backward.done != Work::kNarrowSum) {
    memory = new_memory(plan, memory.selection);
    run_narrow_forward(plan, memory, Work::kNarrowSum);
  }
  return run_narrow_backward(plan, memory, plan.loss->by_token(backward.upstream));
}

}  // namespace

std::pair<Tensors, Memory> run_forward(const Plan& plan, Work work, const Tensor& selection) {
  const BeneathAutograd guards;
  const LinearProblem& problem = plan.head.problem;
  Memory memory = new_memory(plan, selection);
  if (work == Work::kKeepMatrix) {
    std::tie(memory.matrix, memory.shifts) =
        plan.new_rows((selection.defined() ? selection : problem.target).sym_numel());
  }
  if (plan.backend == &kNarrowKernels) {
    run_narrow_forward(plan, memory, work);
  } else if (!problem.input.is_meta()) {
    Pass pass{memory};
    if (is_sum(work)) pass.upstream = stand_in_for(plan, work);
    memory.sums = plan.schedule->run(plan, std::move(pass));
  } else if (is_sum(work)) {
    memory.sums = new_sums(plan);
  }
  return {plan.loss->outputs(plan, memory), memory};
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

Tensors run_backward(const Head& head, Backward backward) {
  const BeneathAutograd guards;
  if (takes_narrow_kernels(head, backward.done)) return backward_of_narrow_head(head, backward);
  const Work serving = backward.serving_sum;
  Memory& memory = backward.memory;
  const bool through_entropy = backward.upstream.grad_entropy.defined();
  const bool has_exponentials = memory.shifts.defined();
  const bool uses_matrix =
      backward.done == Work::kKeepMatrix &&
      (!through_entropy || !has_exponentials || exponentials_serve_entropy(head, backward));
  // After a wrong guess this does just what a right one would have done, so the bits are the same.
  const bool runs_pass = !is_sum(serving) || backward.done != serving;
  if (runs_pass && !uses_matrix) {
    // The caller of a part still holds its matrix, so the pass writes there.
    memory = {backward.has_selection ? memory.selection : select_tokens(head), memory.summaries,
              memory.picked_logits, backward.weight_sum ? memory.matrix : Tensor()};
  }
  const Plan plan =
      plan_call(head, backward.needed,
                {.tokens = TokenRange(head, memory.selection).count(),
                 .work = uses_matrix ? Work::kKeepMatrix : serving,
                 .needs_logits = uses_matrix ? !has_exponentials : through_entropy,
                 .has_summaries = !uses_matrix && !is_sum(serving) && memory.summaries.defined()});
  const Loss& loss = *plan.loss;

  if (runs_pass) {
    const bool knows_summaries = uses_matrix || plan.uses_summaries;
    const Upstream upstream =
        is_sum(serving) ? stand_in_for(plan, serving) : real_upstream(plan, backward);
    if (!knows_summaries) memory = new_memory(plan, memory.selection);
    memory.sums = plan.schedule->run(plan, {.memory = memory,
                                            .upstream = upstream,
                                            .is_final = !is_sum(serving),
                                            .knows_summaries = knows_summaries,
                                            .knows_matrix = uses_matrix,
                                            .may_overwrite = backward.may_overwrite,
                                            .weight_sum = backward.weight_sum.value_or(Tensor())});
    backward.may_overwrite = true;
  }
  if (backward.weight_sum) return finish_part(memory.sums);
  if (serving == Work::kSumOverSoftmax) {
    Chunk all = loss.all_tokens(plan, memory);
    all.receive(loss.by_token(backward.upstream));
    return {finish_sum_over_softmax(all, memory.sums), {}, {}, {}};
  }
  return finish_sums(plan, memory.sums,
                     is_sum(serving) ? upstream_for_sum(head, backward) : Tensor(),
                     backward.may_overwrite);
}

}  // namespace flashloss::head
