// The work on one chunk, up to the gradient of its logits. The chunk loop does the rest.
#pragma once

#include "head/head.h"
#include "head/products.h"
#include "ops/picks.h"

namespace flashloss::ops {

struct Chunk {
  at::Tensor hidden, teacher_hidden;
  // Unreduced, and narrowed to the chunk's tokens. Its input is the step's to fill in.
  CrossEntropyProblem problem;
  Shard shard;  // its summaries are undefined until they are known
  Picks picks;
  at::Tensor matrix;  // the logits or their exponentials; undefined if nothing will read them
  at::Tensor shifts;  // of the exponentials
  at::Tensor teacher_matrix;                            // the step's to allocate
  at::Tensor room_for_summaries, room_for_row_factors;  // which spare a copy, if given
  bool tracks_stats;
  bool own_gemm;
  int64_t first_row;  // for error messages
};

struct GradientRequest {
  RowUpstream upstream;
  bool scaling_gradients = false;
  bool zeroes_picks = false;
};

// The logits' gradient is `matrix`, in the hidden states' dtype, times any `row_factors`.
struct ChunkGradient {
  at::Tensor matrix, row_factors, scaling_gradients;
};

// How a head makes its logits, and what it holds of them.
struct StepKind {
  bool own_gemm;
  bool exponentials;
  at::ScalarType matrix_dtype;
  at::ScalarType summary_dtype;  // the type of logits whose arithmetic the summaries have
  std::optional<at::ScalarType> teacher_dtype;  // of its logits

  // For a gradient that is wanted for `needed`, perhaps through the entropy. The GEMM is the same
  // for any of those, so the logits are too.
  static StepKind of(const Head& head, const HeadNeeds& needed, bool through_entropy = false);

  // Of a token's row, with the teacher's and the narrower copy that its gradient may need.
  int64_t bytes_per_class(at::ScalarType input) const;
};

class ChunkStep {
 public:
  virtual ~ChunkStep() = default;

  // The first GEMM. It fills the chunk's matrix and the picks' logits, and perhaps its summaries.
  virtual void multiply(Chunk& chunk) const = 0;

  // Uses up the matrix. It leaves the summaries in the chunk, if they were not there.
  virtual ChunkGradient to_gradient(Chunk& chunk, const GradientRequest& request) const;

  // From the logits, unless the summaries are known already.
  virtual void summarize(Chunk& chunk) const;
};

std::unique_ptr<ChunkStep> make_step(const Head& head, const StepKind& kind, const Linear& linear);

// Those that make_step() chooses from, beside cross entropy's library step.
std::unique_ptr<ChunkStep> make_distillation_step(const Teacher& teacher, const StepKind& kind,
                                                  const Linear& student);
std::unique_ptr<ChunkStep> make_hopper_step(const Head& head, const StepKind& kind,
                                            const at::Tensor& weight, const at::Tensor& bias);

}  // namespace flashloss::ops
