// The back end on our own GEMM, whose epilogue summarises the rows. kernels/cuda/gemm/ has it.
#include <ATen/record_function.h>

#include "core/losses/logits_gemm.h"
#include "generated/DeviceKernels.h"
#include "head/plan.h"
#include "ops/cross_entropy_call.h"
#include "ops/targets.h"

namespace flashloss::head {
namespace {

using Output = core::LogitsGemmCall::Output;

Tensor padded(const Tensor& by_class) {
  if (!by_class.defined()) return by_class;
  return at::constant_pad_nd(by_class.to(at::kFloat), {0, core::LogitsGemmCall::kPadding});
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

// The RowGradient of each token.
Tensor terms_of(const Chunk& chunk) {
  constexpr int64_t kWords = sizeof(core::RowGradient<float>) / sizeof(float);
  const Tensor terms = chunk.hidden.new_empty({chunk.tokens.count(), kWords}, at::kFloat);
  run_picks(chunk.problem, chunk.shard, {}, {.upstream = chunk.upstream, .terms = terms});
  return terms;
}

Gemm prepare_hopper_gemm(const Plan& plan, const Linear& linear) {
  // Even smoothing needs only each row's mean logit, which the epilogue need not find.
  const bool takes_totals = plan.head.problem.options.label_smoothing != 0 &&
                            smooths_exponentials(plan.head) && plan.contents != Contents::kGradient;
  return [&plan, &linear, takes_totals, whole = with_aligned_rows(linear.weight),
          bias = padded(linear.bias),
          soft_targets = takes_totals ? Tensor() : padded(soft_targets_of(plan.head)),
          mean_bias = takes_totals && linear.bias.defined() ? linear.bias.mean(at::kDouble)
                                                            : Tensor()](Chunk& chunk) {
    const Tensor hidden = with_aligned_rows(chunk.hidden);
    const Tensor weight = whole.narrow(0, chunk.first_class, chunk.classes);
    const auto by_class = [&](const Tensor& values) {
      return values.defined() ? values.const_data_ptr<float>() + chunk.first_class : nullptr;
    };
    RECORD_FUNCTION("flashloss::logits_gemm", std::vector<c10::IValue>({hidden, weight.t()}));
    const Tensor &matrix = chunk.problem.input, &room = chunk.room_for_summaries;
    const Tensor summaries = room.defined() ? room : new_summaries(hidden.size(0), hidden);
    const Tensor terms = plan.contents == Contents::kGradient ? terms_of(chunk) : Tensor();
    const bool is_summarized = chunk.shard.summaries.defined();
    const Tensor index = is_summarized ? Tensor() : chunk.picks.index;
    if (!is_summarized) chunk.shard.summaries = summaries;
    if (index.defined())
      chunk.picks.logits = at::empty(index.sizes(), hidden.options().dtype(at::kFloat));
    Binding binding(hidden.device());
    core::LogitsGemmCall call{
        .tokens = int(hidden.size(0)),
        .classes = int(weight.size(0)),
        .hidden = int(hidden.size(1)),
        .input = read_address(hidden),
        .weight = read_address(weight),
        .input_pitch = hidden.stride(0),
        .weight_pitch = weight.stride(0),
        .bias = by_class(bias),
        .soft_targets = by_class(soft_targets),
        .soft_share =
            float(chunk.problem.options.label_smoothing / double(total_classes(plan.head))),
        .weight_total = takes_totals ? linear.weight_total().const_data_ptr<float>() : nullptr,
        .mean_bias = static_cast<const double*>(read_address(mean_bias)),
        .targets = bind_targets(binding, chunk.problem.target, chunk.problem.options.ignore_index,
                                total_classes(plan.head)),
        .first_class = chunk.shard.first_class,
        .scaling_options = bind_scaling(binding, chunk.problem.options),
        .tracks_stats = plan.tracks_stats,
        .finds_leaders = plan.tracks_stats && !plan.scales_by_summaries,
        .output = !matrix.defined()         ? Output::kNothing
                  : terms.defined()         ? Output::kGradient
                  : plan.has_exponentials() ? Output::kExponentials
                                            : Output::kLogits,
        .matrix = write_address(matrix),
        .matrix_pitch = matrix.defined() ? matrix.stride(0) : 0,
        .shifts = static_cast<double*>(write_address(chunk.shifts)),
        .summaries = write_address(summaries),
        .terms = static_cast<const core::RowGradient<float>*>(read_address(terms)),
        .through_entropy = chunk.upstream.grad_entropy.defined(),
        .picks = index.defined() ? int(index.size(1)) : 0,
        .index = static_cast<const int64_t*>(read_address(index)),
        .picked_logits = static_cast<float*>(write_address(chunk.picks.logits))};
    kernels::logits_gemm(hidden.device(), call);
  };
}

}  // namespace

const Backend kHopperGemm{"hopper", true, prepare_hopper_gemm};

}  // namespace flashloss::head
