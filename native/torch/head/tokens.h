// The tokens that are worth a GEMM, numbered apart from the rest.
#pragma once

#include "head/head.h"

namespace flashloss::ops {

// Consecutive ones of the selected tokens.
class TokenRange {
 public:
  // All of them. `selection` is from select_tokens().
  TokenRange(const Head& head, const at::Tensor& selection);

  TokenRange part(int64_t first, int64_t count) const;

  int64_t first() const { return first_; }
  int64_t count() const { return count_; }
  // Whether the tokens lie in their own order, so that rows() gives a view.
  bool is_in_place() const { return !indices_.defined(); }

  // These take a tensor with a row for every token, selected or not. An undefined one passes
  // through.
  at::Tensor rows(const at::Tensor& all) const;
  at::Tensor hidden(const at::Tensor& all) const;
  at::Tensor view_or_nothing(const at::Tensor& all) const {
    return is_in_place() ? rows(all) : at::Tensor();
  }
  void put(const at::Tensor& all, const at::Tensor& rows) const;

  // From a tensor that broadcasts to the samples.
  at::Tensor values(const at::Tensor& tensor) const;
  RowUpstream values(RowUpstream upstream) const;

 private:
  Shape samples_;
  c10::Device device_;
  int64_t first_ = 0, count_;
  at::Tensor indices_, ignored_;
};

}  // namespace flashloss::ops
