#include "head/narrow.h"

#include "core/losses/narrow_head.h"
#include "generated/DeviceKernels.h"
#include "ops/cross_entropy_call.h"
#include "ops/settings.h"

namespace flashloss::head {
namespace {

constexpr int64_t kPackValues = kPackBytes / 2;
constexpr int64_t kMostRows = 1 << 30;  // which the kernels count in 32 bits
// Above this width our own GEMM's three products beat these four, until its chunks get short. It
// then takes that many times more classes.
constexpr int64_t kOwnGemmHidden = 128, kOwnGemmHandicap = 48;

c10::SymInt padded_width(const Head& head) {
  return (head.problem.input.sym_size(-1) + (kPackValues - 1)) / kPackValues * kPackValues;
}

// With rows of whole, aligned packs.
core::NarrowMatrix bind_matrix(Binding& binding, const Head& head, Tensor matrix) {
  const int64_t width = padded_width(head).expect_int();
  if (matrix.size(1) != width || matrix.stride(1) != 1 || matrix.stride(0) < width ||
      !starts_on_packs(matrix, matrix.stride(0))) {
    const Tensor given = std::exchange(matrix, matrix.new_zeros({matrix.size(0), width}));
    matrix.narrow(1, 0, given.size(1)).copy_(given);
  }
  return {read_address(binding.hold(matrix)), int(matrix.size(0)), matrix.stride(0)};
}

// A call on the selected tokens, and the copies that it points to.
struct BoundCall {
  CallBuilder builder;
  core::NarrowCall call;

