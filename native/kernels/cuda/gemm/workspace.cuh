// What the epilogues share with the kernels before and after the GEMM.
#pragma once

#include "core/losses/class_terms.h"
#include "core/losses/logits_gemm.h"
#include "cuda/gemm/gemm.cuh"

namespace flashloss::cuda::hopper {

using core::LogitsGemmCall;
static_assert(kTileClasses <= LogitsGemmCall::kPadding);

// Scores of logits that have been multiplied by `direction`, so the greatest has the greatest
// score.
struct OrientedScaling {
  float direction;  // 1, -1 or 0
  float tanh_rate;  // for core::quick_tanh
  float rate;

  template <bool kCapped>
  __device__ __forceinline__ core::Tanh score(float oriented) const {
    return kCapped ? core::quick_tanh(oriented, tanh_rate) : core::Tanh{oriented, 1};
  }

  // Finite, as in a RowSummary.
  __device__ __forceinline__ float max_score(float best, bool capped) const {
    return fmaxf(capped ? score<true>(best).value : best, std::numeric_limits<float>::lowest());
  }

  // log2 of exp(z), exactly: float64 holds the product of two float32 values.
  __device__ __forceinline__ double exponent(float score) const { return double(score) * rate; }
};

// A row's exponentials must share one shift, which has to be chosen before its maximum is known.
// The hint for it lies this far above the target's exponent: bfloat16 has room on both sides.
inline constexpr int kHintAboveTarget = 20;
// The rest of float32's range is for the two GEMMs that follow.
inline constexpr int kHighestExponent = 60;

// The shift for classes up to `exponent`: the one that is `wished`, unless they would overflow.
FLASHLOSS_INLINE double shift_for(double exponent, double wished) {
  return exponent - wished > kHighestExponent ? std::floor(exponent) : wished;
}

// The words of a tile's summary of one row. The smoothing's two follow the last that is in use.
// The excess is the sum of the exponentials, over the greatest, less 1.
enum Field { kBestLogit, kExcess, kExpGaps, kLeader };

// Scratch memory for one call. Arrays by token have `padded_tokens` entries.
struct Workspace {
  int padded_tokens;  // a multiple of kClusterTokens
  int field_pitch;    // the tokens, with less padding: a huge vocabulary has few of them
  int class_tiles;
  int soft_field;
  OrientedScaling* scaling;
  unsigned* claimed_tiles;  // beyond each cluster's first
  float* hints;             // whole numbers, or minus infinity
  int* target_columns;      // -1 if the target is ignored, or another shard's
  float* target_logits;
  float* mean_logits;  // for even smoothing
  float* fields;

  __device__ __forceinline__ float& field(int which, int tile, int token) const {
    return fields[(int64_t(which) * class_tiles + tile) * field_pitch + token];
  }
};

}  // namespace flashloss::cuda::hopper
