#include "head/chunks.h"

#include <ATen/ATen.h>

#include "core/base/tuning.h"
#include "head/gradient_scale.h"
#include "head/products.h"
#include "head/ranks.h"

namespace flashloss::ops {
namespace {

using at::Tensor;
using core::divide_up;

// As equal as whole tiles allow.
int64_t even_chunk(const Head& head, const StepKind& kind, int64_t tokens) {
  const int64_t largest = largest_chunk(head, kind);
  if (head.problem.chunks.chunk_size) return largest;
  const int64_t chunks = std::max<int64_t>(divide_up(tokens, largest), 1);
  return std::min(
      largest, std::max<int64_t>(divide_up(tokens, chunks * kChunkTokenStep), 1) * kChunkTokenStep);
}

// With a row for each token.
Tensor as_matrix(const Head& head, const Tensor& tensor) {
  return tensor.defined() ? tensor.reshape({head.problem.target.numel(), tensor.size(-1)}) : tensor;
}

}  // namespace

int64_t largest_chunk(const Head& head, const StepKind& kind) {
  if (head.problem.chunks.chunk_size) return *head.problem.chunks.chunk_size;
  // Ranks exchange each chunk's summaries, so theirs must be alike, whatever their shards and
  // steps.
  const Tensor& input = head.problem.input;
  const int64_t class_bytes =
      head.ranks.total_classes ? input.element_size() : kind.bytes_per_class(input.scalar_type());
  const int64_t row_bytes = divide_up(total_classes(head), head.ranks.world_size) * class_bytes;
  const int64_t largest = kLargestChunkBytes * (distills(head) ? 2 : 1);  // for each head
  const int64_t fitting =
      std::clamp(kChunkTokens, kSmallestChunkBytes / row_bytes, largest / row_bytes);
  return fitting < kChunkTokenStep ? std::max<int64_t>(fitting, 1)
                                   : fitting / kChunkTokenStep * kChunkTokenStep;
}

CrossEntropyProblem problem_of(const Head& head, const TokenRange& tokens) {
  CrossEntropyProblem problem{
      {}, tokens.values(head.problem.target), head.problem.weight, head.problem.options};
  problem.options.reduction = "none";
  problem.options.sample_weight = tokens.values(problem.options.sample_weight);
  problem.options.normalizer = Tensor();
  return problem;
}

Shard shard_of(const Head& head, const Tensor& summaries) {
  return {head.ranks.first_class, head.ranks.total_classes, summaries};
}

HeadSums new_sums(const Head& head, const HeadNeeds& needed, bool is_final, bool with_weight) {
  const LinearProblem& problem = head.problem;
  const Tensor& input = problem.input;
  const at::ScalarType real = real_type(input);
  const auto sum = [&](bool is_needed, c10::SymIntArrayRef shape, at::ScalarType dtype) {
    return is_needed ? at::empty_symint(shape, input.options().dtype(dtype)) : Tensor();
  };
  // Only float16 lacks the range to hold the input's gradient before its factors are known.
  const bool is_half = input.scalar_type() == at::kHalf;
  // Weights can take a sum out of any range, though its upstream value would bring it back.
  const bool is_weighted = problem.weight.defined() || problem.options.sample_weight.defined();
  const c10::SymInt tokens = problem.target.sym_numel();
  return {sum(needed[kOfInput], {tokens, input.sym_size(-1)}, is_half ? real : input.scalar_type()),
          sum(needed[kOfWeight] && with_weight, problem.linear_weight.sym_sizes(), real),
          sum(needed[kOfBias], {problem.linear_weight.sym_size(0)}, real),
          sum(needed[kOfScaling], {2}, at::kDouble),
          sum(is_half || (is_weighted && !is_final), {}, real),
          sum(needed[kOfInput] && head.has_own_gemm, {tokens, 1}, at::kDouble)};
}

ChunkLoop::ChunkLoop(const Head& head, const StepKind& kind, const Tensor& selection,
                     const HeadMemory& memory)
    : head_(head),
      kind_(kind),
      memory_(memory),
      all_(head, selection),
      hidden_(as_matrix(head, head.problem.input)),
      teacher_hidden_(as_matrix(head, head.teacher.teacher_input)),
      index_(as_matrix(head, head.index)),
      linear_(head.problem.linear_weight, head.problem.linear_bias, hidden_.scalar_type(),
              head.problem.chunks.logits_dtype),
      step_(make_step(head, kind, linear_)),
      chunk_tokens_(even_chunk(head, kind, all_.count())) {}

void ChunkLoop::use_kept_matrix(bool may_overwrite) {
  knows_matrix_ = knows_summaries_ = true;
  may_overwrite_ = may_overwrite;
  // If the gradient needs no memory of its own, there is no reason to cut it.
  if (may_overwrite && kind_.matrix_dtype == hidden_.scalar_type())
    chunk_tokens_ = std::max<int64_t>(all_.count(), 1);
}

// Calls visit(tokens, chunk) after each chunk's first GEMM.
template <class Visit>
void ChunkLoop::for_each_chunk(bool needs_matrix, Visit visit) const {
  const bool works_in_kept = memory_.matrix.defined() && (!knows_matrix_ || may_overwrite_);
  Tensor buffer, shifts;
  if (!works_in_kept && (needs_matrix || !kind_.own_gemm)) {
    const int64_t rows = std::min(chunk_tokens_, all_.count());
    buffer = new_matrix(rows, linear_.weight.size(0), hidden_.options().dtype(kind_.matrix_dtype));
    if (kind_.exponentials) shifts = at::empty({rows}, hidden_.options().dtype(at::kDouble));
  }
  for (int64_t first = 0; first < all_.count(); first += chunk_tokens_) {
    const TokenRange tokens = all_.part(first, chunk_tokens_);
    const auto rows_of = [&](const Tensor& kept, const Tensor& own) {
      if (works_in_kept) return kept.defined() ? kept.narrow(0, first, tokens.count()) : kept;
      if (!own.defined()) return own;
      Tensor rows = own.narrow(0, 0, tokens.count());
      return knows_matrix_ ? rows.copy_(kept.narrow(0, first, tokens.count())) : rows;
    };
    Chunk chunk{.hidden = tokens.hidden(hidden_),
                .teacher_hidden = tokens.rows(teacher_hidden_),
                .problem = problem_of(head_, tokens),
                .shard = shard_of(head_),
                .picks = {index_.defined() ? tokens.rows(index_).contiguous() : index_},
                .matrix = rows_of(memory_.matrix, buffer),
                .shifts = rows_of(memory_.shifts, shifts),
                .room_for_summaries =
                    knows_summaries_ ? Tensor() : tokens.view_or_nothing(memory_.summaries),
                .tracks_stats = head_.stats || index_.defined(),
                .own_gemm = kind_.own_gemm,
                .first_row = first};
    if (knows_matrix_) {
      chunk.picks.logits = tokens.rows(memory_.picked_logits);
    } else {
      step_->multiply(chunk);
    }
    if (knows_summaries_) {
      chunk.shard.summaries = tokens.rows(memory_.summaries);
    } else if (head_.ranks.total_classes) {
      step_->summarize(chunk);
      merge_over_ranks(head_, kind_, chunk);
    }
    visit(tokens, chunk);
    if (!knows_summaries_) tokens.put(memory_.summaries, chunk.shard.summaries);
    if (!knows_matrix_) tokens.put(memory_.picked_logits, chunk.picks.logits);
  }
}

void ChunkLoop::summarize() const {
  for_each_chunk(false, [&](const TokenRange&, Chunk& chunk) { step_->summarize(chunk); });
}

ChunkLoop::Result ChunkLoop::differentiate(GradientJob job) const {
  const bool finishes_weight =
      job.needed[kOfWeight] && job.is_final && all_.count() <= chunk_tokens_;
  Result result{new_sums(head_, job.needed, job.is_final, !finishes_weight)};
  if (finishes_weight)
    result.final_weight = at::empty(linear_.weight.sizes(),
                                    linear_.weight.options().dtype(weight_gradient_dtype(head_)));
  const HeadSums& sums = result.sums;
  const auto clear = [](bool condition, std::initializer_list<Tensor> tensors) {
    for (const Tensor& tensor : tensors) {
      if (condition && tensor.defined()) tensor.zero_();
    }
  };
  clear(true, {sums.bias, sums.scaling});
  clear(!all_.is_in_place(), {sums.input, sums.token_factors});
  if (sums.token_factors.defined() && !kind_.exponentials) sums.token_factors.fill_(1);
  clear(all_.count() == 0, {sums.weight, result.final_weight});

  if (job.grad_picks.defined()) job.upstream = upstream_of_picks({head_.index, {}, job.grad_picks});
  if (sums.factor.defined()) {
    RowUpstream bounds = job.upstream;
    if (job.grad_picks.defined())
      bounds = upstream_of_picks({head_.index, {}, job.grad_picks.abs()});
    const Tensor scale = gradient_scale(head_, bounds);
    const auto lift = [&](const char*, Tensor& gradient) {
      if (gradient.defined()) gradient = gradient * scale;
    };
    RowUpstream::for_each_member(job.upstream, lift);
    lift("", job.grad_picks);
    sums.factor.copy_(scale.reciprocal());
  }

  const Tensor grad_picks = as_matrix(head_, job.grad_picks);
  for_each_chunk(true, [&](const TokenRange& tokens, Chunk& chunk) {
    chunk.picks.upstream = tokens.rows(grad_picks);
    chunk.room_for_row_factors = tokens.view_or_nothing(sums.token_factors);
    const GradientRequest request{tokens.values(job.upstream), job.needed[kOfScaling],
                                  job.zeroes_picks};
    add_gradients(tokens, chunk.hidden, step_->to_gradient(chunk, request), result);
  });
  return result;
}

// A row's factor moves out of each GEMM, into its small operand or its small result.
void ChunkLoop::add_gradients(const TokenRange& tokens, const Tensor& hidden,
                              const ChunkGradient& gradient, const Result& result) const {
  const auto& [matrix, row_factors, scaling_gradients] = gradient;
  const HeadSums& sums = result.sums;
  // An odd vocabulary's sum is made in two parts, and should be rounded once.
  const bool sums_in_place =
      sums.input.defined() && tokens.is_in_place() && linear_.weight.size(0) % kGemmSizeStep == 0;
  const Tensor own_rows = sums_in_place ? tokens.rows(sums.input) : Tensor();

  if (sums.weight.defined() || result.final_weight.defined()) {
    // The input's gradient comes later, so its memory is free for now.
    const Tensor scaled =
        !row_factors.defined()
            ? hidden
            : scale_into(sums_in_place ? own_rows : hidden.new_empty(hidden.sizes()), hidden,
                         row_factors);
    const Tensor& whole = result.final_weight;
    if (!whole.defined()) {
      multiply_into(sums.weight, matrix.t(), scaled, 0, tokens.first() > 0);
    } else if (!sums.factor.defined() &&
               (whole.dtype() == hidden.dtype() || whole.scalar_type() == real_type(hidden))) {
      multiply_into(whole, matrix.t(), scaled, 0);
    } else {
      const int64_t step =
          divide_up(kWidePieceBytes / 4, std::max<int64_t>(hidden.size(1), 1) * kChunkTokenStep) *
          kChunkTokenStep;
      for (int64_t first = 0; first < whole.size(0); first += step) {
        const Tensor piece = whole.slice(0, first, first + step),
                     wide = at::empty_like(piece, real_type(hidden));
        multiply_into(wide, matrix.slice(1, first, first + step).t(), scaled, 0);
        scale_into(piece, wide, sums.factor.defined() ? sums.factor : wide.new_ones({}));
      }
    }
  }
  if (sums.bias.defined() && row_factors.defined()) {
    multiply_into(sums.bias.unsqueeze(0), row_factors.to(matrix.scalar_type()).t(), matrix, 1,
                  true);
  } else if (sums.bias.defined()) {
    sums.bias.add_(matrix.sum(0, false, sums.bias.scalar_type()));
  }
  if (sums.input.defined()) {
    const Tensor rows = sums_in_place
                            ? own_rows
                            : at::empty(hidden.sizes(), hidden.options().dtype(real_type(hidden)));
    multiply_into(rows, matrix, linear_.weight, kInnerDim);
    if (!sums_in_place) tokens.put(sums.input, rows);
    if (row_factors.defined()) tokens.put(sums.token_factors, row_factors);
  }
  if (sums.scaling.defined()) sums.scaling.add_(scaling_gradients);
}

}  // namespace flashloss::ops
