// Cross entropy where this rank has only some rows of the weight.
#pragma once

#include "head/cross_entropy_loss.h"

namespace flashloss::head {

class ShardedLoss : public CrossEntropyLoss {
 public:
  explicit ShardedLoss(const Head& head) : CrossEntropyLoss(head, "sharded") { spans_ranks = true; }

  void check() const override {
    Loss::check();
    check_shard(head_.problem.linear_weight.sym_size(0), head_.ranks.first_class,
                *head_.ranks.total_classes);
  }

  // The ranks' chunks must be alike, so they allow for a float32 matrix if any back end needs one.
  int64_t class_bytes(int64_t) const override {
    const LinearProblem& problem = head_.problem;
    const LossOptions& options = problem.options;
    const at::ScalarType dtype = problem.input.scalar_type();
    const bool needs_logits = options.label_smoothing != 0 || options.learned_scale.defined() ||
                              options.learned_temperature.defined();
    const bool is_wide = library_logits_dtype(head_, problem.input, problem.linear_bias) != dtype ||
                         (dtype == at::kBFloat16 && needs_logits);
    return c10::elementSize(dtype) + (is_wide ? sizeof(float) : 0);
  }

  // Turns the chunk's summaries into those of its whole rows.
  void share(Chunk& chunk) override {
    summarize(chunk);
    const Ranks& ranks = head_.ranks;
    chunk.shard.summaries = merge_summaries(
        chunk, gather_over_ranks(chunk.shard.summaries, ranks.world_size, ranks.group_name));
  }
};

}  // namespace flashloss::head
