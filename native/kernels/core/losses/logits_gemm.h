// The head's first GEMM, for bfloat16 on compute capability 9.0. Its epilogue summarises the rows
// from the float32 accumulators, so the logits are never rounded.
#pragma once

#include "core/losses/class_terms.h"

namespace flashloss::core {

struct LogitsGemmCall {
  // The zeros that must follow `bias` and `soft_targets`, which are read a tile at a time.
  static constexpr int kPadding = 256;

  enum class Output : int8_t {
    kNothing,
    // In bfloat16: 2^(z * log2(e) - the row's shift), times the slope of a softcap's tanh.
    kExponentials,
    kLogits,  // in float32
    // In bfloat16, from `terms`, and but for the picks' entries. It makes no summaries.
    kGradient,
  };

  int tokens = 0, classes = 0, hidden = 0;
  // Matrices whose rows are `pitch` elements apart, and aligned to 16 bytes.
  const void *input = nullptr, *weight = nullptr;
  int64_t input_pitch = 0, weight_pitch = 0;
  const float* bias = nullptr;
  const float* soft_targets = nullptr;  // the smoothing's weight on each class
  // Or else its even share. A row's mean logit then follows from the sum of the weight's rows.
  float soft_share = 0;
  const float* weight_total = nullptr;
  const double* mean_bias = nullptr;

  IndexTargets targets;
  int64_t first_class = 0;  // of this shard
  ScalingOptions scaling_options;
  bool tracks_stats = false;
  bool finds_leaders = false;  // only with the statistics

  Output output = Output::kNothing;
  void* matrix = nullptr;
  int64_t matrix_pitch = 0;
  double* shifts = nullptr;   // whole numbers, one for each token
  void* summaries = nullptr;  // RowSummary<float>[tokens]

  const RowGradient<float>* terms = nullptr;  // one for each token
  bool through_entropy = false;               // else their per_exp_gap is 0

  // The logits of `picks` chosen classes a token. A negative index gets 0.
  int picks = 0;
  const int64_t* index = nullptr;
  float* picked_logits = nullptr;
};

}  // namespace flashloss::core
