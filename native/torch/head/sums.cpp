#include "core/losses/scale.h"
#include "generated/DeviceKernels.h"
#include "head/plan.h"

namespace flashloss::head {
namespace {

// An undefined factor is 1.
Tensor times(const Tensor& a, const Tensor& b) {
  return !a.defined() ? b : !b.defined() ? a : a * b;
}

// A power of two that brings the logits' gradient into its dtype's range, and to the top of
// float16's narrow one. A loss scaler's factor arrives too late to do that.
Tensor gradient_scale(const Plan& plan, const Upstream& upstream) {
  constexpr double kHalfAim = 4096;
  const LinearProblem& problem = plan.head.problem;
  const Bounds bound{plan.head};
  if (problem.target.numel() == 0) return bound.of({}, 1);
  const Tensor kept = problem.target.to(at::kLong) != problem.options.ignore_index;
  const Tensor by_token =
      upstream.bound.defined() ? upstream.bound : plan.loss->bound_gradient(bound, upstream);
  const Tensor largest =
      at::where(kept, by_token, 0).max() * bound.scale().abs() / bound.temperature();
  // A wider dtype is lowered only to leave room for the sums, or other tokens would underflow.
  const Tensor aim =
      problem.input.scalar_type() == at::kHalf ? bound.of({}, kHalfAim) : largest.clamp(1, 0x1p108);
  return (aim / largest).log2().floor().nan_to_num(0, 0, 0).clamp(-126, 126).exp2();
}

}  // namespace

Sums new_sums(const Plan& plan, bool is_final, bool finishes_weight, const Tensor& weight_sum) {
  TORCH_INTERNAL_ASSERT(finishes_weight || !weight_sum.defined());
  const LinearProblem& problem = plan.head.problem;
  const Tensor &input = problem.input, &weight = problem.linear_weight;
  const Needs& needed = plan.needed;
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
          sum(needed[kOfWeight] && !finishes_weight, weight.sym_sizes(), real),
          sum(needed[kOfBias], {weight.sym_size(0)}, real),
          sum(needed[kOfScaling], {2}, at::kDouble),
          sum(is_half || (is_weighted && !is_final), {}, real),
          // Not by the back end, which a tracer's symbolic sizes may hide.
          sum(needed[kOfInput] && plan.head.has_own_gemm, {tokens, 1}, at::kDouble),
          weight_sum.defined() ? weight_sum
                               : sum(needed[kOfWeight] && finishes_weight, weight.sym_sizes(),
                                     weight_gradient_dtype(plan.head)),
          weight_sum.defined()};
}

void start_sums(const Plan& plan, const TokenRange& tokens, const Sums& sums, Upstream& upstream) {
  clear({sums.bias, sums.scaling});
  if (!tokens.is_in_place()) clear({sums.input, sums.token_factors});
  if (sums.token_factors.defined() && !plan.has_exponentials()) sums.token_factors.fill_(1);
  if (tokens.count() == 0) clear({sums.weight, sums.final_weight});
  if (!sums.factor.defined()) return;
  const Tensor scale = gradient_scale(plan, upstream);
  const auto lift = [&](const char*, Tensor& gradient) {
    if (gradient.defined()) gradient = gradient * scale;
  };
  RowUpstream::for_each_member(upstream.rows, lift);
  lift("", upstream.picks);
  sums.factor.copy_(scale.reciprocal());
}

Tensors finish_sums(const Plan& plan, const Sums& sums, const Tensor& upstream,
                    bool may_overwrite) {
  const LinearProblem& problem = plan.head.problem;
  const Needs& needed = plan.needed;
  const auto finish = [&](const Tensor& sum, const Tensor& factor, at::ScalarType dtype) {
    if (!sum.defined()) return sum;
    if (!factor.defined()) return sum.to(dtype, false, !may_overwrite);
    const bool in_place = may_overwrite && sum.scalar_type() == dtype;
    return scale_into(in_place ? sum : at::empty(sum.sizes(), sum.options().dtype(dtype)), sum,
                      factor);
  };
  const Tensor factor = times(sums.factor, upstream);
  const Tensor &input = problem.input, &weight = sums.final_weight;
  Tensors gradients(needed.size());
  if (needed[kOfInput])
    gradients[kOfInput] = finish(sums.input, times(sums.token_factors, factor), input.scalar_type())
                              .view(input.sizes());
  if (needed[kOfWeight])
    gradients[kOfWeight] =
        weight.defined() ? weight : finish(sums.weight, factor, weight_gradient_dtype(plan.head));
  if (needed[kOfBias])
    gradients[kOfBias] = finish(sums.bias, factor, problem.linear_bias.scalar_type());
  if (needed[kOfScaling]) gradients[kOfScaling] = finish(sums.scaling, factor, at::kDouble);
  return gradients;
}

