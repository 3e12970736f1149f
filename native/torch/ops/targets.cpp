#include "ops/targets.h"

#include <ATen/ATen.h>

#include "core/rows/plan.h"
#include "generated/DeviceKernels.h"
#include "ops/settings.h"

namespace flashloss::ops {

int64_t count_kept_targets(const at::Tensor& target, int64_t ignore_index, int64_t classes) {
  check_storage("target", target);
  const at::Tensor on_host = target.cpu().to(at::kLong).contiguous();
  const int64_t* const values = on_host.const_data_ptr<int64_t>();
  const core::IndexTargets targets{.ignore_index = ignore_index, .classes = classes};
  // A GPU is idle meanwhile, so the loop has no branch.
  int64_t kept = 0, faults = 0;
  for (int64_t row = 0, rows = target.numel(); row < rows; ++row) {
    kept += (uint64_t(values[row]) < uint64_t(classes)) & (values[row] != ignore_index);
    faults += (uint64_t(values[row]) >= uint64_t(classes)) & (values[row] != ignore_index);
  }
  for (int64_t row = 0; faults > 0; ++row) {
    TORCH_CHECK_INDEX(!targets.label_of(values[row]).out_of_range, "Target ", values[row],
                      " is out of bounds. flashloss: target ", values[row], " in row ", row,
                      " is out of range for ", classes, " classes");
  }
  return kept;
}

void check_target_range(const at::Tensor& target, int64_t ignore_index, int64_t classes) {
  if (target.is_cpu() || (settings::check_targets && !capture_id(target.device()))) {
    count_kept_targets(target, ignore_index, classes);
  }
}

core::IndexTargets bind_targets(Binding& binding, const at::Tensor& target, int64_t ignore_index,
                                int64_t classes) {
  check_storage("target", target);
  return {read_address(binding.hold(target.contiguous())), dtype_of(target), ignore_index, classes};
}

at::Tensor weigh_kept_targets(const at::Tensor& target, const at::Tensor& weight,
                              int64_t ignore_index, int64_t classes) {
  Binding binding(target.device());
  const at::Tensor total = at::empty({}, target.options().dtype(at::kDouble));
  kernels::plan_gradient(binding.device(),
                         {.samples = target.numel(),
                          .targets = bind_targets(binding, target, ignore_index, classes),
                          .class_weight = binding.values(weight, {classes}),
                          .kept_weight = total.mutable_data_ptr<double>()});
  return total;
}

}  // namespace flashloss::ops
