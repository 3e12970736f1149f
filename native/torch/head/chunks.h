// The loop over a head's chunks of tokens.
#pragma once

#include "head/step.h"
#include "head/tokens.h"

namespace flashloss::ops {

// The most tokens in a chunk.
int64_t largest_chunk(const Head& head, const StepKind& kind);

// The unreduced problem of some tokens, without its logits.
CrossEntropyProblem problem_of(const Head& head, const TokenRange& tokens);
Shard shard_of(const Head& head, const at::Tensor& summaries = {});

struct GradientJob {
  HeadNeeds needed;
  RowUpstream upstream;  // for the unreduced outputs
  at::Tensor grad_picks;
  bool zeroes_picks = false;
  // Whether the upstream gradients are the real ones. The weight's gradient of a single chunk is
  // then written at once in its own dtype.
  bool is_final = false;
};

// Allocates what a job's sums need, also on meta tensors.
HeadSums new_sums(const Head& head, const HeadNeeds& needed, bool is_final = false,
                  bool with_weight = true);

class ChunkLoop {
 public:
  // The loop fills what `memory` has allocated of summaries, picked logits and matrix.
  ChunkLoop(const Head& head, const StepKind& kind, const at::Tensor& selection,
            const HeadMemory& memory);

  // These say that the memory holds something already.
  void use_kept_matrix(bool may_overwrite);
  void use_known_summaries() { knows_summaries_ = true; }

  void summarize() const;

  // `sums.weight` is left undefined where `final_weight` has the finished gradient.
  struct Result {
    HeadSums sums;
    at::Tensor final_weight;
  };
  Result differentiate(GradientJob job) const;

 private:
  template <class Visit>
  void for_each_chunk(bool needs_matrix, Visit visit) const;
  void add_gradients(const TokenRange& tokens, const at::Tensor& hidden,
                     const ChunkGradient& gradient, const Result& result) const;

  const Head& head_;
  const StepKind kind_;
  const HeadMemory& memory_;
  const TokenRange all_;
  const at::Tensor hidden_, teacher_hidden_, index_;
  const Linear linear_;
  const std::unique_ptr<ChunkStep> step_;
  int64_t chunk_tokens_;
  bool knows_matrix_ = false, may_overwrite_ = false, knows_summaries_ = false;
};

}  // namespace flashloss::ops