Tensors finish_part(const Sums& sums) {
  const auto finish = [&](const Tensor& sum) {
    return sum.defined() ? times(sum, sums.factor) : sum;
  };
  Tensor factors = times(sums.token_factors, sums.factor);
  if (sums.input.defined() && factors.defined()) factors = factors.expand({sums.input.size(0), 1});
  return {sums.input, sums.input.defined() ? factors : Tensor(), sums.final_weight,
          finish(sums.bias), finish(sums.scaling)};
}

Tensor finish_sum_over_softmax(const Chunk& all, const Sums& sums) {
  const Tensor &input = all.plan.head.problem.input, &weight = all.plan.head.problem.linear_weight;
  const Tensor index =
      all.picks.index.defined() ? all.picks.index : all.problem.target.unsqueeze(1);
  Tensor gradient = at::empty(sums.input.sizes(), input.options());
  if (weight.numel() == 0 || index.numel() == 0) return gradient.zero_().view(input.sizes());
  const Tensor entries = input.new_empty(index.sizes(), real_type(input)),
               coefficients = entries.new_empty({index.size(0), 1});
  run_picks(all.problem, all.shard, all.picks,
            {.upstream = all.upstream, .entries = entries, .coefficients = coefficients});
  const Tensor factors = times(times(coefficients, sums.token_factors), sums.factor);
  // The entries are scaled to at most 1, since the bag rounds them to the weight's dtype.
  const Tensor sizes = entries.abs().amax(1, true);
  const Tensor shares = at::where(sizes == 0, 0, entries / sizes).to(weight.scalar_type());
  const Tensor columns = index.to(at::kLong) - all.shard.first_class;
  const Tensor starts = at::arange(0, shares.numel(), shares.size(1), columns.options());
  const Tensor picked = std::get<0>(
      at::_embedding_bag_forward_only(weight, columns.flatten().clamp(0, weight.size(0) - 1),
                                      starts, false, 0, false, shares.flatten()));
  const Tensor unpicked =
      scale_into(at::empty_like(sums.input, real_type(input)), sums.input, factors);
  return at::addcmul_out(gradient, unpicked, picked, sizes).view(input.sizes());
}

void write_weight_gradient(const Tensor& to, const Tensor& matrix, const Tensor& hidden,
                           const Tensor& factor, bool adds) {
  const at::ScalarType real = real_type(hidden);
  if (!factor.defined() && (to.dtype() == hidden.dtype() || to.scalar_type() == real))
    return multiply_into(to, matrix.t(), hidden, 0, adds);
  const int64_t step = classes_in_a_wide_piece(hidden.size(1));
  for (int64_t first = 0; first < to.size(0); first += step) {
    const Tensor piece = to.slice(0, first, first + step), wide = at::empty_like(piece, real);
    multiply_into(wide, matrix.slice(1, first, first + step).t(), hidden, 0);
    adds ? piece.addcmul_(wide, factor) : scale_into(piece, wide, factor);
  }
}

void add_rows(const Tensor& sum, const Tensor& matrix) {
  // The CPU would widen all of the matrix first.
  const int64_t step = matrix.is_cpu() ? classes_in_a_wide_piece(matrix.size(0)) : sum.size(0);
  for (int64_t first = 0; first < sum.size(0); first += step) {
    sum.slice(0, first, first + step)
        .add_(matrix.slice(1, first, first + step).sum(0, false, sum.scalar_type()));
  }
}

// On CUDA it has a kernel of ours, since ATen's for mixed dtypes takes twice as long.
Tensor scale_into(Tensor to, const Tensor& from, const Tensor& factor) {
  if (!factor.defined()) return to.copy_(from);
  const bool by_row = factor.numel() != 1;
  const int64_t pitch = by_row ? to.stride(0) : 0;
  const auto is_aligned = [&](const Tensor& tensor) {
    return (by_row ? tensor.stride(0) == pitch && tensor.stride(1) == 1 : tensor.is_contiguous()) &&
           starts_on_packs(tensor, pitch);
  };
  const bool keeps_or_narrows =
      from.scalar_type() == to.scalar_type() || from.scalar_type() == real_type(to);
  if (to.is_cpu() && to.numel() > kWidePiece / 2 && to.size(0) > 1) {
    // It would widen all of both tensors first.
    for (const int64_t i : {0, 1}) {
      scale_into(to.chunk(2)[i], from.chunk(2)[i], by_row ? factor.chunk(2)[i] : factor);
    }
    return to;
  }
  if (!to.is_cuda() || !keeps_or_narrows || !is_aligned(from) || !is_aligned(to)) {
    // With a dimension, the factor has the product taken in its precision.
    return at::mul_out(to, from, by_row ? factor : factor.reshape({1}));
  }
  const Tensor factors = factor.contiguous();
  kernels::scale(to.device(), {factors.numel(),
                               by_row ? to.size(1) : to.numel(),
                               pitch,
                               {read_address(from), dtype_of(from)},
                               output_values(to),
                               {read_address(factors), dtype_of(factors)}});
  return to;
}

}  // namespace flashloss::head
