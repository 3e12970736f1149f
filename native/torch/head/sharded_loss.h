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

  // The ranks' chunks must be alike, whatever their back ends.
  int64_t class_bytes(int64_t) const override { return head_.problem.input.element_size(); }

  // Turns the chunk's summaries into those of its whole rows.
  void share(Chunk& chunk) override {
    summarize(chunk);
    const Ranks& ranks = head_.ranks;
    Chunk parts = chunk;
    parts.problem.input = absent_logits(head_, {chunk.tokens.count()}, chunk.plan.summary_dtype);
    parts.shard.summaries =
        gather_over_ranks(chunk.shard.summaries, ranks.world_size, ranks.group_name);
    chunk.shard.summaries = summaries_of(parts);
  }
};

}  // namespace flashloss::head
