#include "ops/cross_entropy.h"

#include <ATen/ATen.h>

#include "core/plan.h"
#include "core/row_summary.h"
#include "generated/DeviceKernels.h"
#include "ops/targets.h"

namespace flashloss::ops {
namespace {

int64_t summary_words(const at::Tensor& input) {
  const bool wide = input.scalar_type() == at::kDouble;
  return (wide ? sizeof(core::RowSummary<double>) : sizeof(core::RowSummary<float>)) / 8;
}

// The kernels read probabilities in the logits' type or in its real type.
at::ScalarType probability_type(const CrossEntropyProblem& problem) {
  const at::ScalarType dtype = problem.target.scalar_type();
  return dtype == problem.input.scalar_type() ? dtype : real_type(problem.input);
}

at::Tensor new_rows_like(const at::Tensor& tensor, at::ScalarType dtype) {
  return at::empty_like(
      tensor, dtype,
      fits_any_layout(tensor) ? at::MemoryFormat::Preserve : at::MemoryFormat::Contiguous);
}

CrossEntropyResult new_outputs(const CrossEntropyProblem& problem, const CrossEntropyShape& shape,
                               const CrossEntropyRequest& request, const Shard& shard) {
  const at::Tensor& input = problem.input;
  CrossEntropyResult result = new_loss_outputs(input, shape.samples, shape.reduction, request);
  if (request.summaries) {
    result.summaries =
        at::empty_symint({c10::multiply_integers(shape.samples), summary_words(input)},
                         input.options().dtype(at::kLong));
  }
  const at::TensorOptions wide = input.options().dtype(at::kDouble);
  if (request.divisor && shape.reduction == core::Reduction::kMean)
    result.divisor = at::empty({}, wide);
  if (request.scaling_gradients) result.scaling_gradients = at::empty({2}, wide);
  if (request.gradient) {
    result.gradient = request.gradient_buffer.defined() ? request.gradient_buffer
                                                        : new_rows_like(input, input.scalar_type());
  }
  if (request.target_gradient) {
    result.target_gradient = new_rows_like(problem.target, probability_type(problem));
  }
  return result;
}

void set_options(core::CrossEntropyCall& call, Binding& binding, const LossOptions& options,
                 int64_t classes) {
  call.scaling_options = {options.logit_scale, options.softcap.value_or(0), options.temperature,
                          binding.values(options.learned_scale, {}),
                          binding.values(options.learned_temperature, {})};
  if (!call.scaling_options.is_learned()) call.load_scaling();
  call.smoothing = options.label_smoothing;
  call.smoothing_share = options.label_smoothing / double(classes);
  call.z_loss = options.z_loss;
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

// Fills a kernel call, and runs it.
class CallBuilder {
 public:
  CallBuilder(const CrossEntropyProblem& problem, const CrossEntropyShape& shape,
              const CrossEntropyRequest& request, const CrossEntropyResult& result,
              const Shard& shard)
      : problem_(problem),
        shape_(shape),
        request_(request),
        result_(result),
        binding_(problem.input.device()),
        classes_(shard.total_classes.value_or(problem.input.size(shape.class_dim))) {
    bind_problem();
    bind_known(shard);
    bind_outputs();
    bind_upstream();
  }

  void run() {
    const bool needs_divisor_first =
        call_.gradient || call_.target_gradient || call_.scaling_gradients;
    const bool weighs = needs_divisor_first && call_.divisor.is_kept_weight;
    if (weighs || call_.guess.role == core::Guess::Role::kMake) plan(weighs);
    kernels::cross_entropy(binding_.device(), call_);
  }

 private:
  void bind_problem() {
    const auto readable = [&](const at::Tensor& tensor) {
      return binding_.hold(fits_any_layout(tensor) ? tensor : tensor.contiguous());
    };
    const at::Tensor logits = readable(problem_.input);
    at::Tensor probabilities;
    const LossOptions& options = problem_.options;
    if (shape_.has_probabilities) {
      probabilities = readable(problem_.target.to(probability_type(problem_)));
    } else {
      if (!request_.targets_checked) {
        check_target_range(problem_.target, options.ignore_index, classes_);
      }
      call_.targets = bind_targets(binding_, problem_.target, options.ignore_index, classes_);
      call_.targets.first_row = request_.first_row;
    }
    call_.samples =
        bind_rows(shape_.class_dim, {{logits, call_.logits},
                                     {probabilities, call_.probabilities},
                                     {result_.gradient, call_.gradient, true},
                                     {result_.target_gradient, call_.target_gradient, true}});
    call_.classes = logits.size(shape_.class_dim);
    call_.class_weight = binding_.array(problem_.weight, {classes_}, real_type(logits));
    call_.sample_weight = binding_.array(options.sample_weight, shape_.samples, real_type(logits));
    set_options(call_, binding_, options, classes_);
    call_.reduction = shape_.reduction;
    if (shape_.reduction != core::Reduction::kMean) return;
    if (request_.known_divisor.defined()) {
      call_.divisor.stored = binding_.values(request_.known_divisor, {});
    } else if (options.normalizer.defined()) {
      call_.divisor.stored = binding_.values(options.normalizer, {});
    } else {
      call_.divisor.is_kept_weight = !shape_.has_probabilities;
      call_.divisor.number = double(call_.samples.count);
    }
  }

  void bind_known(const Shard& shard) {
    call_.first_class = shard.first_class;
    if (shard.summaries.defined()) {
      const at::Tensor& summaries = binding_.hold(shard.summaries.contiguous());
      call_.known_parts = summaries.dim() == 3 ? int(summaries.size(0)) : 1;
      check_device("summaries", summaries, problem_.input);
      TORCH_CHECK(summaries.scalar_type() == at::kLong &&
                      summaries.numel() ==
                          call_.known_parts * call_.samples.count * summary_words(problem_.input),
                  "flashloss: the row summaries do not belong to this input");
      call_.known_summaries = read_address(summaries);
    }
    const at::Tensor lse = problem_.partial_lse.defined() ? merge_partial_lse(problem_.partial_lse)
                                                          : request_.known_lse;
    call_.known_lse = static_cast<const double*>(binding_.array(lse, shape_.samples, at::kDouble));
  }

  void bind_outputs() {
    call_.loss = output_values(result_.loss);
    call_.logprob = output_values(result_.logprob);
    call_.lse = output_values(result_.lse);
    call_.entropy = output_values(result_.entropy);
    call_.argmax = static_cast<int64_t*>(write_address(result_.argmax));
    call_.summaries = write_address(result_.summaries);
    call_.kept_divisor = static_cast<double*>(write_address(result_.divisor));
    call_.scaling_gradients = static_cast<double*>(write_address(result_.scaling_gradients));
  }

  void bind_upstream() {
    const CrossEntropyUpstream& upstream = request_.upstream;
    call_.grad_loss = binding_.values(upstream.grad_loss, shape_.samples);
    call_.grad_logprob = binding_.values(upstream.grad_logprob, shape_.samples);
    call_.grad_lse = binding_.values(upstream.grad_lse, shape_.samples);
    call_.grad_entropy = binding_.values(upstream.grad_entropy, shape_.samples);
    const bool through_stats = call_.grad_logprob || call_.grad_lse || call_.grad_entropy;
    call_.tracks_stats = request_.stats || through_stats;
    call_.default_grad_loss = through_stats ? 0 : 1;
    if (through_stats && !call_.grad_loss) call_.divisor = {};  // which might be 0
    call_.guess = request_.guess;
  }

  void plan(bool weighs) {
    const core::Dtype real =
        call_.logits.dtype == core::Dtype::kDouble ? core::Dtype::kDouble : core::Dtype::kFloat;
    core::PlanCall plan{.samples = call_.samples.count,
                        .targets = call_.targets,
                        .class_weight = {const_cast<void*>(call_.class_weight), real},
                        .guess = call_.guess};
    if (weighs) {
      const at::Tensor& total =
          binding_.hold(at::empty({}, problem_.input.options().dtype(at::kDouble)));
      plan.kept_weight = total.mutable_data_ptr<double>();
      call_.divisor = {.stored = output_values(total)};
    }
    kernels::plan_gradient(binding_.device(), plan);
    if (call_.guess.role == core::Guess::Role::kMake) {
      call_.grad_loss = {&call_.guess.guessed->value, core::Dtype::kDouble};
    }
  }

  const CrossEntropyProblem& problem_;
  const CrossEntropyShape& shape_;
  const CrossEntropyRequest& request_;
  const CrossEntropyResult& result_;
  Binding binding_;
  const int64_t classes_;  // of all shards
  core::CrossEntropyCall call_;
};

}  // namespace

CrossEntropyResult new_loss_outputs(const at::Tensor& input, const Shape& samples,
                                    core::Reduction reduction, const CrossEntropyRequest& request) {
  const auto empty = [&](c10::SymIntArrayRef shape, at::ScalarType dtype) {
    return at::empty_symint(shape, input.options().dtype(dtype));
  };
  const at::ScalarType real = real_type(input);
  CrossEntropyResult result;
  if (request.loss) {
    result.loss = empty(reduction == core::Reduction::kNone ? samples : Shape(),
                        request.loss_dtype.value_or(real));
  }
  if (request.lse) result.lse = empty(samples, at::kDouble);
  if (request.stats) {
    result.logprob = empty(samples, real);
    result.lse = empty(samples, real);
    result.entropy = empty(samples, real);
    result.argmax = empty(samples, at::kLong);
  }
  return result;
}

CrossEntropyResult run_cross_entropy(const CrossEntropyProblem& problem,
                                     const CrossEntropyRequest& request, const Shard& shard) {
  const at::AutoDispatchBelowADInplaceOrView no_graph;
  const CrossEntropyShape shape = check_cross_entropy(problem, shard, request.stats);
  CrossEntropyResult result = new_outputs(problem, shape, request, shard);
  if (!problem.input.is_meta()) CallBuilder(problem, shape, request, result, shard).run();
  if (request.target_gradient) {
    result.target_gradient = result.target_gradient.to(problem.target.scalar_type());
  }
  return result;
}

}  // namespace flashloss::ops