  explicit BoundCall(const Chunk& chunk)
      : builder(chunk.problem, check_cross_entropy(chunk.problem, chunk.shard),
                {.upstream = chunk.upstream, .targets_checked = true}, {}, chunk.shard),
        call{builder.call()} {
    const Head& head = chunk.plan.head;
    const LinearProblem& problem = head.problem;
    const Tensor hidden = chunk.tokens.hidden(as_rows(head, problem.input));
    TORCH_CHECK(hidden.size(0) <= kMostRows, "flashloss: a narrow head takes at most ", kMostRows,
                " tokens in one call, but got ", hidden.size(0));
    Binding& binding = builder.binding();
    call.dtype = dtype_of(hidden);
    call.hidden = int(padded_width(head).expect_int());
    call.input = bind_matrix(binding, head, hidden);
    call.weight = bind_matrix(binding, head, problem.linear_weight.to(hidden.scalar_type()));
    call.bias =
        static_cast<const float*>(binding.array(problem.linear_bias, {call.classes}, at::kFloat));
  }
};

Chunk selected_tokens(const Plan& plan, const Memory& memory) {
  Chunk chunk = plan.loss->chunk_of(plan, TokenRange(plan.head, memory.selection));
  chunk.problem.input = absent_logits(plan.head, {chunk.tokens.count()}, plan.summary_dtype);
  return chunk;
}

// Where the selected tokens' rows of `all` can be written, before TokenRange::put().
Tensor room_in(const Tensor& all, const TokenRange& tokens) {
  return !all.defined() || tokens.is_in_place() ? all
                                                : all.new_empty({tokens.count(), all.size(1)});
}

}  // namespace

bool takes_narrow_kernels(const Head& head, Work work) {
  if (work != Work::kNothing) return work == Work::kNarrowSum;
  const LinearProblem& problem = head.problem;
  const LossOptions& options = problem.options;
  const Tensor &input = problem.input, &weight = problem.linear_weight;
  const int64_t classes = weight.sym_size(0).maybe_as_int().value_or(0);
  const int64_t hidden = weight.sym_size(1).maybe_as_int().value_or(0);
  if (!input.is_cuda() || input.element_size() != 2 || hidden == 0 ||
      hidden > core::kWidestNarrowHead || classes == 0 || classes > kMostRows) {
    return false;
  }
  const int64_t handicap = head.has_own_gemm && hidden > kOwnGemmHidden ? kOwnGemmHandicap : 1;
  if (classes / handicap < settings::narrow_min_classes) return false;
  const std::unique_ptr<Loss> loss = loss_of(head);
  return loss->is_cross_entropy && loss->has_one_value_a_token && !loss->spans_ranks &&
         !head.stats && options.label_smoothing == 0 && !options.softcap &&
         options.logit_scale > 0 && !options.learned_scale.defined() &&
         !options.learned_temperature.defined() &&
         problem.chunks.logits_dtype != input.scalar_type();
}

void run_narrow_forward(const Plan& plan, Memory& memory, Work work) {
  const LinearProblem& problem = plan.head.problem;
  Tensor& sums = memory.sums.input;
  if (work == Work::kNarrowSum && plan.needed[kOfInput]) {
    sums = problem.input.new_empty_symint({problem.target.sym_numel(), padded_width(plan.head)},
                                          at::kFloat);
  }
  if (problem.input.is_meta()) return;
  const Chunk chunk = selected_tokens(plan, memory);
  const TokenRange& tokens = chunk.tokens;
  if (!tokens.is_in_place()) clear({sums});
  if (tokens.count() == 0) return;
  const Tensor summaries = room_in(memory.summaries, tokens), rows = room_in(sums, tokens);
  BoundCall bound(chunk);
  bound.call.summaries = write_address(summaries);
  bound.call.weighted_rows = static_cast<float*>(write_address(rows));
  kernels::narrow_forward(problem.input.device(), bound.call);
  tokens.put(memory.summaries, summaries);
  tokens.put(sums, rows);
}

Tensors run_narrow_backward(const Plan& plan, const Memory& memory, const Upstream& upstream) {
  const Head& head = plan.head;
  const LinearProblem& problem = head.problem;
  const Tensor& input = problem.input;
  const int64_t classes = problem.linear_weight.size(0), width = padded_width(head).expect_int();
  const at::ScalarType dtype = input.scalar_type(), of_weight = weight_gradient_dtype(head);
  Tensors gradients(plan.needed.size());
  Tensor &grad_input = gradients[kOfInput], &grad_weight = gradients[kOfWeight],
         &grad_bias = gradients[kOfBias];
  if (plan.needed[kOfInput]) grad_input = input.new_empty({problem.target.numel(), width});
  if (plan.needed[kOfWeight])
    grad_weight = input.new_empty({classes, width}, of_weight == dtype ? dtype : at::kFloat);
  if (plan.needed[kOfBias]) grad_bias = problem.linear_bias.new_empty({classes});

  Chunk chunk = selected_tokens(plan, memory);
  const TokenRange& tokens = chunk.tokens;
  if (!tokens.is_in_place()) clear({grad_input});
  if (tokens.count() == 0) {
    clear({grad_weight, grad_bias});
  } else {
    chunk.shard.summaries = tokens.rows(memory.summaries);
    chunk.receive(upstream);
    const Tensor rows = room_in(grad_input, tokens), sums = tokens.rows(memory.sums.input);
    BoundCall bound(chunk);
    bound.call.weighted_rows = static_cast<float*>(read_address(sums));
    bound.call.grad_input = write_address(rows);
    bound.call.grad_weight = output_values(grad_weight);
    bound.call.grad_bias = output_values(grad_bias);
    kernels::narrow_backward(input.device(), bound.call);
    tokens.put(grad_input, rows);
  }
  const auto unpadded = [&](const Tensor& rows) {
    return width == input.size(-1) ? rows : rows.narrow_copy(1, 0, input.size(-1));
  };
  if (grad_input.defined()) grad_input = unpadded(grad_input).view(input.sizes());
  if (grad_weight.defined()) grad_weight = unpadded(grad_weight).to(of_weight);
  return gradients;
}

}  // namespace flashloss::head
