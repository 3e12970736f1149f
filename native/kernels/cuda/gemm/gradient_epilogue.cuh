// The epilogue for rows whose summaries are known. It writes the logits' gradient, with the
// arithmetic of core::to_gradients, and leaves the picks' entries to a later kernel.
#pragma once

#include "cuda/gemm/fragment.cuh"

namespace flashloss::cuda::hopper {

template <bool kCapped>
class GradientEpilogue : public Fragment {
 public:
  using Fragment::Fragment;

  struct TokenFacts {
    float max, per_exp, per_exp_gap, per_soft_target;
  };

  static __device__ __forceinline__ TokenFacts facts(const Call& call, const Workspace&,
                                                     int token) {
    const core::RowGradient<float>& terms = call.terms[min(token, call.tokens - 1)];
    return {terms.max, terms.per_exp, terms.per_exp_gap, terms.per_soft_target};
  }

  __device__ __forceinline__ void run(const OrientedScaling& scaling, const TokenFacts& facts,
                                      int first_lane, const CUtensorMap& matrix, uint32_t buffer) {
    add_bias();
    orient(scaling);
    TokenFacts rows[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      rows[row] = {fact_of(row, facts.max, first_lane), fact_of(row, facts.per_exp, first_lane),
                   fact_of(row, facts.per_exp_gap, first_lane),
                   fact_of(row, facts.per_soft_target, first_lane)};
    }
    // An ignored token has an infinite maximum, and gets zeros whatever its logits are.
    if (isinf(rows[0].max) || isinf(rows[1].max))
      for_each([&](int row, int, float& x) { x = isinf(rows[row].max) ? 0 : x; });

    if (call_.soft_targets) {
      write<true, true>(scaling, rows, matrix, buffer);
    } else if (call_.through_entropy) {
      write<true, false>(scaling, rows, matrix, buffer);
    } else {
      write<false, false>(scaling, rows, matrix, buffer);
    }
  }

 private:
  template <bool kEntropy, bool kSoft>
  __device__ __forceinline__ void write(const OrientedScaling& scaling, const TokenFacts (&rows)[2],
                                        const CUtensorMap& matrix, uint32_t buffer) const {
    const auto gradient = [&](int i) {
      const TokenFacts& row = rows[row_of(i)];
      const core::Tanh score = scaling.score<kCapped>(x_[i]);
      const float gap = score.value - row.max, e = core::hardware_exp2(gap * scaling.rate);
      float value = e * row.per_exp;
      if (kEntropy && e != 0) value = e * fmaf(gap, row.per_exp_gap, row.per_exp);
      if (kSoft) value = fmaf(of_class(call_.soft_targets, i), -row.per_soft_target, value);
      return kCapped ? value * score.slope : value;
    };
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) {
      store(box, matrix, buffer,
            [&](int i) { return __floats2bfloat162_rn(gradient(i), gradient(i + 1)); });
    }
  }
};

}  // namespace flashloss::cuda::hopper
