#include "head/tokens.h"

#include <ATen/ATen.h>

#include "ops/device_kernel.h"
#include "ops/settings.h"
#include "ops/targets.h"

namespace flashloss::ops {

using at::Tensor;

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

int64_t count_selected(const Head& head, const Tensor& selection) {
  return selection.defined() ? selection.numel() : head.problem.target.numel();
}

TokenRange::TokenRange(const Head& head, const Tensor& selection)
    : samples_(sample_shape(head.problem.input, head.problem.input.dim() - 1)),
      device_(head.problem.input.device()),
      count_(count_selected(head, selection)) {
  if (selection.defined()) (selection.scalar_type() == at::kBool ? ignored_ : indices_) = selection;
}

TokenRange TokenRange::part(int64_t first, int64_t count) const {
  TokenRange part = *this;
  part.first_ = first;
  part.count_ = std::min(count, count_ - first);
  return part;
}

Tensor TokenRange::rows(const Tensor& all) const {
  if (!all.defined()) return all;
  return is_in_place() ? all.narrow(0, first_, count_)
                       : all.index_select(0, indices_.narrow(0, first_, count_));
}

Tensor TokenRange::hidden(const Tensor& all) const {
  // Garbage in an ignored token would reach the weight gradient as 0 * NaN.
  return ignored_.defined() ? rows(all).masked_fill(rows(ignored_).unsqueeze(1), 0) : rows(all);
}

void TokenRange::put(const Tensor& all, const Tensor& rows) const {
  if (!all.defined()) return;
  if (is_in_place()) {
    if (!rows.is_alias_of(all)) all.narrow(0, first_, count_).copy_(rows);
  } else {
    all.index_copy_(0, indices_.narrow(0, first_, count_), rows.to(all.scalar_type()));
  }
}

Tensor TokenRange::values(const Tensor& tensor) const {
  if (!tensor.defined()) return tensor;
  if (tensor.numel() == 1) return on_device(tensor, device_).flatten().expand({count_});
  return rows(tensor.expand_symint(samples_).flatten());
}

RowUpstream TokenRange::values(RowUpstream upstream) const {
  RowUpstream::for_each_member(upstream, [&](const char*, Tensor& all) { all = values(all); });
  return upstream;
}

}  // namespace flashloss::ops
