// What every call over rows of classes has, whichever loss it is for. An absent array is null.
#pragma once

#include "core/base/guess.h"
#include "core/base/reduction.h"
#include "core/rows/samples.h"

namespace flashloss::core {

struct RowCall {
  SampleGrid samples;
  int64_t classes = 0;      // in this tensor; targets.classes counts those of all shards
  int64_t first_class = 0;  // of this shard
  IndexTargets targets;     // without these, every row is kept
  const void* sample_weight = nullptr;  // in the type of the arithmetic
  Reduction reduction = Reduction::kNone;
  Divisor divisor;

  const void* known_summaries = nullptr;  // [known_parts][samples], from an earlier call
  int known_parts = 0;

  Values loss;
  void* summaries = nullptr;       // one for each sample
  double* kept_divisor = nullptr;  // where a mean leaves its divisor for the backward

  Values grad_loss;  // absent, it is default_grad_loss
  double default_grad_loss = 0;
  Rows written;  // a value for each class, which for a loss is the gradient; it may be an input
  Guess guess;

  FLASHLOSS_INLINE bool has_outputs() const { return loss || summaries; }

  FLASHLOSS_INLINE bool reduces_loss() const { return loss && reduction != Reduction::kNone; }

  FLASHLOSS_INLINE bool writes_rows() const {
    if (!written) return false;  // as `&&`, this makes the row kernels spill registers
    return guess.needs_gradient_written(grad_loss);
  }

  // The upstream gradient of every sample's loss, where that is one number.
  FLASHLOSS_INLINE double shared_upstream() const {
    if (reduction == Reduction::kNone && grad_loss) return 1;
    return (grad_loss ? grad_loss.load<double>(0) : default_grad_loss) / divisor.value();
  }

  template <class Real>
  FLASHLOSS_INLINE Real upstream_of(int64_t row, Real shared_upstream) const {
    const bool per_sample = reduction == Reduction::kNone && grad_loss;
    return per_sample ? grad_loss.load<Real>(row) : shared_upstream;
  }

  template <class Summary>
  FLASHLOSS_INLINE Summary known_summary(int64_t row, int part = 0) const {
    return static_cast<const Summary*>(known_summaries)[part * samples.count + row];
  }

  FLASHLOSS_INLINE void store_reduced_loss(const Totals& totals) const {
    const double denominator = divisor.value(totals.weight);
    loss.store(0, totals.loss / denominator);
    if (kept_divisor) *kept_divisor = denominator;
  }
};

// A sample's target.
struct RowTarget {
  Label label;
  int64_t column = -1;  // the target's place in this shard's row, or -1

  FLASHLOSS_INLINE RowTarget() {}

  FLASHLOSS_INLINE RowTarget(const RowCall& call, int64_t row) {
    label = call.targets ? call.targets.at(row) : Label{-1, true, false};
    const int64_t local = label.value - call.first_class;
    if (label.kept && uint64_t(local) < uint64_t(call.classes)) column = local;
  }
};

}  // namespace flashloss::core
