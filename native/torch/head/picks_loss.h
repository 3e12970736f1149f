// linear_log_probs with several picks a token. Its one output is their log-probabilities.
#pragma once

#include "head/cross_entropy_loss.h"

namespace flashloss::head {

class PicksLoss : public CrossEntropyLoss {
 public:
  explicit PicksLoss(const Head& head) : CrossEntropyLoss(head, "picks") {
    has_one_value_a_token = learns_scaling = false;
  }

  Memory new_memory(const c10::SymInt& tokens) const override {
    Memory memory = CrossEntropyLoss::new_memory(tokens);
    const Tensor& input = head_.problem.input;
    memory.picked_logits =
        input.new_empty_symint({tokens, head_.index.sym_size(-1)}, real_type(input));
    return memory;
  }

  Upstream by_token(RowUpstream upstream) const override {
    return {upstream_of_picks({head_.index, {}, upstream.grad_loss}),
            as_rows(head_, upstream.grad_loss)};
  }

  Tensor bound_gradient(const Bounds& bound, const Upstream& upstream) const override {
    if (!upstream.picks.defined()) return CrossEntropyLoss::bound_gradient(bound, upstream);
    // Their sum may cancel.
    const Tensor sizes = upstream.picks.abs().reshape(head_.index.sizes());
    return bound.of(upstream_of_picks({head_.index, {}, sizes}).grad_lse, 0);
  }

  Upstream tightened(const Plan& plan, const Memory& memory, Upstream upstream) const override {
    const Tensor miss = -outputs(plan, memory)[0].expm1();
    upstream.picks = times_share(upstream.picks, miss.view(upstream.picks.sizes()));
    return upstream;
  }

  Chunk chunk_of(const Plan& plan, const TokenRange& tokens) const override {
    Chunk chunk = CrossEntropyLoss::chunk_of(plan, tokens);
    chunk.picks.index = tokens.rows(as_rows(head_, head_.index)).contiguous();
    return chunk;
  }

  Tensors outputs(const Plan& plan, const Memory& memory) const override {
    if (head_.index.is_meta())
      return {memory.picked_logits.new_empty_symint(head_.index.sym_sizes())};
    const Chunk all = all_tokens(plan, memory);
    return {pick_logprobs(all.problem, all.shard, all.picks).view(head_.index.sizes())};
  }
};

}  // namespace flashloss::head
