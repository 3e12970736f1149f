// The head under autograd. It decides what a forward does early; head/ does it.
#include "autograd/head.h"

#include <ATen/autocast_mode.h>
#include <c10/util/hash.h>

#include "autograd/cross_entropy.h"
#include "autograd/formula_parts.h"
#include "autograd/guess.h"
#include "head/head.h"
#include "head/products.h"

namespace flashloss::autograd {
namespace {

using Work = ops::EarlyHeadWork;

// The work that would have served each head's last backward. The host has to choose which GEMMs to
// launch, so unlike the kernels' histories these are the host's.
std::atomic<int8_t> last_served[core::kHistorySlots];  // one more than the Work; 0 before the first

struct HeadLoss : LossOf<HeadLoss> {
  // How the early work is chosen, which tells the backward how to find the work that would serve
  // it.
  enum Choice : int64_t {
    kFixed,
    kGuessUniform,    // that every token gets one upstream value, through one output
    kGuessNoEntropy,  // for a frozen head
  };

  Head head;
  int64_t choice = kFixed;
  Tensor shard_summaries;  // which a backward could not compute again without the other ranks

  explicit HeadLoss(Head head = {}) : head(std::move(head)) {}

  void visit(Members& members) override {
    Head::for_each_member(head, members);
    members("choice", choice);
    members("summaries", shard_summaries);
  }

  Inputs inputs() override {
    LinearProblem& problem = head.problem;
    Inputs tensors{&problem.input, &problem.linear_weight, &problem.linear_bias};
    if (!head.index.defined() && !ops::distills(head))
      tensors.append({&problem.options.learned_scale, &problem.options.learned_temperature});
    return tensors;
  }

  bool reads(const Tensor&) const override {
    return choice != kFixed || done() != Work::kSumForLoss;
  }

  Tensors forward(const Step& step) override {
    head.problem.target = head.problem.target.contiguous();  // stock saves this copy too
    const ops::HeadNeeds needed = needs_of(step);
    ops::check_head(head);
    if (step.needed.any()) take_casts();
    Tensors outputs, memory;
    if (step.eager) {
      const Tensor selection = ops::select_tokens(head);
      choose_work(step, ops::count_selected(head, selection));
      ops::HeadForward result = ops::head_forward(head, needed, Work{early.kind}, selection);
      outputs = std::move(result.outputs);
      memory = result.memory.to_list();
    } else {
      choose_work(step, head.problem.target.sym_numel());
      std::tie(outputs, memory) = dispatch::_head_forward(early.kind, needed, head);
      memory = ops::empty_as_absent(std::move(memory));
    }
    if (head.ranks.total_classes) shard_summaries = ops::HeadMemory::from(memory).summaries;
    // Even without early work, an eager backward is glad not to count the tokens again.
    if (step.may_work_early && (step.eager || Work{early.kind} != Work::kNothing))
      early.tensors = std::move(memory);
    return outputs;
  }

  Tensors backward(const Step& step, const Tensors& gradients) override {
    ops::HeadBackward backward{.needed = needs_of(step),
                               .upstream = upstream_of(gradients),
                               .done = done(),
                               .memory = ops::HeadMemory::from(early.tensors)};
    backward.has_selection = !early.tensors.empty() && (step.record || done() == Work::kKeepMatrix);
    if (shard_summaries.defined()) backward.memory.summaries = shard_summaries;
    find_serving_sum(step, backward);
    backward.may_overwrite = !step.is_retained() && step.claim_early_work();
    // Work that was guessed wrongly is then freed before it is done again.
    early.tensors.clear();

    Tensors found;
    if (step.eager) {
      const auto all = ops::head_backward(head, std::move(backward));
      found.assign(all.begin(), all.end());
    } else {
      found = dispatch::_head_backward(
          backward.upstream, ops::absent_as_empty(backward.memory.to_list(), head.problem.input),
          int64_t(backward.done), int64_t(backward.serving_sum), backward.needed, head);
    }
    if (needs_of(step)[ops::kOfScaling])
      return {found[0], found[1], found[2], found[3][0], found[3][1]};
    return found;
  }

