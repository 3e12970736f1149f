#include "ops/distillation.h"

#include <ATen/ATen.h>

#include "core/losses/distillation_call.h"
#include "generated/DeviceKernels.h"
#include "ops/row_call.h"
#include "ops/targets.h"

namespace flashloss::ops {
namespace {

using at::Tensor;

int64_t summary_words(at::ScalarType real) {
  return (real == at::kDouble ? sizeof(core::DistillationSummary<double>)
                              : sizeof(core::DistillationSummary<float>)) /
         sizeof(int64_t);
}

DistillationResult new_outputs(const DistillationProblem& problem, const CrossEntropyShape& shape,
                               const DistillationRequest& request) {
  const Tensor& input = problem.student.input;
  const at::TensorOptions real = input.options().dtype(real_type(input, problem.teacher));
  DistillationResult result;
  if (request.loss) {
    result.loss =
        at::empty_symint(shape.reduction == core::Reduction::kNone ? shape.samples : Shape(), real);
  }
  if (request.loss && request.stats) {
    result.divergence = at::empty_symint(shape.samples, real);
    result.entropy = at::empty_symint(shape.samples, real);
  }
  if (request.summaries)
    result.summaries = new_distillation_summaries(c10::multiply_integers(shape.samples), real);
  if (request.divisor && shape.reduction == core::Reduction::kMean)
    result.divisor = at::empty({}, real.dtype(at::kDouble));
  if (request.gradient) {
    result.gradient = request.gradient_buffer.defined() ? request.gradient_buffer
                                                        : new_rows_like(input, input.scalar_type());
  }
  return result;
}

void bind_divergence(core::DistillationCall& call, const DivergenceOptions& options) {
  using Kind = core::DivergenceKind;
  call.kind = options.beta == 0   ? Kind::kForward
              : options.beta == 1 ? Kind::kReverse
                                  : Kind::kMixed;
  call.mixture = core::Mixture(options.beta);
  call.target_weight = options.target_weight;
  call.teacher_logit_scale = options.teacher_logit_scale;
  call.teacher_softcap = options.teacher_softcap.value_or(0);
  if (!call.scaling_options.is_learned()) call.load_scaling();
}

void launch(const DistillationProblem& problem, const CrossEntropyShape& shape,
            const DistillationRequest& request, const DistillationResult& result) {
  const Tensor &input = problem.student.input, &target = problem.student.target;
  const LossOptions& options = problem.student.options;
  const at::ScalarType real = real_type(input, problem.teacher);
  Binding binding(input.device());
  core::DistillationCall call;
  call.samples = bind_rows(shape.class_dim,
                           {{readable_rows(binding, input), call.inputs[core::kStudent]},
                            {readable_rows(binding, problem.teacher), call.inputs[core::kTeacher]},
                            {result.gradient, call.written, true}});
  call.classes = input.size(shape.class_dim);
  if (!request.targets_checked) check_target_range(target, options.ignore_index, call.classes);
  call.targets = bind_targets(binding, target, options.ignore_index, call.classes);
  call.targets.first_row = request.first_row;
  bind_reduction(binding, call, options, shape.samples, real, request.known_divisor);
  call.scaling_options = bind_scaling(binding, options);
  bind_divergence(call, problem.divergence);

  if (const Tensor& known = request.known_summaries; known.defined()) {
    check_device("summaries", known, input);
    check_shape("summaries", known, {call.samples.count, summary_words(real)});
    call.known_summaries = binding.array(known, known.sym_sizes(), at::kLong);
    call.known_parts = 1;
  }
  call.loss = output_values(result.loss);
  call.divergence = output_values(result.divergence);
  call.entropy = output_values(result.entropy);
  call.summaries = write_address(result.summaries);
  call.kept_divisor = static_cast<double*>(write_address(result.divisor));

  call.grad_loss = binding.values(request.upstream.grad_loss, shape.samples);
  call.grad_divergence = binding.values(request.upstream.grad_divergence, shape.samples);
  call.grad_entropy = binding.values(request.upstream.grad_entropy, shape.samples);
  call.tracks_entropy = request.stats || call.grad_entropy;
  call.guess = request.guess;
  if (!call.loss && !call.grad_loss) call.divisor = {};  // which might be 0
  plan_gradient(binding, call, request.gradient);
  kernels::distillation(binding.device(), call);
}

}  // namespace

at::ScalarType real_type(const Tensor& student, const Tensor& teacher) {
  return at::promote_types(real_type(student), real_type(teacher));
}

Tensor new_distillation_summaries(c10::SymInt rows, const at::TensorOptions& real) {
  return at::empty_symint({std::move(rows), summary_words(real.dtype().toScalarType())},
                          real.dtype(at::kLong));
}

DistillationResult run_distillation(const DistillationProblem& problem,
                                    const DistillationRequest& request) {
  const at::AutoDispatchBelowADInplaceOrView no_graph;
  const CrossEntropyShape shape = check_distillation(problem);
  const DistillationResult result = new_outputs(problem, shape, request);
  if (!problem.student.input.is_meta()) launch(problem, shape, request, result);
  return result;
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> traced_distillation_forward(
    bool summaries, bool stats, const DistillationProblem& problem) {
  const DistillationResult result = run_distillation(
      problem, {.loss = true, .stats = stats, .summaries = summaries, .divisor = true});
  return all_defined(problem.student.input, result.loss, result.divergence, result.entropy,
                     result.summaries, result.divisor);
}

Tensor traced_distillation_backward(const RowUpstream& upstream,
                                    const std::optional<Tensor>& summaries,
                                    const std::optional<Tensor>& divisor,
                                    const DistillationProblem& problem) {
  return run_distillation(problem, {.gradient = true,
                                    .upstream = upstream,
                                    .known_summaries = summaries.value_or(Tensor()),
                                    .known_divisor = divisor.value_or(Tensor()),
                                    .targets_checked = true})
      .gradient;
}

}  // namespace flashloss::ops
