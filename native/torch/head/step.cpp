// The choice of a step, and the step that holds logits: a library GEMM, then the row kernel.
#include "head/step.h"

#include <ATen/ATen.h>

#include "core/base/tuning.h"
#include "head/products.h"
#include "ops/device_kernel.h"

namespace flashloss::ops {
namespace {

using at::Tensor;

class LibraryStep : public ChunkStep {
 public:
  explicit LibraryStep(const Linear& linear) : linear_(linear) {}

  void multiply(Chunk& chunk) const override {
    linear_.apply(chunk.hidden, chunk.matrix);
    if (chunk.picks.index.defined())
      chunk.picks.logits = gather_picks(chunk.matrix, chunk.picks.index);
  }

 private:
  const Linear linear_;
};

bool suits_own_gemm(const Head& head) {
  const LinearProblem& problem = head.problem;
  const LossOptions& options = problem.options;
  // Symbolic sizes occur only while tracing, where either answer gives results of the same shapes.
  const Tensor& weight = problem.linear_weight;
  const c10::SymBool has_whole_packs =
      (weight.sym_size(1) % (kPackBytes / 2)).sym_eq(0).sym_and(weight.sym_numel().sym_gt(0));
  if (!head.has_own_gemm || !TORCH_STATICALLY_KNOWN_TRUE(has_whole_packs)) return false;
  // Its epilogue has only the quick tanh.
  if (options.softcap &&
      (options.learned_temperature.defined() ||
       float(*options.softcap * (1 / options.temperature)) > core::kQuickTanhMaxGain)) {
    return false;
  }
  // Smoothing's gradient needs a pass over the logits, which is faster over rounded ones.
  const bool wants_only_speed =
      !problem.chunks.logits_dtype && !head.stats && options.reduction != "none";
  return options.label_smoothing == 0 || !wants_only_speed;
}

}  // namespace

bool has_own_gemm(c10::Device device) {
  // A fake tensor can name a GPU that is not there.
  if (!device.is_cuda() ||
      std::max<int>(device.index(), 0) >= at::detail::getCUDAHooks().deviceCount())
    return false;
  const c10::DeviceGuard guard(device);
  const c10::Device current = guard.current_device();
  return !why_unusable(current) && cuda_queries.has_own_gemm(current.index());
}

StepKind StepKind::of(const Head& head, const HeadNeeds& needed, bool through_entropy) {
  const Tensor& input = head.problem.input;
  if (!suits_own_gemm(head)) {
    const auto dtype_from = [&](const Tensor& hidden) {
      return head.problem.chunks.logits_dtype == at::kFloat ? real_type(hidden)
                                                            : hidden.scalar_type();
    };
    StepKind kind{false, false, dtype_from(input), dtype_from(input)};
    if (distills(head)) kind.teacher_dtype = dtype_from(head.teacher.teacher_input);
    return kind;
  }
  const bool exponentials =
      head.problem.options.label_smoothing == 0 && !through_entropy && !needed[kOfScaling];
  return {true, exponentials, exponentials ? at::kBFloat16 : at::kFloat, at::kBFloat16};
}

int64_t StepKind::bytes_per_class(at::ScalarType input) const {
  return c10::elementSize(matrix_dtype) + (matrix_dtype == input ? 0 : c10::elementSize(input)) +
         (teacher_dtype ? c10::elementSize(*teacher_dtype) : 0);
}

void ChunkStep::summarize(Chunk& chunk) const {
  if (chunk.shard.summaries.defined()) return;
  chunk.problem.input = chunk.matrix;
  chunk.shard.summaries = run_cross_entropy(chunk.problem,
                                            {.stats = chunk.tracks_stats,
                                             .summaries = true,
                                             .targets_checked = true,
                                             .first_row = chunk.first_row},
                                            chunk.shard)
                              .summaries;
}

ChunkGradient ChunkStep::to_gradient(Chunk& chunk, const GradientRequest& request) const {
  const Tensor& logits = chunk.problem.input = chunk.matrix;
  const bool is_summarized = chunk.shard.summaries.defined();
  const CrossEntropyResult result =
      run_cross_entropy(chunk.problem,
                        {.stats = chunk.tracks_stats && !is_summarized,
                         .summaries = !is_summarized,
                         .gradient = true,
                         .scaling_gradients = request.scaling_gradients,
                         .gradient_buffer = logits,
                         .upstream = request.upstream,
                         .needs_quick_tanh = chunk.own_gemm,
                         .targets_checked = true,
                         .first_row = chunk.first_row},
                        chunk.shard);
  if (!is_summarized) chunk.shard.summaries = result.summaries;
  if (chunk.picks.index.defined() || request.zeroes_picks) {
    pick_gradients(chunk.problem, chunk.shard, chunk.picks,
                   {request.upstream, logits, request.zeroes_picks});
  }
  const bool is_wider = logits.scalar_type() != chunk.hidden.scalar_type();
  return {is_wider
              ? new_matrix(logits.size(0), logits.size(1), chunk.hidden.options()).copy_(logits)
              : logits,
          {},
          result.scaling_gradients};
}

std::unique_ptr<ChunkStep> make_step(const Head& head, const StepKind& kind, const Linear& linear) {
  if (distills(head)) return make_distillation_step(head.teacher, kind, linear);
  if (kind.own_gemm) return make_hopper_step(head, kind, linear.weight, linear.bias);
  return std::make_unique<LibraryStep>(linear);
}

}  // namespace flashloss::ops
