#include "ops/picks.h"

#include <ATen/ATen.h>

#include "core/base/tuning.h"
#include "core/losses/picks.h"
#include "generated/DeviceKernels.h"
#include "ops/cross_entropy_call.h"

namespace flashloss::ops {

using at::Tensor;

void check_index(const Tensor& index, const Shape& samples, const Tensor& input) {
  const at::ScalarType dtype = index.scalar_type();
  TORCH_CHECK(dtype == at::kLong || dtype == at::kInt || dtype == at::kByte,
              "flashloss: index must have dtype int64, int32 or uint8, but got ", dtype);
  Shape shape = samples;
  if (index.dim() == std::ssize(samples) + 1) shape.push_back(index.sym_size(-1));
  check_shape("index", index, shape);
  check_device("index", index, input);
}

Tensor target_for_picks(const Tensor& index) {
  if (TORCH_STATICALLY_KNOWN_TRUE(index.sym_size(-1).sym_eq(0))) return index.sum(-1) + kNoPick;
  return index.amax(-1).clamp_min(kNoPick);
}

Tensor gather_picks(const Tensor& rows, const Tensor& index) {
  return rows.gather(-1, index.clamp(0, rows.size(-1) - 1)).to(real_type(rows));
}

Tensor order_of_picks(const Tensor& index) {
  return index.argsort(/*stable=*/true, -1).contiguous();
}

RowUpstream upstream_of_picks(const Picks& picks) {
  return {.grad_lse = -at::where(picks.index >= 0, picks.upstream, 0).sum(-1)};
}

void run_picks(const CrossEntropyProblem& problem, const Shard& shard, const Picks& picks,
               const PickRequest& request) {
  CallBuilder builder(problem, check_cross_entropy(problem, shard),
                      {.upstream = request.upstream, .targets_checked = true},
                      {.gradient = request.gradient}, shard);
  core::PicksCall call{builder.call()};
  if (picks.index.defined()) {
    const auto reals = [&](const Tensor& tensor) {
      return builder.binding().array(tensor, picks.index.sym_sizes(), real_type(problem.input));
    };
    call.picks = picks.index.size(-1);
    call.index = static_cast<const int64_t*>(
        builder.binding().array(picks.index, picks.index.sym_sizes(), at::kLong));
    call.picked_logits = reals(picks.logits);
    call.grad_picks = reals(picks.upstream);
  }
  call.zeroes_picks = request.zeroes_picks;
  call.row_factors = static_cast<double*>(write_address(request.row_factors));
  call.shifts = static_cast<const double*>(read_address(request.shifts));
  call.row_offsets = static_cast<core::BFloat16*>(write_address(request.row_offsets));
  if (request.scaled_hidden.defined()) {
    bind_rows(1,
              {{request.hidden, call.hidden}, {request.scaled_hidden, call.scaled_hidden, true}});
    call.hidden_size = request.hidden.size(1);
  }
  call.terms = write_address(request.terms);
  call.scaling_shares = static_cast<double*>(write_address(request.scaling_shares));
  call.logprobs = write_address(request.logprobs);
  call.entries = write_address(request.entries);
  call.coefficients = write_address(request.coefficients);
  call.needs_logits = static_cast<bool*>(write_address(request.needs_logits));
  if (request.restores_leaders) call.restoring_turns = problem.input.is_cuda() ? kWarpThreads : 1;
  const bool lacks_order = picks.upstream.defined() && !picks.order.defined();
  const Tensor order = lacks_order ? order_of_picks(picks.index) : picks.order;
  call.order = static_cast<const int64_t*>(read_address(order));
  kernels::picks(problem.input.device(), call);
}

Tensor pick_logprobs(const CrossEntropyProblem& problem, const Shard& shard, const Picks& picks) {
  const Tensor logprobs = at::empty(picks.index.sizes(), picks.logits.options());
  run_picks(problem, shard, picks, {.logprobs = logprobs});
  return logprobs;
}

}  // namespace flashloss::ops
