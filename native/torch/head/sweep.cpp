// The schedule that takes the classes a slab at a time. A slab's gradient needs the summaries of
// the whole rows, so its logits are computed twice. In return the weight's gradient is written
// once, and it is the input's that is summed in float32.
#include "head/plan.h"

namespace flashloss::head {
namespace {

using core::divide_up;

// Slabs of these many classes fill whole waves of 132 multiprocessors, or whole tiles, or packs.
constexpr int64_t kGoodSlabSteps[] = {8448, 4224, kWholeTiles, kFastSizeStep};

class Sweep {
 public:
  Sweep(const Plan& plan, const Memory& memory)
      : plan_(plan),
        memory_(memory),
        all_(plan.head, memory.selection),
        linear_(plan.head, plan.head.problem.input, plan.head.problem.linear_weight,
                plan.head.problem.linear_bias),
        gemm_(plan.backend->prepare(plan, linear_)) {
    const Tensor hidden = as_rows(plan.head, plan.head.problem.input);
    const int64_t size = divide_up(all_.count(), divide_up(all_.count(), plan.slab_tokens));
    for (int64_t first = 0; first < all_.count(); first += size) {
      Chunk& block = blocks_.emplace_back(plan.loss->chunk_of(plan, all_.part(first, size)));
      block.hidden = block.tokens.hidden(hidden);
      block.shard.total_classes = total_classes(plan.head);
    }
    // Where several blocks add up a slab's gradient, that sum counts too.
    const int64_t sum_bytes =
        blocks_.size() > 1 ? hidden.size(1) * c10::elementSize(real_type(hidden)) : 0;
    const int64_t fitting = plan.slab_bytes / (size * plan.logit_bytes + sum_bytes);
    for (const int64_t step : kGoodSlabSteps) {
      slab_classes_ = std::max(fitting / step * step, kFastSizeStep);
      if (fitting >= step) break;
    }
    matrix_ = new_matrix(size, std::min(slab_classes_, classes()),
                         hidden.options().dtype(plan.matrix_dtype));
  }

  void summarize() {
    for (Chunk block : blocks_) {
      for (int64_t first = 0; first < classes(); first += slab_classes_) {
        Chunk part = slab_of(block, first);
        part.shard.summaries = Tensor();
        gemm_(part);
        plan_.loss->summarize(part);
        block.shard.summaries =
            first == 0
                ? part.shard.summaries
                : merge_summaries(block, at::stack({block.shard.summaries, part.shard.summaries}));
        block.picks.logits =
            first == 0 || !block.picks.index.defined()
                ? part.picks.logits
                : at::where(block.picks.index >= first, part.picks.logits, block.picks.logits);
      }
      block.tokens.put(memory_.summaries, block.shard.summaries);
      block.tokens.put(memory_.picked_logits, block.picks.logits);
    }
  }

  Sums differentiate(Upstream upstream) {
    Sums sums = new_sums(plan_, /*is_final=*/true, /*finishes_weight=*/true);
    sums.input = sums.token_factors = Tensor();
    start_sums(plan_, all_, sums, upstream);
    for (Chunk& block : blocks_) {
      block.shard.summaries = block.tokens.rows(memory_.summaries);
      block.picks.logits = block.tokens.rows(memory_.picked_logits);
      block.receive(upstream);
    }
    const Tensor& input = plan_.head.problem.input;
    if (plan_.needed[kOfInput])
      sums.input = input.new_empty({all_.count(), input.size(-1)}, real_type(input));
    if (classes() == 0) clear({sums.input});  // an empty shard
    for (int64_t first = 0; first < classes(); first += slab_classes_) add_slab(first, sums);

    matrix_.reset();
    if (sums.input.defined() && !all_.is_in_place()) {
      const Tensor selected = sums.input;
      sums.input = selected.new_zeros({plan_.head.problem.target.numel(), input.size(-1)});
      all_.put(sums.input, selected);
    }
    return sums;
  }

 private:
  int64_t classes() const { return linear_.weight.size(0); }

  // A slab is to the loss what a rank's shard is.
  Chunk slab_of(const Chunk& block, int64_t first) const {
    Chunk part = block;
    part.first_class = first;
    part.classes = std::min(slab_classes_, classes() - first);
    part.shard.first_class += first;
    part.problem.input = matrix_.narrow(0, 0, block.tokens.count()).narrow(1, 0, part.classes);
    return part;
  }

  void add_slab(int64_t first, const Sums& sums) const {
    const auto own = [&](const Tensor& by_class) {
      return by_class.defined() ? by_class.slice(0, first, first + slab_classes_) : by_class;
    };
    const Tensor weight = own(linear_.weight), of_weight = own(sums.final_weight);
    Tensor weight_sum;
    if (of_weight.defined() && blocks_.size() > 1)
      weight_sum = at::empty_like(of_weight, real_type(weight));
    for (const Chunk& block : blocks_) {
      Chunk part = slab_of(block, first);
      gemm_(part);
      const ChunkGradient gradient = plan_.loss->differentiate(part);
      const Tensor& matrix = gradient.matrix;
      if (weight_sum.defined()) {
        multiply_into(weight_sum, matrix.t(), block.hidden, 0, block.tokens.first() > 0);
      } else if (of_weight.defined()) {
        write_weight_gradient(of_weight, matrix, block.hidden, sums.factor);
      }
      if (sums.bias.defined()) add_rows(own(sums.bias), matrix);
      if (sums.input.defined()) {
        multiply_into(sums.input.narrow(0, block.tokens.first(), block.tokens.count()), matrix,
                      weight, kInnerDim, first > 0);
      }
      if (gradient.scaling_gradients.defined()) sums.scaling.add_(gradient.scaling_gradients);
    }
    if (weight_sum.defined()) scale_into(of_weight, weight_sum, sums.factor);
  }

  const Plan& plan_;
  const Memory& memory_;
  const TokenRange all_;
  const Linear linear_;
  const Gemm gemm_;
  std::vector<Chunk> blocks_;  // of tokens; nearly always one
  int64_t slab_classes_ = 0;
  Tensor matrix_;
};

Sums run_sweep(const Plan& plan, Pass pass) {
  Sweep sweep(plan, pass.memory);
  if (!pass.knows_summaries) sweep.summarize();
  return pass.upstream ? sweep.differentiate(*std::move(pass.upstream)) : Sums();
}

}  // namespace

const Schedule kSweepOverClasses{"sweep", run_sweep};

}  // namespace flashloss::head
