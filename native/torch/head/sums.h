// The sums that become a head's gradients: their start, their range and their finish.
#pragma once

#include "head/tokens.h"

namespace flashloss::head {

struct Chunk;
struct Plan;

// Which gradients are wanted. The last is that of a learned scale or temperature.
enum Gradient { kOfInput, kOfWeight, kOfBias, kOfScaling };
using Needs = std::array<bool, 4>;

// The upstream gradients of every token.
struct Upstream {
  RowUpstream rows;
  Tensor picks;               // of their log-probabilities, with a row for each token
  bool zeroes_picks = false;  // whether the picked classes are to be left out of the gradient
  Tensor bound;               // Loss::bound_gradient(), if a tighter one is known
};

// Gradients that are still to be multiplied by their upstream value and rounded.
struct Sums {
  Tensor input, weight, bias, scaling;  // undefined where not needed
  Tensor factor;                        // of all four, if there is one
  Tensor token_factors;  // of the input's rows, if any; float64, since an upstream value may follow
  Tensor final_weight;   // in place of `weight`: the finished gradient, which one GEMM writes
  bool adds_to_final = false;
};

// Only allocates, so it serves meta tensors too.
Sums new_sums(const Plan& plan, bool is_final = false, bool finishes_weight = false,
              const Tensor& weight_sum = {});

// Makes the sums ready to be added to, but for the weight's, which the first part overwrites. If
// they have a factor, `upstream` is divided by it.
void start_sums(const Plan& plan, const TokenRange& tokens, const Sums& sums, Upstream& upstream);

// `upstream` is one value, or a column with each token's where only the input's gradient is needed.
// If undefined, it is in the sums already.
Tensors finish_sums(const Plan& plan, const Sums& sums, const Tensor& upstream, bool may_overwrite);

// For one part of a batch, whose upstream value comes later: the input's sum, a column of factors
// for its rows, and the unrounded gradients of the weight, the bias and the scales. Any may be
// undefined.
Tensors finish_part(const Sums& sums);

// The input's gradient after Work::kSumOverSoftmax: its sum times each token's coefficient, plus
// the weight's rows at the picks.
Tensor finish_sum_over_softmax(const Chunk& all, const Sums& sums);

// to = matrix.T @ hidden, times any `factor`, rounded once. If it `adds`, `to` is a wide sum.
void write_weight_gradient(const Tensor& to, const Tensor& matrix, const Tensor& hidden,
                           const Tensor& factor, bool adds = false);

// Adds every row of `matrix` to `sum`, which may be wider.
void add_rows(const Tensor& sum, const Tensor& matrix);

// to = from * factor, rounded once. `factor` is undefined for 1, or one value, or a column with one
// for each row of a matrix. `to` may be `from`.
Tensor scale_into(Tensor to, const Tensor& from, const Tensor& factor);

inline void clear(std::initializer_list<Tensor> tensors) {
  for (const Tensor& tensor : tensors) {
    if (tensor.defined()) tensor.zero_();
  }
}

}  // namespace flashloss::head
