// The head under autograd. It corrects the plan's guess from the last backward.
#include "autograd/head.h"

#include <ATen/autocast_mode.h>
#include <c10/util/hash.h>

#include "autograd/cross_entropy.h"
#include "autograd/formula_parts.h"
#include "autograd/guess.h"
#include "head/head.h"
#include "head/narrow.h"

namespace flashloss::autograd {
namespace {

using head::Guess;
using head::Work;

// The work that would have served each head's last backward. The host has to choose which GEMMs to
// launch, so unlike the kernels' histories these are the host's.
std::atomic<int8_t> last_served[core::kHistorySlots];  // one more than the Work; 0 before the first

// Calls visit(hidden, weight, bias) for each linear layer.
template <class Visit>
void for_each_layer(Head& head, Visit visit) {
  using Named = Members::Named;
  LinearProblem& own = head.problem;
  visit(Named{"input", &own.input}, Named{"linear_weight", &own.linear_weight},
        Named{"linear_bias", &own.linear_bias});
  auto& [hidden, weight, bias, divergence] = head.teacher;
  if (hidden.defined())
    visit(Named{"teacher_input", &hidden}, Named{"teacher_weight", &weight},
          Named{"teacher_bias", &bias});
}

// Only the hidden states are cast here. The weight and bias are cast beneath autograd.
void apply_autocast(Members::Named hidden, Members::Named weight, Members::Named bias) {
  Tensor& input = *hidden.tensor;
  const c10::DeviceType device = input.device().type();
  const bool autocasts = at::autocast::is_autocast_available(device) &&
                         at::autocast::is_autocast_enabled(device) &&
                         at::autocast::is_eligible(input, device);
  if (autocasts) input = input.to(at::autocast::get_autocast_dtype(device));
  ops::check_float(hidden.name, input);
  for (const auto& [name, tensor] : {weight, bias}) {
    if (!tensor->defined()) continue;
    const at::ScalarType dtype = tensor->scalar_type();
    const bool may_be_wide = tensor == bias.tensor && input.element_size() == 2;
    TORCH_CHECK(dtype == input.scalar_type() || (may_be_wide && dtype == at::kFloat) ||
                    (autocasts && dtype != at::kDouble),
                "flashloss: ", name, " must have the ", hidden.name, "'s dtype, ",
                input.scalar_type(), may_be_wide ? ", or Float" : "", ", but got ", dtype);
  }
}

// Under autocast stock saves casts, which no later write to a parameter reaches. The node's edges
// still lead to the parameters, so that their gradients are not rounded twice. The casts' own graph
// serves a second derivative.
void take_casts(Members::Named hidden, Members::Named weight, Members::Named bias) {
  const at::AutoGradMode record(true);
  const at::ScalarType dtype = hidden.tensor->scalar_type();
  *weight.tensor = at::autocast::cached_cast(dtype, *weight.tensor, hidden.tensor->device().type());
  if (bias.tensor->defined() && bias.tensor->scalar_type() != dtype)
    *bias.tensor = bias.tensor->clone();
}

struct HeadLoss : LossOf<HeadLoss> {
  Head head;
  int64_t formula_address;  // as a number, which autograd can save
  Guess guess = Guess::kNone;
  Tensor summaries, picked_logits;  // for a backward that does not see whole rows

  explicit HeadLoss(Head head = {}, HeadFormula formula = nullptr)
      : head(std::move(head)), formula_address(reinterpret_cast<int64_t>(formula)) {}

  void visit(Members& members) override {
    Head::for_each_member(head, members);
    members("formula", formula_address);
    members("guess", guess);
    members("summaries", summaries);
    members("picked_logits", picked_logits);
  }

  Inputs inputs() override {
    LinearProblem& problem = head.problem;
    Inputs tensors{&problem.input, &problem.linear_weight, &problem.linear_bias};
    if (head::loss_of(head)->learns_scaling)
      tensors.append({&problem.options.learned_scale, &problem.options.learned_temperature});
    return tensors;
  }

  bool reads(const Tensor&) const override {
    return guess != Guess::kNone || done() != Work::kSumForLoss;
  }

