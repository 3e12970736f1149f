// The loss of linear_distillation_loss: a library GEMM for the teacher, then one pass over both.
#pragma once

#include "head/plan.h"
#include "ops/distillation.h"

namespace flashloss::head {

class DistillationLoss : public Loss {
 public:
  explicit DistillationLoss(const Head& head) : Loss(head, "distillation") { heads = 2; }

  void check() const override {
    Loss::check();
    const Tensor& input = head_.problem.input;
    const auto& [hidden, weight, bias, divergence] = head_.teacher;
    TORCH_CHECK_VALUE(weight.dim() == 2,
                      "flashloss: teacher_weight must have shape (classes, hidden), but got ",
                      weight.sym_sizes());
    check_same_vocabulary("linear_weight", head_.problem.linear_weight.sym_size(0),
                          "teacher_weight", weight.sym_size(0));
    Shape shape = token_shape(head_);
    shape.push_back(weight.sym_size(1));
    check_shape("teacher_input", hidden, shape);
    check_shape("teacher_bias", bias, {weight.sym_size(0)});
    for (const auto& [name, tensor] : {std::pair("teacher_input", &hidden),
                                       {"teacher_weight", &weight},
                                       {"teacher_bias", &bias}}) {
      check_float(name, *tensor);
      check_device(name, *tensor, input);
    }
    check_divergence(divergence, head_.problem.options, real_type(input, hidden));
  }

  int64_t class_bytes(int64_t own) const override {
    return own + c10::elementSize(teacher_dtype());
  }

  Memory new_memory(const c10::SymInt& tokens) const override {
    const Tensor& input = head_.problem.input;
    const at::ScalarType real = real_type(input, head_.teacher.teacher_input);
    return {.summaries = new_distillation_summaries(tokens, input.options().dtype(real))};
  }

  Tensor bound_gradient(const Bounds& bound, const Upstream& upstream) const override {
    const DivergenceOptions& divergence = head_.teacher.divergence;
    const Tensor slope = divergence.beta == 1 ? reverse_slope(bound) : bound.of({}, 1);
    return bound.of(upstream.rows.grad_divergence, 0) * slope +
           bound.through(upstream.rows, slope + divergence.target_weight * bound.temperature());
  }

  void summarize(Chunk& chunk) override { run(chunk, {}); }

  ChunkGradient differentiate(Chunk& chunk) override {
    const Tensor& logits = chunk.problem.input;
    const at::ScalarType dtype = chunk.hidden.scalar_type();
    const Tensor gradient = logits.scalar_type() == dtype ? logits : new_matrix_like(logits, dtype);
    run(chunk, {.gradient = true, .gradient_buffer = gradient, .upstream = chunk.upstream});
    return {gradient};
  }

  Tensors outputs(const Plan& plan, const Memory& memory) const override {
    const Shape tokens = token_shape(head_);
    const CrossEntropyProblem student{absent_logits(head_, tokens, plan.summary_dtype),
                                      head_.problem.target,
                                      {},
                                      head_.problem.options,
                                      -1};
    const DistillationRequest request{.loss = true,
                                      .stats = head_.stats,
                                      .known_summaries = memory.summaries,
                                      .targets_checked = true};
    const Tensor teacher = absent_logits(head_, tokens, teacher_dtype());
    return run_distillation({student, teacher, head_.teacher.divergence}, request).outputs();
  }

 private:
  at::ScalarType teacher_dtype() const {
    return library_logits_dtype(head_, head_.teacher.teacher_input, head_.teacher.teacher_bias);
  }

  void run(Chunk& chunk, DistillationRequest request) {
    const auto& [hidden, weight, bias, divergence] = head_.teacher;
    if (!teacher_) {  // either may be a copy, so the chunks share them
      teacher_.emplace(head_, hidden, weight, bias);
      teacher_hidden_ = as_rows(head_, hidden);
    }
    const Tensor logits = new_matrix_like(chunk.problem.input, teacher_dtype());
    teacher_->apply(chunk.tokens.rows(teacher_hidden_), logits);
    request.stats = chunk.plan.tracks_stats;
    request.summaries = request.targets_checked = true;
    request.first_row = chunk.tokens.first();
    chunk.shard.summaries =
        run_distillation({chunk.problem, logits, divergence}, request).summaries;
  }

  // Reverse KL's gradient grows with the teacher's surprise at the classes to which the student
  // gives mass.
  Tensor reverse_slope(const Bounds& bound) const {
    const LinearProblem& student = head_.problem;
    const auto& [hidden, weight, bias, divergence] = head_.teacher;
    const auto below_greatest = [&](const Tensor& values, const Tensor& scale) {
      const Tensor scaled = bound.wide(values, 0) * scale;
      return scaled.max() - scaled;
    };
    const Tensor teacher_scale = bound.wide({}, divergence.teacher_logit_scale);
    Tensor surprise = below_greatest(bias, teacher_scale);
    if (student.linear_bias.defined() && !student.options.softcap) {
      // A bias can mask a class with a finite value too.
      constexpr double kUnderflowNats = 104;
      const Tensor z =
          bound.z(student.input, student.linear_weight, bound.of({}, 0), bound.scale(), {});
      const Tensor gaps = below_greatest(student.linear_bias, bound.scale()) / bound.temperature();
      surprise = at::where(gaps < 2 * z.max() + kUnderflowNats, surprise, 0);
    }
    return bound.z(hidden, weight, surprise, teacher_scale, divergence.teacher_softcap) + 1;
  }

  std::optional<Linear> teacher_;
  Tensor teacher_hidden_;
};

}  // namespace flashloss::head
