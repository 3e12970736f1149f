// The GEMMs of cuBLAS or the CPU's library.
#pragma once

#include "head/tokens.h"

namespace flashloss::head {

// cuBLAS is several times slower unless every size is a multiple of the first. A multiple of the
// second is whole tiles of any GEMM.
inline constexpr int64_t kFastSizeStep = 8, kWholeTiles = 256;

// out = a @ b, plus `out` if it `adds`. `out` may be wider than the operands. `class_dim` names the
// size that counts classes: 0 is out's rows, 1 its columns, and kInnerDim the one that is summed.
inline constexpr int kInnerDim = 2;
void multiply_into(const Tensor& out, const Tensor& a, const Tensor& b, int class_dim,
                   bool adds = false);

inline at::ScalarType library_logits_dtype(const Head& head, const Tensor& hidden) {
  return head.problem.chunks.logits_dtype == at::kFloat ? real_type(hidden) : hidden.scalar_type();
}

// A linear layer, with its weight in the dtype of the hidden states and its bias in the logits'.
struct Linear {
  Tensor weight, bias;

  Linear(const Head& head, const Tensor& hidden, const Tensor& weight, const Tensor& bias)
      : weight(weight.to(hidden.scalar_type())),
        bias(bias.defined() ? bias.to(library_logits_dtype(head, hidden)) : bias) {}

  void apply(const Tensor& hidden, Tensor logits) const;
};

// A matrix whose rows start as the GEMMs like them.
Tensor new_matrix(const c10::SymInt& tokens, const c10::SymInt& classes,
                  const at::TensorOptions& options);
inline Tensor new_matrix_like(const Tensor& matrix, at::ScalarType dtype) {
  return new_matrix(matrix.size(0), matrix.size(1), matrix.options().dtype(dtype));
}

}  // namespace flashloss::head
