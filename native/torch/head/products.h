// The head's library GEMMs, and the scaling of their results.
#pragma once

#include <ATen/core/Tensor.h>

namespace flashloss::ops {

// out = a @ b, plus `out` if it `adds`. `out` may be wider than the operands. `class_dim` names the
// size that counts classes: 0 is out's rows, 1 its columns, and kInnerDim the one that is summed.
inline constexpr int kInnerDim = 2;
void multiply_into(const at::Tensor& out, const at::Tensor& a, const at::Tensor& b, int class_dim,
                   bool adds = false);

// A linear layer's parameters, cast to the dtype of its hidden states. Logits that are asked for in
// float32 take the bias in float32.
struct Linear {
  at::Tensor weight, bias;

  Linear(const at::Tensor& weight, const at::Tensor& bias, at::ScalarType dtype,
         std::optional<at::ScalarType> logits_dtype);

  // The logits may be wider than the hidden states.
  void apply(const at::Tensor& hidden, at::Tensor logits) const;
};

// A matrix whose rows start as the GEMMs like them.
at::Tensor new_matrix(c10::SymInt tokens, const c10::SymInt& classes,
                      const at::TensorOptions& options);

// to = from * factor, rounded once. `factor` is one value, or a column with one for each row of a
// matrix. `to` may be `from`.
at::Tensor scale_into(at::Tensor to, const at::Tensor& from, const at::Tensor& factor);

}  // namespace flashloss::ops
