// The parameters of one call of distillation's kernels: forward, backward, or both at once.
#pragma once

#include "core/losses/divergence.h"
#include "core/rows/row_operation.h"
#include "core/rows/scaling.h"

namespace flashloss::core {

// The third softmax is the student's at temperature 1, for the hard-label term.
enum DistillationSoftmax { kStudent, kTeacher, kHardLabel, kDistillationSoftmaxes };

enum DistillationSum {
  kDivergence,
  kSlopes,     // of all classes, or of all but a confident student's greatest
  kTopSlope,   // of that one
  kMeanGap,    // the student's, for its entropy
  kTargetGap,  // for the hard-label term
  kDistillationSums,
};

template <class Real>
using DistillationSummary = OperationSummary<Real, kDistillationSoftmaxes, kDistillationSums>;

static_assert(sizeof(DistillationSummary<float>) % sizeof(int64_t) == 0,
              "summaries travel in int64 tensors");

enum class DivergenceKind : int8_t { kForward, kReverse, kMixed };

// A masked sample's target is ignored.
struct DistillationCall : RowCall {
  Rows inputs[2];  // by DistillationSoftmax

  DivergenceKind kind = DivergenceKind::kForward;
  Mixture mixture;
  Constant target_weight;
  ScalingOptions scaling_options;  // the student's, whose temperature is the teacher's too
  double teacher_logit_scale = 1, teacher_softcap = 0;
  Scaling scalings[kDistillationSoftmaxes];

  bool tracks_entropy = false;
  Values divergence, entropy;
  Values grad_divergence, grad_entropy;

  // With learned values, only the device can call it.
  FLASHLOSS_INLINE void load_scaling() {
    ScalingOptions teacher = scaling_options, hard = scaling_options;
    teacher.logit_scale = teacher_logit_scale;
    teacher.softcap = teacher_softcap;
    teacher.learned_scale = hard.learned_temperature = {};
    hard.temperature = 1;
    scalings[kStudent] = scaling_options.scaling();
    scalings[kTeacher] = teacher.scaling();
    scalings[kHardLabel] = hard.scaling();
  }

  FLASHLOSS_INLINE bool has_hard_label() const { return target_weight.wide != 0; }

  FLASHLOSS_INLINE bool has_one_gain() const {
    return scalings[kStudent].gain.wide == scalings[kTeacher].gain.wide;
  }

  // Whether no option costs anything for each class, but the entropy.
  bool is_basic() const {
    return scalings[kStudent].transform == Transform::kIdentity &&
           scalings[kTeacher].transform == Transform::kIdentity && has_one_gain() &&
           !scaling_options.is_learned() && !has_hard_label() && !grad_entropy &&
           (kind != DivergenceKind::kMixed || mixture.is_balanced());
  }
};

}  // namespace flashloss::core
