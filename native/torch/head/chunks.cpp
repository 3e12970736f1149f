// The schedule that takes the selected tokens a chunk at a time, with all of their classes.
#include "head/plan.h"

namespace flashloss::head {
namespace {

int64_t tokens_in_a_chunk(const Plan& plan, const Pass& pass, int64_t tokens) {
  const LinearProblem& problem = plan.head.problem;
  // If the gradient needs no memory of its own, there is no reason to cut it.
  if (pass.knows_matrix && pass.may_overwrite && plan.matrix_dtype == problem.input.scalar_type())
    return std::max<int64_t>(tokens, 1);
  // Without a matrix, the summaries of the tiles take at most a sixteenth of its bytes.
  const bool has_matrix =
      pass.upstream || pass.memory.matrix.defined() || !plan.backend->summarizes;
  const int64_t most =
      has_matrix || plan.loss->spans_ranks
          ? plan.chunk_tokens
          : std::max(plan.chunk_tokens, 16 * std::min(plan.chunk_tokens, kChunkTokens / 16));
  return plan.even_chunk(tokens, most);
}

// The loss's gradient, and the other two GEMMs. A row's factor moves out of each, into its small
// operand or its small result. So does its offset.
void add_gradients(Chunk& chunk, const Linear& linear, const Sums& sums) {
  const Plan& plan = chunk.plan;
  const TokenRange& tokens = chunk.tokens;
  const Tensor &hidden = chunk.hidden, &weight = linear.weight;
  const int64_t count = tokens.count();
  // An odd vocabulary's sum is made in two parts, and should be rounded once.
  const bool sums_in_place =
      sums.input.defined() && tokens.is_in_place() && weight.size(0) % kFastSizeStep == 0;
  const Tensor own_rows = sums_in_place ? tokens.rows(sums.input) : Tensor();

  Tensor operand = hidden;
  if (plan.needed[kOfWeight] && plan.has_exponentials()) {
    // The input's gradient comes later, so its memory is free for now.
    operand = sums_in_place && !plan.smooths_apart()
                  ? own_rows
                  : hidden.new_empty({count + plan.smooths_apart(), hidden.size(1)});
    chunk.scaled_hidden = operand.narrow(0, 0, count);
  }
  chunk.room_for_row_factors = tokens.view_or_nothing(sums.token_factors);
  const auto [matrix, offsets, factors, scaling_gradients] = plan.loss->differentiate(chunk);

  if (plan.needed[kOfWeight]) {
    // The offsets give every class the same, as one more token would whose row is all ones.
    const Tensor rows = matrix.as_strided({operand.size(0), matrix.size(1)}, matrix.strides());
    if (offsets.defined()) {
      rows[count].fill_(1);
      multiply_into(operand.narrow(0, count, 1), offsets.t(), chunk.scaled_hidden, 1);
    }
    if (sums.weight.defined()) {
      multiply_into(sums.weight, rows.t(), operand, 0, tokens.first() > 0);
    } else {
      write_weight_gradient(sums.final_weight, rows, operand, sums.factor, sums.adds_to_final);
    }
  }
  if (sums.bias.defined() && factors.defined()) {
    multiply_into(sums.bias.unsqueeze(0), factors.to(matrix.scalar_type()).t(), matrix, 1, true);
    if (offsets.defined()) sums.bias.add_((offsets * factors).sum());
  } else if (sums.bias.defined()) {
    add_rows(sums.bias, matrix);
  }
  if (sums.input.defined()) {
    Tensor rows = sums_in_place ? own_rows : hidden.new_empty(hidden.sizes(), real_type(hidden));
    if (offsets.defined()) at::mul_out(rows, offsets, linear.weight_total());
    multiply_into(rows, matrix, weight, kInnerDim, offsets.defined());
    if (!sums_in_place) tokens.put(sums.input, rows);
    if (factors.defined()) tokens.put(sums.token_factors, factors);
  }
  if (scaling_gradients.defined()) sums.scaling.add_(scaling_gradients);
}

Sums run_chunks(const Plan& plan, Pass pass) {
  const Head& head = plan.head;
  const Memory& memory = pass.memory;
  const TokenRange all(head, memory.selection);
  const int64_t size = tokens_in_a_chunk(plan, pass, all.count());
  const Tensor hidden = as_rows(head, head.problem.input);
  const Linear linear(head, hidden, head.problem.linear_weight, head.problem.linear_bias);
  const Gemm gemm = plan.backend->prepare(plan, linear);
  Sums sums;
  if (pass.upstream) {
    sums = new_sums(plan, pass.is_final, pass.is_final && all.count() <= size, pass.weight_sum);
    start_sums(plan, all, sums, *pass.upstream);
  }
  const bool works_in_kept = memory.matrix.defined() && (!pass.knows_matrix || pass.may_overwrite);
  Tensor matrix, shifts;
  if (!works_in_kept && (pass.upstream || !plan.backend->summarizes))
    std::tie(matrix, shifts) = plan.new_rows(std::min(size, all.count()));

  for (int64_t first = 0; first < all.count(); first += size) {
    const TokenRange tokens = all.part(first, size);
    const auto rows_of = [&](const Tensor& kept, const Tensor& own) {
      if (works_in_kept) return kept.defined() ? kept.narrow(0, first, tokens.count()) : kept;
      if (!own.defined()) return own;
      Tensor rows = own.narrow(0, 0, tokens.count());
      return pass.knows_matrix ? rows.copy_(kept.narrow(0, first, tokens.count())) : rows;
    };
    Chunk chunk = plan.loss->chunk_of(plan, tokens);
    chunk.hidden = tokens.hidden(hidden);
    chunk.problem.input = rows_of(memory.matrix, matrix);
    chunk.shifts = rows_of(memory.shifts, shifts);
    if (pass.knows_summaries) {
      chunk.shard.summaries = tokens.rows(memory.summaries);
      chunk.picks.logits = tokens.rows(memory.picked_logits);
    } else {
      chunk.room_for_summaries = tokens.view_or_nothing(memory.summaries);
    }
    if (pass.upstream) chunk.receive(*pass.upstream);
    if (!pass.knows_matrix) gemm(chunk);
    if (!pass.knows_summaries) plan.loss->share(chunk);
    if (pass.upstream) {
      add_gradients(chunk, linear, sums);
    } else {
      plan.loss->summarize(chunk);
    }
    if (pass.knows_summaries) continue;
    tokens.put(memory.summaries, chunk.shard.summaries);
    tokens.put(memory.picked_logits, chunk.picks.logits);
  }
  return sums;
}

}  // namespace

const Schedule kChunksOfTokens{"chunks", run_chunks};

}  // namespace flashloss::head
