#include "head/head.h"
#include "ops/distillation.h"

namespace flashloss::ops {
namespace {

void check_teacher(const Head& head, Shape shape) {
  const at::Tensor& input = head.problem.input;
  const auto& [hidden, weight, bias, divergence] = head.teacher;
  TORCH_CHECK_VALUE(weight.dim() == 2,
                    "flashloss: teacher_weight must have shape (classes, hidden), but got ",
                    weight.sym_sizes());
  check_same_vocabulary("linear_weight", head.problem.linear_weight.sym_size(0), "teacher_weight",
                        weight.sym_size(0));
  shape.push_back(weight.sym_size(1));
  check_shape("teacher_input", hidden, shape);
  check_shape("teacher_bias", bias, {weight.sym_size(0)});
  for (const auto& [name, tensor] : {std::pair("teacher_input", &hidden),
                                     {"teacher_weight", &weight},
                                     {"teacher_bias", &bias}}) {
    check_float(name, *tensor);
    check_device(name, *tensor, input);
  }
  check_divergence(divergence, head.problem.options, real_type(input, hidden));
}

}  // namespace

CrossEntropyShape check_head(const Head& head) {
  const LinearProblem& problem = head.problem;
  const at::Tensor &input = problem.input, &weight = problem.linear_weight;
  const std::optional<int64_t> total = head.ranks.total_classes;
  check_float("input", input);
  TORCH_CHECK_VALUE(input.dim() > 0, "flashloss: input needs a hidden dimension, but is a scalar");
  TORCH_CHECK_VALUE(weight.dim() == 2 && (total ? *total > 0 : weight.sym_size(0) > 0),
                    "flashloss: linear_weight must have shape (classes, hidden), with one or more "
                    "classes, but got ",
                    weight.sym_sizes());
  const c10::SymInt classes = weight.sym_size(0);
  check_shape("linear_weight", weight, {classes, input.sym_size(-1)});
  check_float("linear_weight", weight);
  check_device("linear_weight", weight, input);
  check_shape("linear_bias", problem.linear_bias, {classes});
  check_float("linear_bias", problem.linear_bias);
  check_device("linear_bias", problem.linear_bias, input);
  if (total) check_shard(classes, head.ranks.first_class, *total);

  const ChunkOptions& chunks = problem.chunks;
  TORCH_CHECK_VALUE(chunks.chunk_size.value_or(1) > 0,
                    "flashloss: chunk_size must be positive, but got ", *chunks.chunk_size);
  TORCH_CHECK_VALUE(chunks.max_saved_bytes.value_or(0) >= 0,
                    "flashloss: max_saved_bytes must not be negative, but got ",
                    *chunks.max_saved_bytes);
  const at::ScalarType logits = chunks.logits_dtype.value_or(at::kFloat);
  TORCH_CHECK_VALUE(logits == at::kFloat || logits == input.scalar_type(),
                    "flashloss: logits_dtype must be None, float32 or the input's dtype, but got ",
                    logits);

  TORCH_CHECK_VALUE(!problem.target.is_floating_point(),
                    "flashloss: linear_cross_entropy's target must hold class indices, since "
                    "probabilities would be as large as the logits");
  const Shape samples = sample_shape(input, input.dim() - 1);
  check_index_target(problem.target, samples, input);
  check_class_weight(problem.weight, total ? *total : classes, input);
  const core::Reduction reduction = check_options(problem.options, samples, input);
  if (distills(head)) check_teacher(head, samples);
  return {input.dim() - 1, samples, reduction, false};
}

}  // namespace flashloss::ops
