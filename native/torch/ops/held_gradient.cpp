#include "ops/held_gradient.h"

#include <ATen/ATen.h>

#include "core/losses/rescale.h"
#include "core/rows/kernel_choice.h"
#include "generated/DeviceKernels.h"
#include "ops/cross_entropy.h"
#include "ops/row_call.h"
#include "ops/targets.h"

namespace flashloss::ops {
namespace {

using Role = core::Guess::Role;

core::Holding holding_for(const CrossEntropyProblem& problem, void* held_for, bool has_history,
                          bool may_be_compressed) {
  // The plan does not read probabilities, which can be of any size.
  const double widest_guess = !has_history                         ? 0
                              : problem.target.is_floating_point() ? 0x1p16
                                                                   : 0x1p900;
  const auto within = [&](double least, double greatest) {
    return core::Holding{static_cast<core::HeldFor*>(held_for), least, greatest, widest_guess};
  };
  // At the very top of its narrow range, no true upstream value could have kept more digits.
  if (problem.input.scalar_type() == at::kHalf) return within(65504. / 2, 65504);
  if (may_be_compressed) return within(0x1p6, 0x1p7);  // which even 8-bit types hold
  // A light sample's own upstream value may be large.
  if (problem.weight.defined() && problem.options.reduction == "none")
    return within(0x1p63, 0x1p64);
  return within(0x1p-40, 0x1p64);
}

}  // namespace

bool gradient_suffices(const CrossEntropyProblem& problem) {
  const LossOptions& options = problem.options;
  const bool has_probabilities = problem.target.is_floating_point();
  const bool is_plain = options.logit_scale == 1 && !options.softcap && options.temperature == 1 &&
                        options.z_loss == 0 && !options.sample_weight.defined() &&
                        !options.learned_scale.defined() &&
                        !options.learned_temperature.defined() && !problem.partial_lse.defined();
  // Weights and probabilities can give rows of any size, for which float16 has no room.
  if (problem.input.scalar_type() == at::kHalf) {
    return is_plain && !has_probabilities && !problem.weight.defined();
  }
  const bool has_soft_targets = has_probabilities || options.label_smoothing != 0;
  return is_plain && !(problem.weight.defined() && has_soft_targets);
}

at::Tensor new_held_gradient(const CrossEntropyProblem& problem) {
  const at::Tensor& input = problem.input;
  const int64_t dim = class_dim_of(problem);
  const core::RowShape row{input.size(dim), int(input.element_size()), input.stride(dim) == 1};
  // Only the kernel of tiles writes one layout from another at full speed.
  const bool is_contiguous =
      input.is_contiguous() ||
      core::choose_row_kernel(row, core::cut_rows(row), false) == core::RowKernel::kTiles;
  return is_contiguous ? at::empty(input.sizes(), input.options())
                       : new_rows_like(input, input.scalar_type());
}

at::Tensor new_held_for(const at::Tensor& input) {
  return at::empty({sizeof(core::HeldFor) / sizeof(double)}, input.options().dtype(at::kLong));
}

at::Tensor write_held_gradient(const CrossEntropyProblem& problem,
                               std::optional<at::ScalarType> loss_dtype, const at::Tensor& held,
                               const at::Tensor& held_for, int history_slot,
                               bool may_be_compressed) {
  const core::Holding holding =
      holding_for(problem, write_address(held_for), history_slot >= 0, may_be_compressed);
  const core::Guess guess{Role::kMake, std::max(history_slot, 0), &holding.held_for->guessed};
  return run_cross_entropy(problem, {.loss = true,
                                     .loss_dtype = loss_dtype,
                                     .gradient = true,
                                     .gradient_buffer = held,
                                     .guess = guess,
                                     .holding = holding})
      .loss;
}

at::Tensor rescale_held_gradient(const at::Tensor& upstream, const at::Tensor& held_for,
                                 const CrossEntropyProblem& problem, bool may_overwrite,
                                 int history_slot) {
  const at::AutoDispatchBelowADInplaceOrView no_graph;
  const at::Tensor& input = problem.input;
  if (input.is_meta()) return at::empty_symint(input.sym_sizes(), input.options());
  // A saved-tensor hook may give back a slice of a larger buffer.
  const bool is_usable = input.is_contiguous() && starts_on_packs(input);
  const at::Tensor held = is_usable ? input.detach() : input.clone(at::MemoryFormat::Contiguous);
  const at::Tensor gradient =
      may_overwrite || !is_usable ? held : at::empty(input.sizes(), input.options());
  if (input.numel() == 0) return gradient;

  const int64_t dim = class_dim_of(problem);
  const bool is_reduced = problem.options.reduction != "none";
  Binding binding(input.device());
  void* const guessed = const_cast<void*>(binding.array(held_for, held_for.sym_sizes(), at::kLong));
  core::RescaleCall call{
      .count = input.numel(),
      .classes = input.size(dim),
      .plane = c10::multiply_integers(input.sizes().slice(dim + 1)),
      .from = {read_address(held), dtype_of(held)},
      .to = output_values(gradient),
      .upstream = binding.values(upstream, is_reduced ? Shape() : sample_shape(input, dim)),
      .guess = {history_slot >= 0 ? Role::kCheck : Role::kNone, history_slot,
                static_cast<core::GuessedUpstream*>(guessed)}};
  if (!problem.target.is_floating_point()) {
    call.targets =
        bind_targets(binding, problem.target, problem.options.ignore_index, call.classes);
  }
  kernels::rescale(input.device(), call);
  return gradient;
}

at::Tensor traced_rescale_held_gradient(const at::Tensor& grad_output, const at::Tensor& held_for,
                                        const CrossEntropyProblem& problem) {
  return rescale_held_gradient(grad_output, held_for, problem, false, -1);
}

}  // namespace flashloss::ops
