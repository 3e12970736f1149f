// A head's sizes, and the tokens that are worth a GEMM, numbered apart from the rest.
#pragma once

#include <ATen/ATen.h>

#include "ops/binding.h"
#include "ops/picks.h"

namespace flashloss::head {

using namespace ops;
using at::Tensor;
using Tensors = std::vector<Tensor>;

inline Shape token_shape(const Head& head) {
  return sample_shape(head.problem.input, head.problem.input.dim() - 1);
}

// Of all ranks.
inline c10::SymInt sym_total_classes(const Head& head) {
  const std::optional<int64_t> total = head.ranks.total_classes;
  return total ? *total : head.problem.linear_weight.sym_size(0);
}
inline int64_t total_classes(const Head& head) { return sym_total_classes(head).expect_int(); }

inline at::ScalarType weight_gradient_dtype(const Head& head) {
  return head.uncast_dtype.value_or(head.problem.linear_weight.scalar_type());
}

// As a matrix with a row for each token.
inline Tensor as_rows(const Head& head, const Tensor& tensor) {
  return tensor.reshape({head.problem.target.numel(), tensor.size(-1)});
}

// Logits without memory, for a call that knows its rows' summaries. `dtype` must be that of the
// logits that were summarised, since it chooses the arithmetic.
Tensor absent_logits(const Head& head, Shape tokens, at::ScalarType dtype);

// The divisor of a mean as a 0-dim float64 tensor; undefined for another reduction.
Tensor mean_divisor(const Head& head);

// The tokens that are worth a GEMM: their indices, or nothing if all are. Where the host may not
// wait to count them, it is a mask of the ignored ones.
Tensor select_tokens(const Head& head, bool may_wait = true);
bool may_wait_for(c10::Device device);

// Consecutive ones of the selected tokens.
class TokenRange {
 public:
  // All of them. `selection` is from select_tokens().
  TokenRange(const Head& head, const Tensor& selection)
      : head_(&head), count_((selection.defined() ? selection : head.problem.target).numel()) {
    if (selection.defined())
      (selection.scalar_type() == at::kBool ? ignored_ : indices_) = selection;
  }

  TokenRange part(int64_t first, int64_t count) const {
    TokenRange part = *this;
    part.first_ = first;
    part.count_ = std::min(count, count_ - first);
    return part;
  }

  int64_t first() const { return first_; }
  int64_t count() const { return count_; }
  // Whether the tokens lie in their own order, so that rows() gives a view.
  bool is_in_place() const { return !indices_.defined(); }

  // These take a tensor with a row for every token, selected or not, or an undefined one.
  Tensor rows(const Tensor& all) const {
    if (!all.defined()) return all;
    return is_in_place() ? all.narrow(0, first_, count_) : all.index_select(0, indices());
  }
  Tensor view_or_nothing(const Tensor& all) const { return is_in_place() ? rows(all) : Tensor(); }
  // Garbage in an ignored token would reach the weight gradient as 0 * NaN.
  Tensor hidden(const Tensor& all) const {
    return ignored_.defined() ? rows(all).masked_fill(rows(ignored_).unsqueeze(1), 0) : rows(all);
  }
  void put(const Tensor& all, const Tensor& own) const {
    if (!all.defined() || own.is_alias_of(all)) return;
    if (indices_.defined()) {
      all.index_copy_(0, indices(), own.to(all.scalar_type()));
    } else {
      rows(all).copy_(own);
    }
  }

  // From a tensor that broadcasts to the tokens.
  Tensor values(const Tensor& all) const {
    if (!all.defined()) return all;
    if (all.numel() == 1)
      return on_device(all, head_->problem.input.device()).flatten().expand({count_});
    return rows(all.expand_symint(token_shape(*head_)).flatten());
  }

 private:
  Tensor indices() const { return indices_.narrow(0, first_, count_); }

  const Head* head_;
  int64_t first_ = 0, count_;
  Tensor indices_, ignored_;
};

}  // namespace flashloss::head