  Tensors formula() const override {
    TORCH_CHECK(
        !head.ranks.total_classes,
        "flashloss.distributed.linear_cross_entropy has first-order gradients only, and none for "
        "class or sample weights: no double backward, forward mode or torch.func");
    const LinearProblem& problem = head.problem;
    const Targets targets(problem.target, ops::check_head(head).samples,
                          problem.options.ignore_index, {}, at::kFloat);
    const bool rounds = problem.chunks.logits_dtype != at::kFloat && !head.has_own_gemm;
    const auto logits_of = [&](const Tensor& hidden, const Tensor& weight, const Tensor& bias) {
      const ops::Linear linear(weight, bias, hidden.scalar_type(), problem.chunks.logits_dtype);
      const auto operand = [&](const Tensor& tensor) {
        return tensor.defined() && !rounds ? tensor.to(ops::real_type(hidden)) : tensor;
      };
      return at::linear(operand(at::where(targets.kept.unsqueeze(-1), hidden, 0)),
                        operand(linear.weight), operand(linear.bias));
    };
    const CrossEntropyProblem rows{
        logits_of(problem.input, problem.linear_weight, problem.linear_bias), problem.target,
        problem.weight, problem.options, -1};
    if (ops::distills(head)) {
      const auto& [hidden, weight, bias, divergence] = head.teacher;
      return distillation_formula({rows, logits_of(hidden, weight, bias), divergence}, head.stats);
    }
    return head.index.defined() ? Tensors{picks_formula(rows, head.index)}
                                : cross_entropy_formula(rows, head.stats);
  }

  int64_t count_parts() const override {
    if (head.ranks.total_classes) return 0;
    return parts_for(head.problem.target.numel() * ops::total_classes(head), samples());
  }

  void keep_part(const Part& part, Tensors& upstream) override {
    const int64_t dim = longest_dim(samples());
    const Tensor divisor = ops::mean_divisor(head);
    part.keep(head.problem.input, dim - 1);
    part.keep(head.teacher.teacher_input, dim - 1);
    part.keep(head.problem.target, dim);
    part.keep(head.index, dim - 1);
    keep_part_of_samples(part, head.index.defined() ? dim - 1 : dim, head.problem.options, divisor,
                         upstream);
  }

 private:
  static ops::HeadNeeds needs_of(const Step& step) {
    return {step.needed[0], step.needed[1], step.needed[2], step.needed[3] || step.needed[4]};
  }

  // Under autocast stock saves casts, which no later write to a parameter reaches. The node's edges
  // still lead to the parameters, so that their gradients are not rounded twice. The casts' own
  // graph serves a second derivative.
  void take_casts() {
    const at::AutoGradMode record(true);
    const auto cast = [](const Tensor& hidden, Tensor& weight, Tensor& bias) {
      weight = at::autocast::cached_cast(hidden.scalar_type(), weight, hidden.device().type());
      if (bias.defined() && bias.scalar_type() != hidden.scalar_type()) bias = bias.clone();
    };
    LinearProblem& problem = head.problem;
    head.uncast_dtype = problem.linear_weight.scalar_type();
    cast(problem.input, problem.linear_weight, problem.linear_bias);
    auto& [hidden, weight, bias, divergence] = head.teacher;
    if (ops::distills(head)) cast(hidden, weight, bias);
  }

  at::IntArrayRef samples() const {
    return head.problem.input.sizes().slice(0, head.problem.input.dim() - 1);
  }

  Work done() const { return early.tensors.empty() ? Work::kNothing : Work{early.kind}; }

  bool is_reduced() const { return head.problem.options.reduction != "none"; }

  size_t kind() const {
    return c10::get_hash(ops::total_classes(head), head.problem.input.size(-1), is_reduced(),
                         head.stats, ops::distills(head), choice);
  }

  void choose_work(const Step& step, const c10::SymInt& tokens) {
    if (step.needed.none()) return;
    const bool is_frozen = step.needed == 1, has_picks = head.index.defined();
    const bool has_one_output = !head.stats && !has_picks,
               has_one_upstream = has_one_output && is_reduced();
    // A tracer's kept matrix has to include the ignored tokens, which the sums can skip.
    const bool may_keep = step.eager || !has_one_upstream;
    Work chosen = Work::kNothing;
    if (is_frozen && has_one_output) {
      chosen = Work::kSumForLoss;
    } else if (is_frozen && head.problem.options.label_smoothing == 0 && !ops::distills(head)) {
      choice = kGuessNoEntropy;
      chosen = Work::kSumOverSoftmax;
    } else if (may_keep && ops::may_keep_matrix(head, needs_of(step), tokens)) {
      chosen = Work::kKeepMatrix;
    } else if (has_one_upstream) {
      chosen = Work::kSumForLoss;
    } else if (step.eager && !has_picks) {
      choice = kGuessUniform;
      chosen = is_reduced() ? Work::kSumForLoss : Work::kNothing;
    }
    if (!step.may_work_early) return;
    if (choice != kFixed && step.eager) {
      early.history_slot = next_history_slot(kind());
      if (const int last = last_served[early.history_slot])
        chosen = fitting_choice(Work{last - 1}, chosen);
    }
    early.kind = int64_t(chosen);
  }