  Tensors forward(const Step& step) override {
    head.problem.target = head.problem.target.contiguous();  // stock saves this copy too
    head::loss_of(head)->check();
    if (step.needed.any()) {
      head.uncast_dtype = head.problem.linear_weight.scalar_type();
      for_each_layer(head, take_casts);
    }
    const Tensor selection = step.eager ? head::select_tokens(head) : Tensor();
    const c10::SymInt tokens = (selection.defined() ? selection : head.problem.target).sym_numel();
    const head::Plan plan =
        head::plan_call(head, needs_of(step), {tokens, {}, step.eager, step.may_work_early});
    guess = plan.guess;
    const Work work = step.may_work_early ? work_after_history(step, plan.work) : Work::kNothing;
    early.kind = int64_t(work);
    const auto [outputs, memory] =
        step.eager ? head::run_forward(plan, work, selection) : head::trace_forward(plan, work);
    if (plan.loss->is_cross_entropy) {
      summaries = memory.summaries;
      picked_logits = memory.picked_logits;
    }
    // Even without early work, an eager backward is glad not to count the tokens again.
    if (step.may_work_early && (step.eager || work != Work::kNothing))
      early.tensors = memory.to_list();
    return outputs;
  }

  Tensors backward(const Step& step, const Tensors& gradients) override {
    head::Backward backward{.needed = needs_of(step),
                            .upstream = upstream_of(gradients),
                            .done = done(),
                            .memory = head::Memory::from(early.tensors)};
    backward.has_selection = !early.tensors.empty() && (step.record || done() == Work::kKeepMatrix);
    backward.memory.summaries = summaries;
    backward.memory.picked_logits = picked_logits;
    find_serving_sum(step, backward);
    backward.may_overwrite = !step.is_retained() && step.claim_early_work();
    // Work that was guessed wrongly is then freed before it is done again.
    early.tensors.clear();

    const Tensors found =
        (step.eager ? head::run_backward : head::trace_backward)(head, std::move(backward));
    if (needs_of(step)[head::kOfScaling])
      return {found[0], found[1], found[2], found[3][0], found[3][1]};
    return found;
  }

  Tensors formula() const override {
    TORCH_CHECK(
        formula_address,
        "flashloss.distributed.linear_cross_entropy has first-order gradients only, and none for "
        "class or sample weights: no double backward, forward mode or torch.func");
    const LinearProblem& problem = head.problem;
    head::loss_of(head)->check();
    const Targets targets(problem.target, head::token_shape(head), problem.options.ignore_index, {},
                          at::kFloat);
    const auto logits_of = [&](const Tensor& hidden, const Tensor& weight, const Tensor& bias) {
      const head::Linear linear(head, hidden, weight, bias);
      const at::ScalarType dtype =
          head.has_own_gemm || head::takes_narrow_kernels(head, Work::kNothing)
              ? ops::real_type(hidden)
              : head::library_logits_dtype(head, hidden, bias);
      const at::ScalarType of_sum =
          bias.defined() ? c10::promoteTypes(dtype, linear.bias.scalar_type()) : dtype;
      const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
      return at::linear(at::where(targets.kept.unsqueeze(-1), hidden, 0).to(of_sum),
                        linear.weight.to(of_sum), bias.defined() ? linear.bias.to(of_sum) : bias)
          .to(dtype);
    };
    const CrossEntropyProblem rows{
        logits_of(problem.input, problem.linear_weight, problem.linear_bias), problem.target,
        problem.weight, problem.options, -1};
    return reinterpret_cast<HeadFormula>(formula_address)(head, rows, logits_of);
  }

  int64_t count_parts() const override {
    if (!formula_address) return 0;
    return parts_for(head.problem.target.numel() * head::total_classes(head), samples());
  }

  void keep_part(const Part& part, Tensors& upstream) override {
    const int64_t dim = longest_dim(samples());
    const Tensor divisor = head::mean_divisor(head);
    for_each_layer(head, [&](auto hidden, auto...) { part.keep(*hidden.tensor, dim - 1); });
    part.keep(head.problem.target, dim);
    part.keep(head.index, dim - 1);
    const int64_t output_dim = head::loss_of(head)->has_one_value_a_token ? dim : dim - 1;
    keep_part_of_samples(part, output_dim, head.problem.options, divisor, upstream);
  }

