#include "ops/cross_entropy.h"

#include <ATen/ATen.h>

#include "ops/cross_entropy_call.h"

namespace flashloss::ops {
namespace {

CrossEntropyResult new_outputs(const CrossEntropyProblem& problem, const CrossEntropyShape& shape,
                               const CrossEntropyRequest& request, const Shard& shard) {
  const at::Tensor& input = problem.input;
  CrossEntropyResult result = new_loss_outputs(input, shape.samples, shape.reduction, request);
  if (request.summaries) {
    result.summaries = new_summaries(c10::multiply_integers(shape.samples), input);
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