  // Heads of other kinds may share a slot, and a wait that was possible may no longer be.
  Work fitting_choice(Work last, Work otherwise) const {
    if (last == Work::kNothing) return last;
    if (choice == kGuessNoEntropy || last == Work::kSumOverSoftmax) return otherwise;
    const bool can_be_checked = (last == Work::kSumForLoss && is_reduced()) ||
                                ops::may_wait_for(head.problem.input.device());
    return can_be_checked && (head.stats || last == Work::kSumForLoss) ? last : Work::kNothing;
  }

  void find_serving_sum(const Step& step, ops::HeadBackward& backward) const {
    if (choice == kGuessNoEntropy) {
      if (!backward.upstream.grad_entropy.defined()) backward.serving_sum = Work::kSumOverSoftmax;
    } else if (choice == kGuessUniform && step.eager) {
      if (!backward.has_selection) backward.memory.selection = ops::select_tokens(head);
      backward.has_selection = backward.upstream_is_uniform = true;
      backward.serving_sum =
          ops::sum_that_serves(head, backward.upstream, backward.memory.selection);
    } else if (done() == Work::kSumForLoss) {
      backward.serving_sum = Work::kSumForLoss;
    }
    if (early.history_slot < 0) return;
    note_backward_of(kind());
    last_served[early.history_slot] = int8_t(backward.serving_sum) + 1;
  }
};

// The hidden states as the GEMM takes them. The weight and bias are cast beneath autograd.
Tensor after_autocast(Members::Named hidden, std::initializer_list<Members::Named> parameters) {
  Tensor input = *hidden.tensor;
  const c10::DeviceType device = input.device().type();
  const bool autocasts = at::autocast::is_autocast_available(device) &&
                         at::autocast::is_autocast_enabled(device) &&
                         at::autocast::is_eligible(input, device);
  if (autocasts) input = input.to(at::autocast::get_autocast_dtype(device));
  ops::check_float(hidden.name, input);
  for (const auto& [name, tensor] : parameters) {
    TORCH_CHECK(!tensor->defined() || tensor->scalar_type() == input.scalar_type() ||
                    (autocasts && tensor->scalar_type() != at::kDouble),
                "flashloss: ", name, " must have the ", hidden.name, "'s dtype, ",
                input.scalar_type(), ", but got ", tensor->scalar_type());
  }
  return input;
}

}  // namespace

Tensors run_head(Head head) {
  LinearProblem& problem = head.problem;
  Tensor& input = problem.input;
  input = after_autocast({"input", &input}, {{"linear_weight", &problem.linear_weight},
                                             {"linear_bias", &problem.linear_bias}});
  if (ops::distills(head)) {
    auto& [hidden, weight, bias, divergence] = head.teacher;
    hidden = after_autocast({"teacher_input", &hidden},
                            {{"teacher_weight", &weight}, {"teacher_bias", &bias}});
  }
  // Decided here, since beneath a tracer the tensors have no device.
  head.has_own_gemm = input.scalar_type() == at::kBFloat16 && !ops::distills(head) &&
                      problem.chunks.logits_dtype != at::kBFloat16 &&
                      ops::has_own_gemm(input.device());
  return differentiate(HeadLoss(std::move(head)));
}

Tensor linear_cross_entropy(const LinearProblem& problem) { return run_head({problem})[0]; }

StatsTuple linear_cross_entropy_with_stats(const LinearProblem& problem) {
  return as_tuple(run_head({.problem = problem, .stats = true}));
}

Tensors sharded_linear_cross_entropy(const LinearProblem& problem, const Ranks& ranks, bool stats) {
  return run_head({.problem = problem, .ranks = ranks, .stats = stats});
}

}  // namespace flashloss::autograd
