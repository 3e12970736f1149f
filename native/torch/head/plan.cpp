#include "head/plan.h"

#include "core/base/tuning.h"
#include "core/rows/scaling.h"
#include "head/narrow.h"
#include "ops/device_kernel.h"
#include "ops/settings.h"

namespace flashloss::head {
namespace {

constexpr int64_t kSmallestChunkBytes = 800 << 20, kLargestChunkBytes = 1 << 30;  // for each head
constexpr int64_t kSlabBytes = 384 << 20, kLowMemoryBytes = 256 << 20;
// A sweep takes the tokens of this many chunks together, so that its slabs do not get narrow.
constexpr int64_t kChunksInASlab = 8;

bool suits_hopper_gemm(const Head& head) {
  const LinearProblem& problem = head.problem;
  const LossOptions& options = problem.options;
  // Symbolic sizes occur only while tracing, where either answer gives results of the same shapes.
  const Tensor& weight = problem.linear_weight;
  const c10::SymBool has_whole_packs =
      (weight.sym_size(1) % (kPackBytes / 2)).sym_eq(0).sym_and(weight.sym_numel().sym_gt(0));
  if (!TORCH_STATICALLY_KNOWN_TRUE(has_whole_packs)) return false;
  // Its epilogue has only the quick tanh.
  if (options.softcap &&
      (options.learned_temperature.defined() ||
       float(*options.softcap * (1 / options.temperature)) > core::kQuickTanhMaxGain)) {
    return false;
  }
  // Other smoothing needs a pass over the logits, which is faster over rounded ones.
  const bool wants_only_speed =
      !problem.chunks.logits_dtype && !head.stats && options.reduction != "none";
  return smooths_exponentials(head) || !wants_only_speed;
}

void choose_contents(Plan& plan, const Occasion& occasion) {
  const Head& head = plan.head;
  const LossOptions& options = head.problem.options;
  // A rank's summaries are those of the whole rows, and its gradient has to be its own share.
  plan.scales_by_summaries =
      (options.learned_scale.defined() || options.learned_temperature.defined()) &&
      plan.loss->learns_scaling && !options.softcap && !head.stats && !plan.loss->spans_ranks;
  if (plan.needed[kOfScaling] && !plan.scales_by_summaries) return;
  if (occasion.has_summaries) {
    plan.contents = Contents::kGradient;
  } else if (smooths_exponentials(head) && !occasion.needs_logits) {
    plan.contents = Contents::kExponentials;
  }
}

// The same on every rank.
int64_t classes_of_a_rank(const Head& head) {
  return core::divide_up(total_classes(head), head.ranks.world_size);
}

void choose_sizes(Plan& plan) {
  // A wider matrix needs a narrow copy for its gradient.
  const Tensor& input = plan.head.problem.input;
  plan.logit_bytes =
      plan.loss->class_bytes(c10::elementSize(plan.matrix_dtype) +
                             (plan.matrix_dtype == input.scalar_type() ? 0 : input.element_size()));
  const int64_t row_bytes = classes_of_a_rank(plan.head) * plan.logit_bytes;
  const bool is_low = wants_low_memory(plan.head);
  const int64_t fitting = is_low ? kLowMemoryBytes / row_bytes
                                 : std::clamp(kChunkTokens, kSmallestChunkBytes / row_bytes,
                                              kLargestChunkBytes * plan.loss->heads / row_bytes);
  const std::optional<int64_t> given = plan.head.problem.chunks.chunk_size;
  plan.chunk_tokens = given.value_or(fitting < kWholeTiles ? std::max<int64_t>(fitting, 1)
                                                           : fitting / kWholeTiles * kWholeTiles);
  const int64_t bounded = std::min(given.value_or(kChunkTokens), int64_t(INT32_MAX));
  plan.slab_tokens = kChunksInASlab * bounded;
  plan.slab_bytes = is_low ? kLowMemoryBytes : kSlabBytes;
  if (given) plan.slab_bytes = std::min(plan.slab_bytes, bounded * row_bytes);
}

// Each chunk reads the weight, and reads and writes the sum of its gradient. In short chunks that
// takes longer than one more GEMM does. Wider types multiply more slowly.
bool has_short_chunks(const Plan& plan) {
  const LinearProblem& problem = plan.head.problem;
  const int64_t enough =
      (plan.needed[kOfWeight] ? 1024 : 256) / (problem.input.element_size() == 2 ? 1 : 8);
  return !problem.chunks.chunk_size && plan.chunk_tokens > 0 && plan.chunk_tokens < enough;
}

// Whether a sweep is better than chunks where both compute the logits again. It sums the input's
// gradient in float32, and they the weight's. Symbolic sizes get the benefit of the doubt.
bool suits_sweep(const Plan& plan, const c10::SymInt& tokens) {
  const Head& head = plan.head;
  if (!plan.loss->is_cross_entropy || TORCH_STATICALLY_KNOWN_TRUE(tokens.sym_le(plan.chunk_tokens)))
    return false;
  const c10::SymBool has_few_classes =
      sym_total_classes(head).sym_le(tokens * head.ranks.world_size);
  return has_short_chunks(plan) ||
         (plan.needed[kOfWeight] && !TORCH_STATICALLY_KNOWN_TRUE(has_few_classes));
}

// Whether a call should rather compute its logits again than sum its gradients early.
bool shuns_sums(const Plan& plan, const c10::SymInt& tokens) {
  const bool saves_memory =
      wants_low_memory(plan.head) && plan.needed[kOfWeight] && plan.loss->is_cross_entropy;
  // One chunk needs no sum either.
  if (TORCH_STATICALLY_KNOWN_TRUE(tokens.sym_le(plan.chunk_tokens))) return saves_memory;
  return (saves_memory || has_short_chunks(plan)) && suits_sweep(plan, tokens);
}

bool may_keep_matrix(const Plan& plan, const c10::SymInt& tokens) {
  if (!plan.loss->is_cross_entropy || plan.chunk_tokens == 0) return false;
  const LinearProblem& problem = plan.head.problem;
  const int64_t limit = problem.chunks.max_saved_bytes.value_or(settings::max_saved_bytes);
  const int64_t row_bytes = std::max<int64_t>(problem.linear_weight.sym_size(0).expect_int(), 1) *
                            c10::elementSize(plan.matrix_dtype);
  return TORCH_STATICALLY_KNOWN_TRUE(
      tokens.sym_le(limit < 0 ? plan.chunk_tokens : limit / row_bytes));
}

std::pair<Work, Guess> early_work(const Plan& plan, const c10::SymInt& tokens, bool eager) {
  const LossOptions& options = plan.head.problem.options;
  const bool is_frozen = plan.needed == Needs{true}, is_reduced = options.reduction != "none";
  const bool has_one_output = !plan.head.stats && plan.loss->has_one_value_a_token;
  const bool has_one_upstream = has_one_output && is_reduced;
  if (shuns_sums(plan, tokens)) {
    return {may_keep_matrix(plan, tokens) ? Work::kKeepMatrix : Work::kNothing, Guess::kNone};
  }
  if (is_frozen && has_one_output) return {Work::kSumForLoss, Guess::kNone};
  if (is_frozen && plan.loss->is_cross_entropy && options.label_smoothing == 0)
    return {Work::kSumOverSoftmax, Guess::kNoEntropy};
  // A tracer's kept matrix has to include the ignored tokens, which the sums can skip.
  if ((eager || !has_one_upstream) && may_keep_matrix(plan, tokens))
    return {Work::kKeepMatrix, Guess::kNone};
  if (has_one_upstream) return {Work::kSumForLoss, Guess::kNone};
  if (!eager || !plan.loss->has_one_value_a_token) return {Work::kNothing, Guess::kNone};
  return {is_reduced ? Work::kSumForLoss : Work::kNothing, Guess::kUniform};
}

}  // namespace

Plan plan_call(const Head& head, const Needs& needed, const Occasion& occasion) {
  const LinearProblem& problem = head.problem;
  Plan plan{head, needed, loss_of(head)};
  if (takes_narrow_kernels(head, occasion.work.value_or(Work::kNothing))) {
    plan.backend = &kNarrowKernels, plan.schedule = &kAllAtOnce;
    plan.matrix_dtype = plan.summary_dtype = problem.input.scalar_type();
    const bool works_early = needed != Needs{} && occasion.may_work_early;
    plan.work = occasion.work.value_or(works_early ? Work::kNarrowSum : Work::kNothing);
    return plan;
  }
  plan.matrix_dtype = plan.summary_dtype =
      library_logits_dtype(head, problem.input, problem.linear_bias);
  if (head.has_own_gemm && suits_hopper_gemm(head)) {
    plan.backend = &kHopperGemm;
    choose_contents(plan, occasion);
    plan.matrix_dtype = plan.contents == Contents::kLogits ? at::kFloat : at::kBFloat16;
    plan.summary_dtype = at::kBFloat16;
  }
  const Tensor& weight = problem.linear_weight;
  if (weight.sym_size(0).maybe_as_int() && weight.sym_size(1).maybe_as_int()) choose_sizes(plan);
  if (occasion.work) {
    plan.work = *occasion.work;
  } else if (needed != Needs{}) {
    std::tie(plan.work, plan.guess) = early_work(plan, occasion.tokens, occasion.eager);
    if (!occasion.may_work_early) plan.work = Work::kNothing;
  }

  // Without summaries, a sweep only spares the library short chunks. Ranks must keep to the same.
  const bool may_sweep = suits_sweep(plan, occasion.tokens), summarizes = plan.backend->summarizes;
  const bool sweeps = may_sweep && plan.work == Work::kNothing &&
                      (occasion.has_summaries ||
                       (has_short_chunks(plan) && !summarizes && !plan.loss->spans_ranks));
  if (sweeps) plan.schedule = &kSweepOverClasses;
  plan.uses_summaries =
      plan.loss->spans_ranks || (occasion.has_summaries && (sweeps || summarizes));
  // The statistics name each row's leader. Several picks need it to keep its small value, and the
  // library's sweep because its logits may differ in a slab.
  const bool may_sweep_later = may_sweep && (plan.work == Work::kNothing || head.stats ||
                                             problem.options.reduction == "none");
  plan.tracks_stats = head.stats || !plan.loss->has_one_value_a_token || plan.scales_by_summaries ||
                      (may_sweep_later && !summarizes && needed != Needs{});
  return plan;
}

// A rounded exponential is that of a logit which is off by up to 2^-8, so the call must allow
// rounding. With few classes, a pass over the logits takes no longer.
bool may_correct_exponentials(const Head& head) {
  constexpr int64_t kManyClasses = 8192;
  const LinearProblem& problem = head.problem;
  return !problem.chunks.logits_dtype && !problem.options.softcap &&
         TORCH_STATICALLY_KNOWN_TRUE(sym_total_classes(head).sym_ge(kManyClasses));
}

bool smooths_exponentials(const Head& head) {
  return head.problem.options.label_smoothing == 0 ||
         (may_correct_exponentials(head) && !head.problem.weight.defined());
}

bool wants_low_memory(const Head& head) {
  return head.problem.chunks.low_memory.value_or(settings::low_memory != 0);
}

int64_t Plan::even_chunk(int64_t tokens, int64_t most) const {
  if (head.problem.chunks.chunk_size) return chunk_tokens;
  const int64_t chunks = std::max<int64_t>(core::divide_up(tokens, most), 1);
  // The library has the best choice of kernels for round sizes.
  for (const int64_t step : {4 * kWholeTiles, kWholeTiles}) {
    const int64_t size = std::max<int64_t>(core::divide_up(tokens, chunks * step), 1) * step;
    if (size <= most) return size;
  }
  return most;
}

std::pair<Tensor, Tensor> Plan::new_rows(const c10::SymInt& tokens) const {
  const at::TensorOptions options = head.problem.input.options();
  return {new_matrix(tokens + int(smooths_apart()), head.problem.linear_weight.sym_size(0),
                     options.dtype(matrix_dtype)),
          has_exponentials() ? at::empty_symint({tokens}, options.dtype(at::kDouble)) : Tensor()};
}

bool has_own_gemm(c10::Device device) {
  // A fake tensor can name a GPU that is not there.
  if (!device.is_cuda() ||
      std::max<int>(device.index(), 0) >= at::detail::getCUDAHooks().deviceCount())
    return false;
  const c10::DeviceGuard guard(device);
  const c10::Device current = guard.current_device();
  return !why_unusable(current) && cuda_queries.has_own_gemm(current.index());
}

bool may_use_own_gemm(const Head& head) {
  const Tensor& input = head.problem.input;
  return input.scalar_type() == at::kBFloat16 &&
         head.problem.chunks.logits_dtype != at::kBFloat16 && loss_of(head)->is_cross_entropy &&
         has_own_gemm(input.device());
}

// Of the pass that takes the gradients, in an eager call that ignores no token. With
// `has_own_gemm`, it is as if the device had one.
std::string describe_plan(Needs needed, const Head& given) {
  constexpr const char* kWorkNames[] = {"nothing",         "keep_matrix",      "sum_for_loss",
                                        "sum_for_logprob", "sum_over_softmax", "narrow_sum"};
  constexpr const char* kContentNames[] = {"logits", "exponentials", "gradient"};
  Head head = given;
  head.has_own_gemm |= may_use_own_gemm(head);
  loss_of(head)->check();
  const c10::SymInt tokens = head.problem.target.sym_numel();
  const Work work = plan_call(head, needed, {tokens}).work;
  const Plan plan = plan_call(head, needed,
                              {.tokens = tokens,
                               .work = work,
                               .has_summaries = work == Work::kNothing && needed != Needs{}});
  return c10::str("loss=", plan.loss->name, " schedule=", plan.schedule->name,
                  " gemm=", plan.backend->name, " matrix=", kContentNames[int(plan.contents)],
                  " dtype=", plan.matrix_dtype, " chunk=", plan.chunk_tokens,
                  " work=", kWorkNames[int(plan.work)]);
}

}  // namespace flashloss::head
