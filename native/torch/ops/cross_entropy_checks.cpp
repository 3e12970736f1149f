#include "ops/cross_entropy.h"

namespace flashloss::ops {
namespace {

void check_partial_lse(const at::Tensor& partial_lse, Shape shape, const at::Tensor& input) {
  if (!partial_lse.defined()) return;
  TORCH_CHECK_VALUE(partial_lse.dim() == std::ssize(shape) + 1 && partial_lse.sym_size(-1) > 0,
                    "flashloss: partial_lse must have the samples' shape, ",
                    c10::SymIntArrayRef(shape), ", and then one or more slices, but got ",
                    partial_lse.sym_sizes());
  shape.push_back(partial_lse.sym_size(-1));
  check_shape("partial_lse", partial_lse, shape);
  check_float("partial_lse", partial_lse);
  check_device("partial_lse", partial_lse, input);
}

}  // namespace

void check_shard(const c10::SymInt& classes, int64_t first_class, int64_t total_classes) {
  TORCH_CHECK_VALUE(first_class >= 0 && classes + first_class <= total_classes,
                    "flashloss: a shard of ", classes, " classes from vocab_start ", first_class,
                    " does not lie within total_classes ", total_classes);
}

int64_t class_dim_of(const CrossEntropyProblem& problem) {
  const int64_t dims = problem.input.dim();
  TORCH_CHECK_VALUE(dims > 0, "flashloss: input needs a class dimension, but is a scalar");
  return at::maybe_wrap_dim(problem.dim.value_or(dims > 1), dims);
}

CrossEntropyShape check_cross_entropy(const CrossEntropyProblem& problem, const Shard& shard,
                                      bool stats) {
  const at::Tensor &input = problem.input, &target = problem.target;
  check_float("input", input);
  const int64_t dim = class_dim_of(problem);
  const Shape samples = sample_shape(input, dim);
  const c10::SymInt classes = shard.total_classes ? *shard.total_classes : input.sym_size(dim);
  TORCH_CHECK_VALUE(classes.sym_gt(0).expect_true(__FILE__, __LINE__),
                    "flashloss: input has no classes in dimension ", dim);

  const bool has_probabilities = target.is_floating_point();
  if (has_probabilities) {
    check_float("target", target);
    check_shape("a floating-point target, which holds probabilities,", target, input.sym_sizes());
    check_device("target", target, input);
    TORCH_CHECK_VALUE(
        problem.options.ignore_index < 0,
        "flashloss: ignore_index needs class indices, but target holds probabilities");
    TORCH_CHECK_VALUE(!stats,
                      "flashloss: return_stats gives the target class's logprob, so it needs class "
                      "indices, but target holds probabilities");
  } else {
    check_index_target(target, samples, input);
  }
  check_class_weight(problem.weight, classes, input);
  check_partial_lse(problem.partial_lse, samples, input);
  if (shard.total_classes) {
    check_shard(input.sym_size(dim), shard.first_class, *shard.total_classes);
    TORCH_CHECK_VALUE(!problem.partial_lse.defined(), "flashloss: a shard takes no partial_lse");
  }
  return {dim, samples, check_options(problem.options, samples, input), has_probabilities};
}

}  // namespace flashloss::ops
