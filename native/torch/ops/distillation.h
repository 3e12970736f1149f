// One call of distillation between two tensors of logits, on any device.
#pragma once

#include "ops/cross_entropy.h"

namespace flashloss::ops {

// The type of the arithmetic and of the results.
at::ScalarType real_type(const at::Tensor& student, const at::Tensor& teacher);

// The target of a DistillationProblem, which has the mask in it: the samples that do not count are
// ignored, and without hard labels the others have class 0. It sets options.ignore_index to match.
at::Tensor target_of(const DistillationOptions& given, const Shape& samples,
                     const at::Tensor& input, LossOptions& options);

void check_same_vocabulary(const char* student_name, const c10::SymInt& student_classes,
                           const char* teacher_name, const c10::SymInt& teacher_classes);
void check_divergence(const DivergenceOptions& divergence, const LossOptions& options,
                      at::ScalarType real);
CrossEntropyShape check_distillation(const DistillationProblem& problem);

// Room for the summaries of that many rows, as int64 words.
at::Tensor new_distillation_summaries(c10::SymInt rows, const at::TensorOptions& real);

struct DistillationRequest {
  bool loss = false;
  bool stats = false;  // as outputs, or without `loss` in the summaries
  bool summaries = false;
  bool divisor = false;  // of a mean, for its backward

  bool gradient = false;
  at::Tensor gradient_buffer;  // where to write it, which may be the student's logits
  RowUpstream upstream;
  core::Guess guess;

  at::Tensor known_summaries, known_divisor;
  bool targets_checked = false;
  int64_t first_row = 0;  // of this chunk, for error messages
};

// What was not requested is undefined.
struct DistillationResult {
  at::Tensor loss, divergence, entropy, summaries, divisor, gradient;

  std::vector<at::Tensor> outputs() const {
    if (!entropy.defined()) return {loss};
    return {loss, divergence, entropy};
  }
};

DistillationResult run_distillation(const DistillationProblem& problem,
                                    const DistillationRequest& request);

}  // namespace flashloss::ops
