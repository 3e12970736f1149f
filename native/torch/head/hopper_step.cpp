// The step on our own GEMM, whose epilogue summarises the rows.
#include <ATen/ATen.h>
#include <ATen/record_function.h>

#include "core/base/tuning.h"
#include "core/losses/logits_gemm.h"
#include "generated/DeviceKernels.h"
#include "head/products.h"
#include "head/step.h"
#include "ops/cross_entropy_call.h"
#include "ops/targets.h"

namespace flashloss::ops {
namespace {

using at::Tensor;
using Output = core::LogitsGemmCall::Output;

// With rows that the copy engine can read.
Tensor aligned(const Tensor& matrix) {
  const bool is_aligned = matrix.stride(1) == 1 && matrix.stride(0) >= matrix.size(1) &&
                          matrix.stride(0) * 2 % kPackBytes == 0 &&
                          reinterpret_cast<uintptr_t>(read_address(matrix)) % kPackBytes == 0;
  return is_aligned ? matrix : at::empty(matrix.sizes(), matrix.options()).copy_(matrix);
}

Tensor padded_to_tiles(const Tensor& by_class) {
  if (!by_class.defined()) return by_class;
  const int64_t tiles = by_class.size(0) / core::kGemmTileClasses + 1;
  return at::constant_pad_nd(by_class.to(at::kFloat),
                             {0, tiles * core::kGemmTileClasses - by_class.size(0)});
}

Tensor soft_targets_of(const Head& head) {
  const LinearProblem& problem = head.problem;
  if (problem.options.label_smoothing == 0) return {};
  const int64_t classes = problem.linear_weight.size(0);
  const Tensor shares =
      at::full({classes}, problem.options.label_smoothing / double(total_classes(head)),
               problem.input.options().dtype(at::kFloat));
  return problem.weight.defined()
             ? shares * problem.weight.narrow(0, head.ranks.first_class, classes).to(at::kFloat)
             : shares;
}

class HopperStep : public ChunkStep {
 public:
  HopperStep(const Head& head, bool exponentials, const Tensor& weight, const Tensor& bias)
      : exponentials_(exponentials),
        total_classes_(total_classes(head)),
        weight_(aligned(weight)),
        bias_(padded_to_tiles(bias)),
        soft_targets_(padded_to_tiles(soft_targets_of(head))) {}

  void multiply(Chunk& chunk) const override {
    const Tensor hidden = aligned(chunk.hidden);
    RECORD_FUNCTION("flashloss::logits_gemm", std::vector<c10::IValue>({hidden, weight_.t()}));
    const Tensor &matrix = chunk.matrix, &index = chunk.picks.index;
    const Tensor& room = chunk.room_for_summaries;
    chunk.shard.summaries = room.defined() ? room : new_summaries(hidden.size(0), hidden);
    if (index.defined())
      chunk.picks.logits = at::empty(index.sizes(), hidden.options().dtype(at::kFloat));
    Binding binding(hidden.device());
    core::LogitsGemmCall call{
        .tokens = int(hidden.size(0)),
        .classes = int(weight_.size(0)),
        .hidden = int(hidden.size(1)),
        .input = read_address(hidden),
        .weight = read_address(weight_),
        .input_pitch = hidden.stride(0),
        .weight_pitch = weight_.stride(0),
        .bias = static_cast<const float*>(read_address(bias_)),
        .soft_targets = static_cast<const float*>(read_address(soft_targets_)),
        .targets = bind_targets(binding, chunk.problem.target, chunk.problem.options.ignore_index,
                                total_classes_),
        .first_class = chunk.shard.first_class,
        .scaling_options = bind_scaling(binding, chunk.problem.options),
        .tracks_stats = chunk.tracks_stats,
        .output = !matrix.defined() ? Output::kNothing
                  : exponentials_   ? Output::kExponentials
                                    : Output::kLogits,
        .matrix = write_address(matrix),
        .matrix_pitch = matrix.defined() ? matrix.stride(0) : 0,
        .shifts = static_cast<double*>(write_address(chunk.shifts)),
        .summaries = write_address(chunk.shard.summaries),
        .picks = index.defined() ? int(index.size(1)) : 0,
        .index = static_cast<const int64_t*>(read_address(index)),
        .picked_logits = static_cast<float*>(write_address(chunk.picks.logits))};
    kernels::logits_gemm(hidden.device(), call);
  }

  ChunkGradient to_gradient(Chunk& chunk, const GradientRequest& request) const override {
    if (!exponentials_) return ChunkStep::to_gradient(chunk, request);
    chunk.problem.input = chunk.matrix;
    const Tensor& room = chunk.room_for_row_factors;
    const PickRequest picks{
        request.upstream, chunk.matrix, request.zeroes_picks,
        room.defined() ? room : chunk.shifts.new_empty({chunk.shifts.size(0), 1})};
    // Nearly every row is multiplied by 1, and is not touched.
    scale_into(chunk.matrix, chunk.matrix,
               choose_row_factors(chunk.problem, chunk.shard, chunk.picks, picks, chunk.shifts));
    pick_gradients(chunk.problem, chunk.shard, chunk.picks, picks);
    return {chunk.matrix, picks.row_factors};
  }

 private:
  const bool exponentials_;
  const int64_t total_classes_;
  const Tensor weight_, bias_, soft_targets_;
};

}  // namespace

std::unique_ptr<ChunkStep> make_hopper_step(const Head& head, const StepKind& kind,
                                            const Tensor& weight, const Tensor& bias) {
  return std::make_unique<HopperStep>(head, kind.exponentials, weight, bias);
}

}  // namespace flashloss::ops