 private:
  static head::Needs needs_of(const Step& step) {
    return {step.needed[0], step.needed[1], step.needed[2], step.needed[3] || step.needed[4]};
  }

  at::IntArrayRef samples() const {
    return head.problem.input.sizes().slice(0, head.problem.input.dim() - 1);
  }

  Work done() const { return early.tensors.empty() ? Work::kNothing : Work{early.kind}; }

  bool is_reduced() const { return head.problem.options.reduction != "none"; }

  size_t kind() const {
    return c10::get_hash(head::total_classes(head), head.problem.input.size(-1), is_reduced(),
                         head.stats, !head::loss_of(head)->is_cross_entropy, int64_t(guess));
  }

  // The work that would have served the last backward, in place of a guess.
  Work work_after_history(const Step& step, Work planned) {
    if (guess == Guess::kNone || !step.eager) return planned;
    early.history_slot = next_history_slot(kind());
    const Work last{last_served[early.history_slot] - 1};
    if (int(last) < 0) return planned;
    if (last == Work::kNothing) return last;
    // Heads of other kinds may share a slot, and a wait that was possible may no longer be.
    if (guess == Guess::kNoEntropy || last == Work::kSumOverSoftmax) return planned;
    const bool can_be_checked = (last == Work::kSumForLoss && is_reduced()) ||
                                head::may_wait_for(head.problem.input.device());
    return can_be_checked && (head.stats || last == Work::kSumForLoss) ? last : Work::kNothing;
  }

  void find_serving_sum(const Step& step, head::Backward& backward) const {
    if (guess == Guess::kNoEntropy) {
      if (!backward.upstream.grad_entropy.defined()) backward.serving_sum = Work::kSumOverSoftmax;
    } else if (guess == Guess::kUniform && step.eager) {
      if (!backward.has_selection) backward.memory.selection = head::select_tokens(head);
      backward.has_selection = backward.upstream_is_uniform = true;
      backward.serving_sum =
          head::sum_that_serves(head, backward.upstream, backward.memory.selection);
    } else if (done() == Work::kSumForLoss) {
      backward.serving_sum = Work::kSumForLoss;
    }
    if (early.history_slot < 0) return;
    note_backward_of(kind());
    last_served[early.history_slot] = int8_t(backward.serving_sum) + 1;
  }
};

// With what depends on the moment of the call, so that the backward agrees.
Head settled(Head head) {
  for_each_layer(head, apply_autocast);
  head.problem.chunks.low_memory = head::wants_low_memory(head);
  head.has_own_gemm = head::may_use_own_gemm(head);
  return head;
}

}  // namespace

Tensors run_head(Head head, HeadFormula formula) {
  return differentiate(HeadLoss(settled(std::move(head)), formula));
}

std::tuple<Tensor, Tensor, int64_t, bool> plan_token_loss(head::Needs needed,
                                                          const LinearProblem& problem) {
  const Head head = settled({.problem = problem, .stats = true});
  head::loss_of(head)->check();
  const Tensor selection = head::select_tokens(head);
  const int64_t tokens = head::TokenRange(head, selection).count();
  // The parts do what a mean's early work would.
  const head::Plan plan = head::plan_call(head, needed, {tokens});
  const bool takes_parts = plan.work == Work::kSumForLoss && tokens > 0 && !problem.input.is_meta();
  return {head.problem.input, selection,
          takes_parts ? plan.even_chunk(tokens, plan.chunk_tokens) : 0, head.has_own_gemm};
}

Tensors cross_entropy_of_head(const Head& head, const CrossEntropyProblem& rows, LogitsOf) {
  return cross_entropy_formula(rows, head.stats);
}

Tensor linear_cross_entropy(const LinearProblem& problem) {
  return run_head({problem}, cross_entropy_of_head)[0];
}

StatsTuple linear_cross_entropy_with_stats(const LinearProblem& problem) {
  return as_tuple(run_head({.problem = problem, .stats = true}, cross_entropy_of_head));
}

Tensors sharded_linear_cross_entropy(const LinearProblem& problem, const Ranks& ranks, bool stats) {
  return run_head({.problem = problem, .ranks = ranks, .stats = stats}, nullptr);
}

}  // namespace flashloss::autograd
