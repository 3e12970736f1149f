// What the engine asks of a loss. A new one derives from Loss, and gets a line in loss_of().
#pragma once

#include "head/bounds.h"
#include "head/sums.h"

namespace flashloss::head {

// What a forward leaves for its backward. Which members are defined depends on its Work.
struct Memory {
  Tensor selection;
  Tensor summaries, picked_logits;  // of all tokens
  Tensor matrix, shifts;            // of the selected ones
  Sums sums;

  static Memory from(at::TensorList tensors);
  Tensors to_list() const;
};

// Some tokens, and what is known of their logits.
struct Chunk {
  const Plan& plan;
  TokenRange tokens;
  // Unreduced. Its input is the matrix: the logits or their exponentials, if anything will read
  // them.
  CrossEntropyProblem problem;
  Shard shard;  // its summaries are undefined until they are known
  Picks picks;
  int64_t first_class, classes;  // among the rows of this rank's weight
  Tensor hidden, shifts;
  Tensor room_for_summaries, room_for_row_factors;  // which spare a copy, if given
  Tensor scaled_hidden;  // if given, receives the hidden states times any row factors
  RowUpstream upstream;
  bool zeroes_picks = false;

  void receive(const Upstream& all) {
    upstream = all.rows;
    RowUpstream::for_each_member(upstream, [&](const char*, Tensor& x) { x = tokens.values(x); });
    picks.upstream = tokens.rows(all.picks);
    if (picks.upstream.defined()) picks.order = order_of_picks(picks.index);
    zeroes_picks = all.zeroes_picks;
  }
};

// The logits' gradient is `matrix`, in the hidden states' dtype, plus any `row_offsets`, times any
// `row_factors`. Those two are columns.
struct ChunkGradient {
  Tensor matrix, row_offsets, row_factors, scaling_gradients;
};

class Loss {
 public:
  const char* name;
  // Whether cross entropy's summaries and picks say all about a row, as our own GEMM, a kept matrix
  // and Work::kSumOverSoftmax assume.
  bool is_cross_entropy = false;
  bool has_one_value_a_token = true;  // in each output
  bool learns_scaling = false;        // whether it gives the gradient kOfScaling
  bool spans_ranks = false;           // so that a backward cannot compute the summaries again
  int heads = 1;                      // whose logits a chunk holds

  Loss(const Head& head, const char* name) : name(name), head_(head) {}
  virtual ~Loss() = default;

  // The weight and the bias may have any floating type; Linear casts them.
  virtual void check() const;
  // What a chunk holds for each logit, if the engine's own share is `own`.
  virtual int64_t class_bytes(int64_t own) const { return own; }
  // Room for the summaries and any picked logits. The count may be symbolic.
  virtual Memory new_memory(const c10::SymInt& tokens) const = 0;
  // The outputs' upstream gradients as each token sees them.
  virtual Upstream by_token(RowUpstream of_outputs) const;
  // On the size of each token's gradient for z.
  virtual Tensor bound_gradient(const Bounds& bound, const Upstream& upstream) const = 0;
  // Upstream gradients for that bound, each reduced by what the summaries say of its token.
  virtual Upstream tightened(const Plan&, const Memory&, Upstream upstream) const {
    return upstream;
  }

  virtual Chunk chunk_of(const Plan& plan, const TokenRange& tokens) const;
  // These follow a chunk's GEMM: share() unless its summaries are known, then one of the other two.
  // Those leave the summaries in the chunk, and differentiate() uses up the matrix.
  virtual void share(Chunk& chunk) {}
  virtual void summarize(Chunk& chunk) = 0;
  virtual ChunkGradient differentiate(Chunk& chunk) = 0;

  // From the summaries of all tokens, which may be meta tensors.
  virtual Tensors outputs(const Plan& plan, const Memory& memory) const = 0;

  // All tokens, selected or not, as rows that are known only by their summaries.
  Chunk all_tokens(const Plan& plan, const Memory& memory) const;

 protected:
  const Head& head_;
};

// Cross entropy's summaries of a chunk's rows, from a stack of those of their parts.
Tensor merge_summaries(Chunk chunk, const Tensor& parts);

std::unique_ptr<Loss> loss_of(const Head& head);

}  // namespace flashloss::head
