#include "head/tokens.h"

#include "ops/device_kernel.h"
#include "ops/settings.h"
#include "ops/targets.h"

namespace flashloss::head {

Tensor absent_logits(const Head& head, Shape shape, at::ScalarType dtype) {
  shape.push_back(head.problem.linear_weight.sym_size(0));
  return at::empty_strided_symint(shape, Shape(shape.size(), 0),
                                  head.problem.input.options().dtype(dtype));
}

Tensor mean_divisor(const Head& head) {
  const LinearProblem& problem = head.problem;
  const LossOptions& options = problem.options;
  if (options.reduction != "mean") return {};
  if (options.normalizer.defined())
    return on_device(options.normalizer, problem.input.device()).to(at::kDouble);
  return weigh_kept_targets(problem.target, problem.weight, options.ignore_index,
                            total_classes(head));
}

bool may_wait_for(c10::Device device) {
  return settings::skip_ignored_tokens && !capture_id(device);
}

Tensor select_tokens(const Head& head, bool may_wait) {
  const at::AutoDispatchBelowADInplaceOrView no_graph;
  const Tensor& given = head.problem.target;
  // Views and comparisons take symbolic sizes only under the Python dispatcher, which may be off.
  if (given.is_meta())
    return at::empty_symint({given.sym_numel()}, given.options().dtype(at::kBool));
  const int64_t ignore_index = head.problem.options.ignore_index;
  const Tensor target = given.flatten().to(at::kLong);
  if (!may_wait || !may_wait_for(target.device())) {
    check_target_range(target, ignore_index, total_classes(head));
    return target == ignore_index;
  }
  const int64_t kept = count_kept_targets(target, ignore_index, total_classes(head));
  return kept == target.numel() ? Tensor()
                                : at::nonzero_static(target != ignore_index, kept).flatten();
}

}  // namespace flashloss::head
