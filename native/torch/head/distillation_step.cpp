// The step of linear_distillation_loss: a library GEMM for each head, then one pass over both.
#include <ATen/ATen.h>

#include "head/products.h"
#include "head/step.h"
#include "ops/distillation.h"

namespace flashloss::ops {
namespace {

using at::Tensor;

class DistillationStep : public ChunkStep {
 public:
  DistillationStep(const Teacher& teacher, const StepKind& kind, const Linear& student)
      : student_(student),
        teacher_(teacher.teacher_weight, teacher.teacher_bias, teacher.teacher_input.scalar_type(),
                 kind.teacher_dtype),
        divergence_(teacher.divergence),
        teacher_dtype_(*kind.teacher_dtype) {}

  void multiply(Chunk& chunk) const override {
    student_.apply(chunk.hidden, chunk.matrix);
    chunk.teacher_matrix = new_like(chunk.matrix, teacher_dtype_);
    teacher_.apply(chunk.teacher_hidden, chunk.teacher_matrix);
  }

  void summarize(Chunk& chunk) const override { run(chunk, {}); }

  ChunkGradient to_gradient(Chunk& chunk, const GradientRequest& request) const override {
    const at::ScalarType dtype = chunk.hidden.scalar_type();
    const Tensor gradient =
        chunk.matrix.scalar_type() == dtype ? chunk.matrix : new_like(chunk.matrix, dtype);
    run(chunk, {.gradient = true, .gradient_buffer = gradient, .upstream = request.upstream});
    return {gradient};
  }

 private:
  static Tensor new_like(const Tensor& matrix, at::ScalarType dtype) {
    return new_matrix(matrix.size(0), matrix.size(1), matrix.options().dtype(dtype));
  }

  void run(Chunk& chunk, DistillationRequest request) const {
    chunk.problem.input = chunk.matrix;
    request.stats = chunk.tracks_stats;
    request.summaries = request.targets_checked = true;
    request.first_row = chunk.first_row;
    chunk.shard.summaries =
        run_distillation({chunk.problem, chunk.teacher_matrix, divergence_}, request).summaries;
  }

  const Linear student_, teacher_;
  const DivergenceOptions divergence_;
  const at::ScalarType teacher_dtype_;
};

}  // namespace

std::unique_ptr<ChunkStep> make_distillation_step(const Teacher& teacher, const StepKind& kind,
                                                  const Linear& student) {
  return std::make_unique<DistillationStep>(teacher, kind, student);
}

}  // namespace flashloss::ops
