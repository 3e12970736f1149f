#include <ATen/ATen.h>

#include "ops/distillation.h"

namespace flashloss::ops {

at::Tensor target_of(const DistillationOptions& given, const Shape& samples,
                     const at::Tensor& input, LossOptions& options) {
  const at::Tensor& mask = given.mask;
  if (mask.defined()) {
    TORCH_CHECK(mask.scalar_type() == at::kBool, "flashloss: mask must have dtype bool, but got ",
                mask.scalar_type(), ". Pass mask.bool(), or give weights as sample_weight");
    check_shape("mask", mask, samples);
    check_device("mask", mask, input);
  }
  if (given.target.defined()) {
    check_index_target(given.target, samples, input);
    options.ignore_index = given.ignore_index;
    if (!mask.defined()) return given.target.contiguous();
    return given.target.to(at::kLong).masked_fill(mask.logical_not(), given.ignore_index);
  }
  TORCH_CHECK_VALUE(given.divergence.target_weight == 0,
                    "flashloss: target_weight is the weight of a cross entropy with target, but "
                    "there is no target");
  const at::TensorOptions indices = input.options().dtype(at::kInt);
  options.ignore_index = -1;
  return mask.defined() ? mask.to(indices, false, false, at::MemoryFormat::Contiguous) - 1
                        : at::zeros_symint(samples, indices);
}

void check_same_vocabulary(const char* student_name, const c10::SymInt& student_classes,
                           const char* teacher_name, const c10::SymInt& teacher_classes) {
  TORCH_CHECK_VALUE(student_classes.sym_eq(teacher_classes).expect_true(__FILE__, __LINE__),
                    "flashloss: ", student_name, " has ", student_classes, " classes, but ",
                    teacher_name, " has ", teacher_classes,
                    ". If the extra ones are padding, slice both to the classes that they share; a "
                    "slice is read in place");
}

void check_divergence(const DivergenceOptions& divergence, const LossOptions& options,
                      at::ScalarType real) {
  TORCH_CHECK_VALUE(divergence.beta >= 0 && divergence.beta <= 1,
                    "flashloss: beta must be from 0 (forward KL) to 1 (reverse KL), but got ",
                    divergence.beta);
  TORCH_CHECK_VALUE(divergence.target_weight >= 0 && std::isfinite(float(divergence.target_weight)),
                    "flashloss: target_weight must be finite and not negative, but got ",
                    divergence.target_weight);
  check_scaling("teacher_", divergence.teacher_logit_scale, divergence.teacher_softcap,
                options.temperature, real);
  if (divergence.target_weight != 0)
    check_scaling("", options.logit_scale, options.softcap, 1, real);
}

CrossEntropyShape check_distillation(const DistillationProblem& problem) {
  const at::Tensor &input = problem.student.input, &teacher = problem.teacher;
  const CrossEntropyShape shape = check_cross_entropy(problem.student);
  check_float("teacher", teacher);
  check_device("teacher", teacher, input);
  if (teacher.dim() == input.dim()) {
    check_same_vocabulary("input", input.sym_size(shape.class_dim), "teacher",
                          teacher.sym_size(shape.class_dim));
  }
  check_shape("teacher", teacher, input.sym_sizes());
  check_divergence(problem.divergence, problem.student.options, real_type(input, teacher));
  return shape;
}

}  // namespace flashloss::ops
