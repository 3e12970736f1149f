// The loss of linear_cross_entropy.
#pragma once

#include "head/plan.h"
#include "ops/cross_entropy_call.h"

namespace flashloss::head {

class CrossEntropyLoss : public Loss {
 public:
  explicit CrossEntropyLoss(const Head& head, const char* name = "cross_entropy")
      : Loss(head, name) {
    is_cross_entropy = learns_scaling = true;
  }

  Memory new_memory(const c10::SymInt& tokens) const override {
    return {.summaries = new_summaries(tokens, head_.problem.input)};
  }

  Tensor bound_gradient(const Bounds& bound, const Upstream& upstream) const override {
    const LinearProblem& problem = head_.problem;
    // Token by token, since a huge weight on an unused class must not count.
    Tensor of_loss = bound.of(problem.weight, 1);
    if (problem.weight.defined()) {
      of_loss = of_loss.take(problem.target.to(at::kLong).clamp(0, of_loss.size(0) - 1)) +
                of_loss.mean() * problem.options.label_smoothing;
    }
    if (problem.options.z_loss != 0) of_loss = of_loss + 2 * problem.options.z_loss * bound.lse();
    return bound.through(upstream.rows, of_loss);
  }

  Upstream tightened(const Plan& plan, const Memory& memory, Upstream upstream) const override {
    const Chunk all = all_tokens(plan, memory);
    const CrossEntropyResult stats = run_cross_entropy(
        all.problem, {.loss = true, .stats = true, .targets_checked = true}, all.shard);
    const auto reduce = [&](Tensor& gradient, const Tensor& share) {
      if (gradient.defined())
        gradient = times_share(gradient, share.view(head_.problem.target.sizes()));
    };
    const Tensor miss = -stats.logprob.expm1();
    const LossOptions& options = head_.problem.options;
    if (options.label_smoothing == 0 && options.z_loss == 0) reduce(upstream.rows.grad_loss, miss);
    reduce(upstream.rows.grad_logprob, miss);
    reduce(upstream.rows.grad_entropy, stats.entropy / kLargeSurprise);
    return upstream;
  }

  void summarize(Chunk& chunk) override {
    if (!chunk.shard.summaries.defined()) chunk.shard.summaries = summaries_of(chunk);
  }

  Chunk chunk_of(const Plan& plan, const TokenRange& tokens) const override {
    Chunk chunk = Loss::chunk_of(plan, tokens);
    // A scale of 0 would erase the logits from the summaries. This one does not, and leaves the
    // float32 softmax of any logits below 2^86 uniform.
    Tensor& scale = chunk.problem.options.learned_scale;
    if (plan.scales_by_summaries && scale.defined()) {
      if (!scale_.defined()) scale_ = scale.to(at::kDouble).masked_fill(scale == 0, 0x1p-110);
      scale = scale_;
    }
    return chunk;
  }

  ChunkGradient differentiate(Chunk& chunk) override {
    const Plan& plan = chunk.plan;
    ChunkGradient gradient{chunk.problem.input};
    if (plan.contents == Contents::kLogits) {
      gradient = from_logits(chunk);
    } else if (plan.contents == Contents::kExponentials) {
      gradient = from_exponentials(chunk);
    } else {
      write_picks(chunk);
    }
    // The summaries are those of whole rows, so only a sweep's first slab counts them.
    if (plan.needed[kOfScaling] && plan.scales_by_summaries && chunk.first_class == 0) {
      const Tensor shares = chunk.hidden.new_empty({chunk.tokens.count(), 2}, at::kDouble);
      run_picks(chunk.problem, chunk.shard, {},
                {.upstream = chunk.upstream, .scaling_shares = shares});
      gradient.scaling_gradients = shares.sum(0);
    }
    return gradient;
  }

  Tensors outputs(const Plan& plan, const Memory& memory) const override {
    const Tensor& input = head_.problem.input;
    const LossOptions& options = head_.problem.options;
    const Shape tokens = token_shape(head_);
    const CrossEntropyRequest request{.loss = true, .stats = head_.stats, .targets_checked = true};
    if (input.is_meta())
      return new_loss_outputs(input, tokens, parse_reduction(options.reduction), request).outputs();
    Chunk all = all_tokens(plan, memory);
    all.problem.options.reduction = options.reduction;
    all.problem.options.normalizer = options.normalizer;
    Tensors outputs = run_cross_entropy(all.problem, request, all.shard).outputs();
    for (Tensor& output : outputs) {
      if (output.dim() == 1) output = output.view_symint(tokens);
    }
    return outputs;
  }

  // From the logits, or by merging the summaries of the rows' parts.
  static Tensor summaries_of(const Chunk& chunk) {
    const CrossEntropyRequest request{.stats = chunk.plan.tracks_stats,
                                      .summaries = true,
                                      .targets_checked = true,
                                      .first_row = chunk.tokens.first()};
    return run_cross_entropy(chunk.problem, request, chunk.shard).summaries;
  }

 protected:
  // The floor keeps a lifted upstream gradient within float32's range.
  static Tensor times_share(const Tensor& gradient, const Tensor& share) {
    return gradient * share.to(at::kDouble).nan_to_num(1).clamp(0x1p-40, 1);
  }

 private:
  static void write_picks(const Chunk& chunk) {
    run_picks(chunk.problem, chunk.shard, chunk.picks,
              {chunk.upstream, chunk.problem.input, chunk.zeroes_picks});
  }

  static ChunkGradient from_logits(Chunk& chunk) {
    const Plan& plan = chunk.plan;
    const Tensor& logits = chunk.problem.input;
    const bool is_summarized = chunk.shard.summaries.defined();
    const CrossEntropyResult result = run_cross_entropy(
        chunk.problem,
        {.stats = plan.tracks_stats && !is_summarized,
         .summaries = !is_summarized,
         .gradient = true,
         .scaling_gradients = plan.needed[kOfScaling] && !plan.scales_by_summaries,
         .gradient_buffer = logits,
         .upstream = chunk.upstream,
         .needs_quick_tanh = plan.backend->summarizes,  // like the epilogue
         .targets_checked = true,
         .first_row = chunk.tokens.first()},
        chunk.shard);
    if (!is_summarized) chunk.shard.summaries = result.summaries;
    if (chunk.picks.index.defined() || chunk.zeroes_picks) write_picks(chunk);
    const at::ScalarType dtype = chunk.hidden.scalar_type();
    return {.matrix = logits.scalar_type() == dtype ? logits
                                                    : new_matrix_like(logits, dtype).copy_(logits),
            .scaling_gradients = result.scaling_gradients};
  }

  // Apart from its picks and smoothing, a row's gradient is one factor times its exponentials.
  static ChunkGradient from_exponentials(const Chunk& chunk) {
    const Tensor &matrix = chunk.problem.input, &room = chunk.room_for_row_factors;
    const Tensor factors = room.defined() ? room : chunk.shifts.new_empty({matrix.size(0), 1});
    const Tensor offsets =
        chunk.plan.smooths_apart() ? matrix.new_empty(factors.sizes()) : Tensor();
    run_picks(chunk.problem, chunk.shard, chunk.picks,
              {chunk.upstream, matrix, chunk.zeroes_picks, chunk.shifts, factors, offsets,
               with_aligned_rows(chunk.hidden), chunk.scaled_hidden});
    return {matrix, offsets, factors};
  }

  mutable Tensor scale_;
};

}  // namespace flashloss::head
