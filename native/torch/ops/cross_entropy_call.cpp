#include "ops/cross_entropy_call.h"

#include <ATen/ATen.h>

#include "core/losses/row_summary.h"
#include "generated/DeviceKernels.h"
#include "ops/targets.h"

namespace flashloss::ops {
namespace {

int64_t summary_words(const at::Tensor& input) {
  const bool wide = input.scalar_type() == at::kDouble;
  return (wide ? sizeof(core::RowSummary<double>) : sizeof(core::RowSummary<float>)) / 8;
}

// Each row's log-sum-exp from those of its slices, in float64.
at::Tensor merge_partial_lse(const at::Tensor& partial_lse) {
  const at::Tensor parts = partial_lse.contiguous();
  const at::Tensor lse =
      at::empty(parts.sizes().slice(0, parts.dim() - 1), parts.options().dtype(at::kDouble));
  core::CrossEntropyCall call;
  call.samples = bind_rows(parts.dim() - 1, {{parts, call.logits}});
  call.classes = parts.size(-1);

  call.lse = output_values(lse);
  kernels::cross_entropy(parts.device(), call);
  return lse;
}

}  // namespace

at::ScalarType probability_type(const CrossEntropyProblem& problem) {
  const at::ScalarType dtype = problem.target.scalar_type();
  return dtype == problem.input.scalar_type() ? dtype : real_type(problem.input);
}

at::Tensor new_summaries(c10::SymInt rows, const at::Tensor& input) {
  return at::empty_symint({std::move(rows), summary_words(input)},
                          input.options().dtype(at::kLong));
}

CallBuilder::CallBuilder(const CrossEntropyProblem& problem, const CrossEntropyShape& shape,
                         const CrossEntropyRequest& request, const CrossEntropyResult& result,
                         const Shard& shard)
    : binding_(problem.input.device()),
      classes_(shard.total_classes.value_or(problem.input.size(shape.class_dim))),
      holding_(request.holding) {
  bind_rows_and_targets(problem, shape, request, result);
  bind_options(problem, shape, request);
  bind_summaries(shard, problem.input);
  const at::Tensor lse =
      problem.partial_lse.defined() ? merge_partial_lse(problem.partial_lse) : request.known_lse;
  call_.known_lse = static_cast<const double*>(binding_.array(lse, shape.samples, at::kDouble));
  bind_outputs(result);
  bind_upstream(request, shape.samples);
}

void CallBuilder::run() {
  const core::Dtype real =
      call_.logits.dtype == core::Dtype::kDouble ? core::Dtype::kDouble : core::Dtype::kFloat;
  plan_gradient(binding_, call_, call_.written || call_.target_gradient || call_.scaling_gradients,
                {const_cast<void*>(call_.class_weight), real}, holding_);
  kernels::cross_entropy(binding_.device(), call_);
}

void CallBuilder::bind_rows_and_targets(const CrossEntropyProblem& problem,
                                        const CrossEntropyShape& shape,
                                        const CrossEntropyRequest& request,
                                        const CrossEntropyResult& result) {
  const at::Tensor logits = readable_rows(binding_, problem.input);
  at::Tensor probabilities;
  if (shape.has_probabilities) {
    probabilities = readable_rows(binding_, problem.target.to(probability_type(problem)));
  } else {
    const int64_t ignore_index = problem.options.ignore_index;
    if (!request.targets_checked) check_target_range(problem.target, ignore_index, classes_);
    call_.targets = bind_targets(binding_, problem.target, ignore_index, classes_);
    call_.targets.first_row = request.first_row;
  }
  call_.samples =
      bind_rows(shape.class_dim, {{logits, call_.logits},
                                  {probabilities, call_.probabilities},
                                  {result.gradient, call_.written, true},
                                  {result.target_gradient, call_.target_gradient, true}});
  call_.classes = logits.size(shape.class_dim);
}

void CallBuilder::bind_options(const CrossEntropyProblem& problem, const CrossEntropyShape& shape,
                               const CrossEntropyRequest& request) {
  const LossOptions& options = problem.options;
  const at::ScalarType real = real_type(problem.input);
  call_.class_weight = binding_.array(problem.weight, {classes_}, real);
  call_.scaling_options = bind_scaling(binding_, options);
  call_.scaling_options.needs_quick_tanh = request.needs_quick_tanh;
  if (!call_.scaling_options.is_learned()) call_.load_scaling();
  call_.smoothing = options.label_smoothing;
  call_.smoothing_share = options.label_smoothing / double(classes_);
  call_.z_loss = options.z_loss;
  bind_reduction(binding_, call_, options, shape.samples, real, request.known_divisor);
}

void CallBuilder::bind_summaries(const Shard& shard, const at::Tensor& input) {
  call_.first_class = shard.first_class;
  if (!shard.summaries.defined()) return;
  const at::Tensor& summaries = binding_.hold(shard.summaries.contiguous());
  call_.known_parts = summaries.dim() == 3 ? int(summaries.size(0)) : 1;
  check_device("summaries", summaries, input);
  TORCH_CHECK(
      summaries.scalar_type() == at::kLong &&
          summaries.numel() == call_.known_parts * call_.samples.count * summary_words(input),
      "flashloss: the row summaries do not belong to this input");
  call_.known_summaries = read_address(summaries);
}

void CallBuilder::bind_outputs(const CrossEntropyResult& result) {
  call_.loss = output_values(result.loss);
  call_.logprob = output_values(result.logprob);
  call_.lse = output_values(result.lse);
  call_.entropy = output_values(result.entropy);
  call_.argmax = static_cast<int64_t*>(write_address(result.argmax));
  call_.summaries = write_address(result.summaries);
  call_.kept_divisor = static_cast<double*>(write_address(result.divisor));
  call_.scaling_gradients = static_cast<double*>(write_address(result.scaling_gradients));
}

void CallBuilder::bind_upstream(const CrossEntropyRequest& request, const Shape& samples) {
  const RowUpstream& upstream = request.upstream;
  call_.grad_loss = binding_.values(upstream.grad_loss, samples);
  call_.grad_logprob = binding_.values(upstream.grad_logprob, samples);
  call_.grad_lse = binding_.values(upstream.grad_lse, samples);
  call_.grad_entropy = binding_.values(upstream.grad_entropy, samples);
  const bool through_stats = call_.grad_logprob || call_.grad_lse || call_.grad_entropy;
  call_.tracks_stats = request.stats || through_stats;
  call_.default_grad_loss = through_stats ? 0 : 1;
  if (through_stats && !call_.grad_loss) call_.divisor = {};  // which might be 0
  call_.guess = request.guess;
}

}  // namespace flashloss::ops
