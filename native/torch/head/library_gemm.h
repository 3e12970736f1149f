// The GEMMs of cuBLAS or the CPU's library.
#pragma once

#include "head/tokens.h"

namespace flashloss::head {

// cuBLAS is several times slower unless every size is a multiple of the first. A multiple of the
// second is whole tiles of any GEMM.
inline constexpr int64_t kFastSizeStep = 8, kWholeTiles = 256;

// What has to pass through float32 does so in pieces of about this many values.
inline constexpr int64_t kWidePiece = 8 << 20;
inline int64_t classes_in_a_wide_piece(int64_t values_of_each) {
  return core::divide_up(kWidePiece, std::max<int64_t>(values_of_each, 1) * kWholeTiles) *
         kWholeTiles;
}

// out = a @ b, plus `out` if it `adds`. `out` may be wider than the operands. `class_dim` names the
// size that counts classes: 0 is out's rows, 1 its columns, and kInnerDim the one that is summed.
inline constexpr int kInnerDim = 2;
void multiply_into(const Tensor& out, const Tensor& a, const Tensor& b, int class_dim,
                   bool adds = false);

// A float32 bias would lose its digits in narrower logits, or overflow them.
inline at::ScalarType library_logits_dtype(const Head& head, const Tensor& hidden,
                                           const Tensor& bias) {
  const at::ScalarType unasked = bias.defined() ? bias.scalar_type() : hidden.scalar_type();
  return head.problem.chunks.logits_dtype.value_or(unasked) == at::kFloat ? real_type(hidden)
                                                                          : hidden.scalar_type();
}

// A linear layer, with its weight in the dtype of the hidden states. Its bias is in the logits',
// unless that would round a float32 one.
struct Linear {
  Tensor weight, bias;

  Linear(const Head& head, const Tensor& hidden, const Tensor& weight, const Tensor& bias)
      : weight(weight.to(hidden.scalar_type())),
        bias(!bias.defined() || bias.scalar_type() == at::kFloat
                 ? bias
                 : bias.to(library_logits_dtype(head, hidden, bias))) {}

  // Up to `count` of its classes.
  Linear slab(int64_t first, int64_t count) const {
    Linear part = *this;
    part.total_.reset();
    part.weight = weight.slice(0, first, first + count);
    if (bias.defined()) part.bias = bias.slice(0, first, first + count);
    return part;
  }

  void apply(const Tensor& hidden, Tensor logits) const;

  // The sum of the weight's rows, which the first use computes.
  const Tensor& weight_total() const {
    if (!total_.defined()) total_ = weight.sum(0, false, real_type(weight));
    return total_;
  }

 private:
  mutable Tensor total_;
};

// The matrix, or else a copy, with rows that start on packs if they are whole packs.
inline Tensor with_aligned_rows(const Tensor& matrix) {
  const bool is_aligned = matrix.stride(1) == 1 && matrix.stride(0) >= matrix.size(1) &&
                          starts_on_packs(matrix, matrix.stride(0));
  return is_aligned ? matrix : at::empty(matrix.sizes(), matrix.options()).copy_(matrix);
}

// A matrix whose rows start as the GEMMs like them.
Tensor new_matrix(const c10::SymInt& tokens, const c10::SymInt& classes,
                  const at::TensorOptions& options);
inline Tensor new_matrix_like(const Tensor& matrix, at::ScalarType dtype) {
  return new_matrix(matrix.size(0), matrix.size(1), matrix.options().dtype(dtype));
}

}  // namespace flashloss::head
